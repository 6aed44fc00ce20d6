// The out variants of ops/fused.py: projections and MLPs, with a norm before and a tail after.
#pragma once

#include "matmul/bindings.h"

namespace fxweld {

template <typename Given>
struct Optional : Given {
  explicit Optional(Arguments& in) : Given(in, true) {}
};

struct Neighbours {
  using IsGroup = void;
  bool invariant;  // these kernels always are
  std::optional<double> eps;
  bool centered;
  double offset;
  MaybeTensor weight, bias;
  double scale;
  std::optional<double> cap;
  MaybeTensor residual;

  explicit Neighbours(Arguments& in)
      : invariant(in.next<bool>()),
        eps(in.next<std::optional<double>>()),
        centered(in.next<bool>()),
        offset(in.next<double>()),
        weight(in.next<MaybeTensor>()),
        bias(in.next<MaybeTensor>()),
        scale(in.next<double>()),
        cap(in.next<std::optional<double>>()),
        residual(in.next<MaybeTensor>()) {}

  // x, or if there is a norm, its result in `normed`.
  Operand input(const Tensor& x_tensor, const Tensor& normed) const {
    const Operand x = activation(x_tensor, kAny);
    if (!eps) return x;
    const ScalarType type = x_tensor.scalar_type();
    Norm norm{.eps = float(*eps), .offset = float(offset), .centered = centered};
    if (weight) norm.weight = Operand(*weight, "norm_weight", type, 1, x.columns, 1);
    if (bias) norm.bias = Operand(*bias, "norm_bias", type, 1, x.columns, 1);
    const Operand result = output(normed, "normed", type, x.rows, x.columns);
    normalize(dtype_of(x_tensor), x, norm, result);
    return result;
  }

  Tail tail(const Operand& out) const {
    Tail result{float(scale), cap};
    if (residual) {
      result.residual = Operand(*residual, "residual", out.tensor.scalar_type(), out.rows, out.columns, kAny);
    }
    return result;
  }
};

template <typename Projection, typename Given = typename Projection::Given>
void linear_fused_out(const Tensor& x_tensor, const Given& first, const Optional<Given>& second,
                      const Optional<Given>& third, const Neighbours& neighbours, const Tensor& normed,
                      const Tensor& scratch, const Tensor& dense, const std::vector<Tensor>& results,
                      int64_t band) {
  const Means means(x_tensor, scratch, &dense, band);
  const ScalarType type = x_tensor.scalar_type();
  const Given* given[] = {&first, &second, &third};
  const size_t count = 1 + second.is_given() + third.is_given();
  require(results.size() == count, "out", "must have a tensor for each layer");
  const Operand x = neighbours.input(x_tensor, normed);

  typename Projection::Kernels together[3];
  Destination destinations[3];
  size_t streamed = 0;
  for (size_t i = 0; i < count; ++i) {
    const Projection layer(*given[i], type, kAny, x.columns);
    const Operand out = output(results[i], "out", type, x.rows, layer.features(), kAny);
    const auto is_alike = [&](const auto& other) { return layer.streams_with(other); };
    if (x.rows <= band && is_alike(layer) && std::all_of(together, together + streamed, is_alike)) {
      together[streamed] = layer, destinations[streamed++] = {out, neighbours.tail(out)};
    } else {
      run_plain(means, x, layer, out, neighbours.tail(out));
    }
  }
  if (streamed) Projection::stream(means, x, {together, streamed}, nullptr, destinations);
}

template <typename Projection, typename Given = typename Projection::Given>
void gated_mlp_fused_out(const Tensor& x_tensor, const Given& gate, const Given& up, const Given& down,
                         const GatingArguments& gating, const Neighbours& neighbours,
                         const Tensor& normed, const Tensor& scratch, const Tensor& dense,
                         const Tensor& hidden, const Tensor& spare, const std::vector<Tensor>& results,
                         int64_t band) {
  require(results.size() == 1, "out", "must have one tensor");
  const Operand x = neighbours.input(x_tensor, normed);
  const Mlp<Projection> mlp(x, gate, up, down);
  const Operand out = output(results[0], "out", mlp.type, x.rows, mlp.down.features(), kAny);
  mlp.run({x_tensor, scratch, &dense, band}, x, gating, mlp.intermediate(hidden, "hidden", x.rows),
          mlp.intermediate(spare, "spare", x.rows), out, neighbours.tail(out));
}

}  // namespace fxweld

// The out variants of the fused ops: projections and MLPs, with a norm prologue and an epilogue.
#pragma once

#include "matmul/bindings.h"

namespace fxweld {

template <typename Args>
struct Optional : Args {
  explicit Optional(Arguments& in) : Args(in, true) {}
};

// The schema's arguments for the prologue (a norm) and the epilogue (scale, cap and residual).
struct FusionArguments {
  using IsGroup = void;
  bool invariant;  // is ignored, because these kernels are always batch-invariant
  std::optional<double> eps;
  bool centered;
  double offset;
  MaybeTensor weight, bias;
  double scale;
  std::optional<double> cap;
  MaybeTensor residual;

  explicit FusionArguments(Arguments& in)
      : invariant(in.next<bool>()),
        eps(in.next<std::optional<double>>()),
        centered(in.next<bool>()),
        offset(in.next<double>()),
        weight(in.next<MaybeTensor>()),
        bias(in.next<MaybeTensor>()),
        scale(in.next<double>()),
        cap(in.next<std::optional<double>>()),
        residual(in.next<MaybeTensor>()) {}

  // Returns x, or if there is a norm, its result, which is written to `normed`.
  Operand input(const Tensor& x_tensor, const Tensor& normed) const {
    const Operand x = input_of(x_tensor, kAny);
    if (!eps) return x;
    const ScalarType type = x_tensor.scalar_type();
    Norm norm{.eps = float(*eps), .offset = float(offset), .centered = centered};
    if (weight) norm.weight = Operand(*weight, "norm_weight", type, 1, x.columns, 1);
    if (bias) norm.bias = Operand(*bias, "norm_bias", type, 1, x.columns, 1);
    const Operand result = output(normed, "normed", type, x.rows, x.columns);
    normalize(dtype_of(x_tensor), x, norm, result);
    return result;
  }

  Epilogue epilogue(const Operand& out) const {
    Epilogue result{float(scale), cap};
    if (residual) {
      result.residual = Operand(*residual, "residual", out.tensor.scalar_type(), out.rows, out.columns, kAny);
    }
    return result;
  }
};

template <typename Projection, typename Args = typename Projection::Args>
void linear_fused_out(const Tensor& x_tensor, const Args& first, const Optional<Args>& second,
                      const Optional<Args>& third, const FusionArguments& fusion, const Tensor& normed,
                      const Tensor& scratch, const Tensor& dense, const std::vector<Tensor>& results,
                      int64_t max_rows) {
  const Context context(x_tensor, scratch, &dense, max_rows);
  const ScalarType type = x_tensor.scalar_type();
  const Args* given[] = {&first, &second, &third};
  const size_t count = 1 + second.is_given() + third.is_given();
  require(results.size() == count, "out", "must have a tensor for each layer");
  const Operand x = fusion.input(x_tensor, normed);

  typename Projection::Kernels together[3];
  Destination destinations[3];
  size_t batched = 0;
  for (size_t i = 0; i < count; ++i) {
    const Projection layer(*given[i], type, kAny, x.columns);
    const Operand out = output(results[i], "out", type, x.rows, layer.features(), kAny);
    const auto is_alike = [&](const auto& other) { return layer.shares_gemv_with(other); };
    if (Projection::takes_gemv(context, x.rows) && is_alike(layer) &&
        std::all_of(together, together + batched, is_alike)) {
      together[batched] = layer, destinations[batched++] = {out, fusion.epilogue(out)};
    } else {
      run_layer(context, x, layer, out, fusion.epilogue(out));
    }
  }
  if (batched) Projection::gemv(context, x, {together, batched}, nullptr, destinations);
}

template <typename Projection, typename Args = typename Projection::Args>
void gated_mlp_fused_out(const Tensor& x_tensor, const Args& gate, const Args& up, const Args& down,
                         const GatingArguments& gating, const FusionArguments& fusion,
                         const Tensor& normed, const Tensor& scratch, const Tensor& dense,
                         const Tensor& hidden, const Tensor& spare, const std::vector<Tensor>& results,
                         int64_t max_rows) {
  require(results.size() == 1, "out", "must have one tensor");
  const Operand x = fusion.input(x_tensor, normed);
  const Mlp<Projection> mlp(x, gate, up, down);
  const Operand out = output(results[0], "out", mlp.type, x.rows, mlp.down.features(), kAny);
  mlp.run({x_tensor, scratch, &dense, max_rows}, x, gating, mlp.intermediate(hidden, "hidden", x.rows),
          mlp.intermediate(spare, "spare", x.rows), out, fusion.epilogue(out));
}

inline void norm_out(const Tensor& x_tensor, double eps, bool centered, double offset, const MaybeTensor& weight,
                     const MaybeTensor& bias, const MaybeTensor& gate, const MaybeTensor& residual,
                     const Tensor& out_tensor) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x = input_of(x_tensor, kAny);
  const auto part = [&](const MaybeTensor& given, const char* name, int64_t rows) {
    return given ? Operand(*given, name, type, rows, x.columns, kAny) : Matrix{};
  };
  const Norm norm{part(weight, "weight", 1), part(bias, "bias", 1), float(eps), float(offset), centered};
  const Matrix gates = part(gate, "gate", x.rows);
  require(!gate || gate->is_contiguous(), "gate", "must be contiguous");
  const Destination out{output(out_tensor, "out", type, x.rows, x.columns, kAny),
                        {.residual = part(residual, "residual", x.rows)}};
  normalize(dtype, x, norm, out);
  if (gate) {
    const AffineClamp none = clamp_of({}, "gate");
    apply_gating(dtype, {activation_of("silu"), none, none}, gates.data, out.data, out.data, x.rows * x.columns);
  }
  apply_epilogue(dtype, out);
}

}  // namespace fxweld

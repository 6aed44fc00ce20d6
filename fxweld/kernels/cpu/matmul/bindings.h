// The out variants of the matmul ops. Each is written once for every weight format: a Projection is
// a layer that has passed its checks, and that knows its GEMV kernel and its ATen fallback.
#pragma once

#include "runtime/arguments.h"
#include "training/training.h"

namespace fxweld {

constexpr int64_t kGemmRows = 96;

// The buffers and settings of one call. Inputs with more than `max_rows` rows go to ATen's matmul.
struct Context {
  Dtype dtype;
  std::span<float> scratch;
  const Tensor* extra;  // the format's own buffer: `dense` or `shuffled`
  int64_t max_rows;

  Context(const Tensor& x, const Tensor& floats, const Tensor* extra, int64_t max_rows)
      : dtype(dtype_of(x)), scratch(floats_in(floats, "scratch")), extra(extra), max_rows(max_rows) {}

  float* staging(int64_t size) const {
    require(std::ssize(scratch) >= size, "scratch", "is too small");
    return scratch.data();
  }
};

struct DenseArguments {
  using IsGroup = void;
  MaybeTensor weight, bias;

  DenseArguments(const Tensor& weight, const MaybeTensor& bias) : weight(weight), bias(bias) {}
  explicit DenseArguments(Arguments& in, bool is_optional = false)
      : weight(in.maybe<Tensor>(is_optional)), bias(in.next<MaybeTensor>()) {}
  bool is_given() const { return weight.has_value(); }
};

struct DenseProjection : Layer {
  using Args = DenseArguments;
  using Kernels = Layer;
  static constexpr bool kHasGatedGemv = true;
  const Args* given;

  DenseProjection(const Args& args, ScalarType type, int64_t features, int64_t in_features) : given(&args) {
    require(args.is_given(), "weight", "is missing");
    weight = Operand(*args.weight, "weight", type, features, in_features);
    if (args.bias) bias = Operand(*args.bias, "bias", type, 1, weight.rows, 1);
  }

  int64_t features() const { return weight.rows; }
  bool shares_gemv_with(const Layer& other) const {
    return (weight.row_major() && other.weight.row_major()) ||
           (weight.column_major() && other.weight.column_major());
  }

  // With many rows the GEMM is faster than the GEMV, 32 rows at a time. It needs more scratch.
  static bool takes_gemm(const Context& context, int64_t rows) {
    return kGemmRows <= rows && rows <= context.max_rows && context.dtype != Dtype::Float32 &&
           std::ssize(context.scratch) >= kProductWorkspace;
  }
  static bool takes_gemv(const Context& context, int64_t rows) {
    return rows <= context.max_rows && !takes_gemm(context, rows);
  }

  static void gemv(const Context& context, const Matrix& x, std::span<const Layer> layers,
                     const Gating* gating, const Destination* outs) {
    project(context.dtype, x, layers, gating, context.staging(staging_size(x.rows, x.columns)), outs);
  }

  void fallback(const Context& context, const Operand& x, const Operand& out) const {
    if (!takes_gemm(context, x.rows)) {
      return aten_linear(x.as_tensor(), *given->weight, given->bias, out.as_tensor());
    }
    const Matrix transposed{weight.data, weight.columns, weight.rows, weight.column_stride, weight.row_stride};
    const Sums addend{{bias.data, x.rows, bias.columns, 0, bias.column_stride}};
    multiply(context.dtype, x, transposed, addend, {out}, context.scratch);
  }
};

template <typename Projection>
void run_layer(const Context& context, const Operand& x, const Projection& layer, const Operand& out,
               const Epilogue& epilogue = {}) {
  const Destination destination{out, epilogue};
  if (Projection::takes_gemv(context, x.rows) && layer.shares_gemv_with(layer)) {
    const typename Projection::Kernels& alone = layer;
    return Projection::gemv(context, x, {&alone, 1}, nullptr, &destination);
  }
  layer.fallback(context, x, out);
  apply_epilogue(context.dtype, destination);
}

template <typename Projection>
struct Mlp {
  using Args = typename Projection::Args;
  const ScalarType type;
  const Projection gate, up, down;

  Mlp(const Operand& x, const Args& gate_args, const Args& up_args, const Args& down_args)
      : type(x.tensor.scalar_type()),
        gate(gate_args, type, kAny, x.columns),
        up(up_args, type, gate.features(), x.columns),
        down(down_args, type, kAny, gate.features()) {}

  Operand intermediate(const Tensor& tensor, const char* name, int64_t rows) const {
    return output(tensor, name, type, rows, gate.features());
  }

  void run(const Context& context, const Operand& x, const Gating& gating, const Operand& hidden,
           const Operand& spare, const Operand& out, const Epilogue& epilogue = {}) const {
    if (Projection::kHasGatedGemv && Projection::takes_gemv(context, x.rows) && gate.shares_gemv_with(up)) {
      const typename Projection::Kernels both[] = {gate, up};
      const Destination destination{hidden};
      Projection::gemv(context, x, both, &gating, &destination);
    } else {
      run_layer(context, x, gate, hidden);
      run_layer(context, x, up, spare);
      apply_gating(context.dtype, gating, hidden.data, spare.data, hidden.data, x.rows * hidden.columns);
    }
    run_layer(context, hidden, down, out, epilogue);
  }
};

struct GatingArguments : Gating {
  using IsGroup = void;

  explicit GatingArguments(Arguments& in)
      : Gating{activation_of(in.next<std::string>()), clamp_of(in.next<MaybeClamp>(), "gate_ramp"),
               clamp_of(in.next<MaybeClamp>(), "up_ramp")} {}
};

inline Operand input_of(const Tensor& x, int64_t dimensions = 2) {
  return Operand(x, "x", x.scalar_type(), kAny, kAny, dimensions);
}

template <typename Projection>
void run_linear(const Context& context, const Tensor& x_tensor, const typename Projection::Args& given,
                const Tensor& out) {
  const Operand x = input_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Projection layer(given, type, kAny, x.columns);
  run_layer(context, x, layer, output(out, "out", type, x.rows, layer.features()));
}

template <typename Projection>
void run_mlp(const Context& context, const Operand& x, const Mlp<Projection>& mlp, const Gating& gating,
             const Tensor& hidden, const Tensor& spare, const Tensor& out) {
  mlp.run(context, x, gating, mlp.intermediate(hidden, "hidden", x.rows),
          mlp.intermediate(spare, "spare", x.rows),
          output(out, "out", mlp.type, x.rows, mlp.down.features()));
}

inline void linear_out(const Tensor& x, const DenseArguments& layer, const Tensor& scratch,
                       const Tensor& out, int64_t max_rows) {
  run_linear<DenseProjection>({x, scratch, nullptr, max_rows}, x, layer, out);
}

inline void gated_mlp_out(const Tensor& x_tensor, const Tensor& gate_weight, const Tensor& up_weight,
                          const Tensor& down_weight, const MaybeTensor& gate_bias,
                          const MaybeTensor& up_bias, const MaybeTensor& down_bias,
                          const GatingArguments& gating, const Tensor& scratch, const Tensor& hidden,
                          const Tensor& spare, const Tensor& out, int64_t max_rows) {
  const Operand x = input_of(x_tensor);
  const DenseArguments gate(gate_weight, gate_bias), up(up_weight, up_bias), down(down_weight, down_bias);
  run_mlp<DenseProjection>({x_tensor, scratch, nullptr, max_rows}, x, {x, gate, up, down}, gating, hidden,
                           spare, out);
}

struct PackedArguments {
  using IsGroup = void;
  MaybeTensor packed;
  DenseArguments dense;

  explicit PackedArguments(Arguments& in, bool is_optional = false)
      : packed(in.maybe<Tensor>(is_optional)), dense(in, is_optional) {}
  bool is_given() const { return packed && dense.is_given(); }
};

// The GEMV reads the packed copy, and the fallback the dense weight.
struct PackedProjection : DenseProjection {
  using Args = PackedArguments;
  static constexpr bool kHasGatedGemv = false;

  PackedProjection(const Args& args, ScalarType type, int64_t features, int64_t in_features)
      : DenseProjection(args.dense, type, features, in_features) {
    require(args.is_given() && has_packed_layout(*args.packed, type), "packed",
            "must be the weight in its packed layout");
    weight.data = const_cast<void*>(args.packed->const_data_ptr());
  }

  bool has_packed_layout(const Tensor& packed, ScalarType type) const {
    int32_t packed_type;  // the stable ABI has no name for it
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(packed.get(), &packed_type));
    const int64_t lanes = vector_lanes(), pair = type == ScalarType::BFloat16 ? 2 : 1;
    const int64_t shape[] = {(weight.rows + lanes - 1) / lanes, padded_size(weight.columns) / pair, lanes,
                             type == ScalarType::Half ? 1 : 2};
    return packed_type == int32_t(ScalarType::Bits16) && packed.is_cpu() && packed.is_contiguous() &&
           std::ranges::equal(packed.sizes(), shape);
  }

  bool shares_gemv_with(const Layer&) const { return true; }
  static bool takes_gemv(const Context& context, int64_t rows) { return rows <= context.max_rows; }

  static void gemv(const Context& context, const Matrix& x, std::span<const Layer> layers, const Gating*,
                     const Destination* outs) {
    const Operand shuffled = output(*context.extra, "shuffled", ScalarType::Float, kSmallM, kAny);
    require(shuffled.columns >= padded_size(x.columns), "shuffled", "is too small");
    project_packed(context.dtype, x, layers, static_cast<float*>(shuffled.data), outs);
  }
};

inline void packed_linear_out(const Tensor& x, const PackedArguments& layer, const Tensor& shuffled,
                              const Tensor& partials, const Tensor& out, int64_t max_rows) {
  run_linear<PackedProjection>({x, partials, &shuffled, max_rows}, x, layer, out);
}

inline void packed_gated_mlp_out(const Tensor& x_tensor, const PackedArguments& gate, const PackedArguments& up,
                                 const PackedArguments& down, const GatingArguments& gating,
                                 const Tensor& shuffled, const Tensor& partials, const Tensor& hidden,
                                 const Tensor& spare, const Tensor& out, int64_t max_rows) {
  const Operand x = input_of(x_tensor);
  run_mlp<PackedProjection>({x_tensor, partials, &shuffled, max_rows}, x, {x, gate, up, down}, gating, hidden,
                            spare, out);
}

// Calls run(expert, first row, end row) for each expert that has rows, and zeroes the rows left over.
template <typename Run>
void for_each_expert(const Operand& ends, const Operand& out, Run run) {
  int64_t first = 0;
  for (int64_t expert = 0; expert < ends.columns; ++expert) {
    const int64_t end = *ends.at<int32_t>(0, expert);
    require(first <= end && end <= out.rows, "offsets", "must rise, and end within x");
    if (first < end) run(expert, first, end);
    first = end;
  }
  const Operand rest = out.between(first, out.rows);
  std::fill_n(static_cast<char*>(rest.data), rest.rows * rest.columns * out.tensor.element_size(), 0);
}

inline DenseArguments expert_of(const Tensor& all, int64_t expert) {
  const int64_t sizes[] = {all.size(1), all.size(2)}, strides[] = {all.stride(1), all.stride(2)};
  return DenseArguments(view_of(all, expert * all.stride(0), sizes, strides), {});
}

inline void grouped_linear_out(const Tensor& x_tensor, const Tensor& weight, const Tensor& offsets,
                               const MaybeTensor& bias, const Tensor& scratch, const Tensor& out_tensor,
                               int64_t max_rows) {
  const Context context(x_tensor, scratch, nullptr, max_rows);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x = input_of(x_tensor), ends(offsets, "offsets", ScalarType::Int, 1, kAny, 1);
  require(weight.dim() == 3 && weight.size(0) == ends.columns, "weight", "has the wrong shape");
  if (bias) require_like(*bias, "bias", type, {ends.columns, weight.size(1)});
  const Operand out = output(out_tensor, "out", type, x.rows, weight.size(1));
  for_each_expert(ends, out, [&](int64_t expert, int64_t first, int64_t end) {
    DenseArguments own = expert_of(weight, expert);
    if (bias) own.bias = view_of(*bias, expert * bias->stride(0), {{bias->size(1)}}, {{bias->stride(1)}});
    run_layer(context, x.between(first, end), DenseProjection(own, type, kAny, x.columns),
              out.between(first, end));
  });
}

// Runs the MLP of each expert that has rows. The others' weights are never touched.
inline void experts_out(const Tensor& x_tensor, const Tensor& gate_weight, const Tensor& up_weight,
                        const Tensor& down_weight, const Tensor& offsets, const GatingArguments& gating,
                        const Tensor& scratch, const Tensor& hidden_tensor, const Tensor& spare_tensor,
                        const Tensor& out_tensor, int64_t max_rows) {
  const Context context(x_tensor, scratch, nullptr, max_rows);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x = input_of(x_tensor), ends(offsets, "offsets", ScalarType::Int, 1, kAny, 1);
  for (const Tensor* weight : {&gate_weight, &up_weight, &down_weight}) {
    require(weight->dim() == 3 && weight->size(0) == ends.columns, "weight", "has the wrong shape");
  }
  const Operand hidden = output(hidden_tensor, "hidden", type, x.rows, gate_weight.size(1));
  const Operand spare = output(spare_tensor, "spare", type, x.rows, hidden.columns);
  const Operand out = output(out_tensor, "out", type, x.rows, down_weight.size(1));
  for_each_expert(ends, out, [&](int64_t expert, int64_t first, int64_t end) {
    const DenseArguments gate = expert_of(gate_weight, expert), up = expert_of(up_weight, expert),
                         down = expert_of(down_weight, expert);
    Mlp<DenseProjection>(x, gate, up, down)
        .run(context, x.between(first, end), gating, hidden.between(first, end),
             spare.between(first, end), out.between(first, end));
  });
}

}  // namespace fxweld

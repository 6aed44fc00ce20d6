// The out variants of the quantized ops.
#include "matmul/fused_bindings.h"
#include "matmul/quant.h"
#include "runtime/launch.h"

namespace fxweld {

// A layer's arguments, in the order of ops/matmul.py.
struct QuantArguments {
  using IsGroup = void;
  MaybeTensor codes, scales, zeros, order;
  std::optional<std::string> encoding;
  std::optional<int64_t> group;
  MaybeTensor bias;
  std::optional<std::string> activations;

  explicit QuantArguments(Arguments& in, bool is_optional = false)
      : codes(in.maybe<Tensor>(is_optional)),
        scales(in.maybe<Tensor>(is_optional)),
        zeros(in.next<MaybeTensor>()),
        order(in.next<MaybeTensor>()),
        encoding(in.maybe<std::string>(is_optional)),
        group(in.maybe<int64_t>(is_optional)),
        bias(in.next<MaybeTensor>()),
        activations(in.next<std::optional<std::string>>()) {}
  bool is_given() const { return codes && scales && encoding && group; }
};

inline Matrix table_of(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  const Operand table(tensor, name, tensor.scalar_type(), rows, columns);
  require(table.row_major() || !table.rows, name, "must have contiguous rows");
  return table;
}

inline Matrix bytes_of(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  require(tensor.element_size() == 1, name, "must be of a one-byte dtype");
  return table_of(tensor, name, rows, columns);
}

struct QuantProjection : QuantLayer {
  using Args = QuantArguments;
  using Kernels = QuantLayer;
  static constexpr bool kHasGatedGemv = true;
  const Args* given;
  int64_t first_feature = 0;  // of the given tensors

  QuantProjection(const Args& args, ScalarType type, int64_t features, int64_t columns) : given(&args) {
    require(args.is_given(), "codes", "are missing");
    in_features = columns;
    require(in_features < 1 << kByChannel, "x", "has too many columns");
    const int64_t group = *args.group;
    require(group == 0 || (32 <= group && group <= 256 && std::has_single_bit(uint64_t(group))), "group",
            "must be 0, 32, 64, 128 or 256");
    group_shift = group ? std::countr_zero(uint64_t(group)) : kByChannel;
    const int64_t groups = group ? (in_features + group - 1) / group : 1;
    encoding = find_encoding(*args.encoding);
    require(encoding, "encoding", "must be one that has a CPU kernel");
    require(!encoding->block || group_shift >= 8, "group", "must be 0 or 256 with this encoding");
    int8_x = args.activations == "int8" && encoding->is_integer;
    codes = bytes_of(*args.codes, "codes", features, Planes(*encoding, in_features).minimums);
    scale_type = dtype_of(*args.scales, "scales");
    scales = table_of(*args.scales, "scales", codes.rows, groups);
    if (encoding->has_minimums) {
      require(args.zeros && args.zeros->scalar_type() == args.scales->scalar_type(), "zeros",
              "must be minimums in the scales' dtype");
      zeros = table_of(*args.zeros, "zeros", codes.rows, groups);
    } else if (args.zeros) {
      require(!encoding->levels && !encoding->block, "zeros", "must be None with this encoding");
      zeros = bytes_of(*args.zeros, "zeros", codes.rows, groups);
    }
    if (args.bias) bias = Operand(*args.bias, "bias", type, 1, codes.rows, 1);
    if (args.order) {
      require(args.order->is_contiguous(), "order", "must be contiguous");
      order = Operand(*args.order, "order", ScalarType::Int, 1, in_features, 1).at<int32_t>(0, 0);
      const auto is_inside = [&](int32_t column) { return column >= 0 && column < in_features; };
      require(std::all_of(order, order + in_features, is_inside), "order", "is out of range");
    }
  }

  int64_t features() const { return codes.rows; }

  QuantProjection between(int64_t first, int64_t end) const {
    QuantProjection part = *this;
    const auto slice = [&](Matrix& table, const MaybeTensor& tensor) {
      if (!tensor) return;
      table.data = static_cast<char*>(table.data) + first * table.row_stride * tensor->element_size();
      table.rows = end - first;
    };
    slice(part.codes, given->codes), slice(part.scales, given->scales), slice(part.zeros, given->zeros);
    if (given->bias) {
      part.bias.data = static_cast<char*>(bias.data) + first * bias.column_stride * given->bias->element_size();
      part.bias.columns = end - first;
    }
    part.first_feature += first;
    return part;
  }

  bool shares_gemv_with(const QuantLayer& other) const { return stage_alike(*this, other); }

  static bool takes_gemv(const Context& context, int64_t rows) { return rows <= context.max_rows; }

  static void gemv(const Context& context, const Matrix& x, std::span<const QuantLayer> layers,
                     const Gating* gating, const Destination* outs) {
    float* staging = context.staging(quant_staging_size(x.rows, x.columns));
    project_quantized(context.dtype, x, layers, gating, staging, outs);
  }

  void fallback(const Context& context, const Operand& x, const Operand& out) const {
    const Operand space = output(*context.extra, "dense", x.tensor.scalar_type(), 1, kAny, 1);
    require(space.columns >= in_features, "dense", "is too small");
    const int64_t most = in_features ? space.columns / in_features : codes.rows;
    const int64_t chunk = most < codes.rows && most > 64 ? most / 64 * 64 : most;
    for (int64_t first = 0; first < codes.rows; first += chunk) {
      const int64_t count = std::min(chunk, codes.rows - first);
      dequantize(context.dtype, *this, first, Matrix{space.data, count, in_features, in_features});
      MaybeTensor some_bias;
      if (given->bias) {
        const int64_t offset = (first_feature + first) * bias.column_stride;
        some_bias = view_of(*given->bias, offset, {&count, 1}, {&bias.column_stride, 1});
      }
      aten_linear(x.as_tensor(), matrix_in(*context.extra, 0, count, in_features, in_features), some_bias,
                     matrix_in(out.tensor, out.offset + first, x.rows, count, codes.rows));
    }
  }
};

inline void quant_linear_out(const Tensor& x, const QuantArguments& layer, const Tensor& scratch,
                             const Tensor& dense, const Tensor& out, int64_t max_rows) {
  run_linear<QuantProjection>({x, scratch, &dense, max_rows}, x, layer, out);
}

inline void quant_gated_mlp_out(const Tensor& x_tensor, const QuantArguments& gate,
                                const QuantArguments& up, const QuantArguments& down,
                                const GatingArguments& gating, const Tensor& scratch, const Tensor& dense,
                                const Tensor& hidden, const Tensor& spare, const Tensor& out,
                                int64_t max_rows) {
  const Operand x = input_of(x_tensor);
  run_mlp<QuantProjection>({x_tensor, scratch, &dense, max_rows}, x, {x, gate, up, down}, gating, hidden,
                           spare, out);
}

// Runs the layer of each expert that has rows. The others' codes are never touched.
inline void quant_grouped_linear_out(const Tensor& x_tensor, const QuantArguments& stack, const Tensor& offsets,
                                     const Tensor& scratch, const Tensor& dense, const Tensor& out_tensor,
                                     int64_t max_rows) {
  const Context context(x_tensor, scratch, &dense, max_rows);
  const Operand x = input_of(x_tensor), ends(offsets, "offsets", ScalarType::Int, 1, kAny, 1);
  const QuantProjection all(stack, x_tensor.scalar_type(), kAny, x.columns);
  require(ends.columns && all.features() % ends.columns == 0, "codes", "must have as many rows for each expert");
  const Operand out = output(out_tensor, "out", x_tensor.scalar_type(), x.rows, all.features() / ends.columns);
  for_each_expert(ends, out, [&](int64_t expert, int64_t first, int64_t end) {
    const QuantProjection layer = all.between(expert * out.columns, (expert + 1) * out.columns);
    run_layer(context, x.between(first, end), layer, out.between(first, end));
  });
}

inline void dequantize_step(const QuantArguments& given, const Tensor& out_tensor) {
  const Operand out = output(out_tensor, "out", out_tensor.scalar_type(), kAny, kAny);
  const QuantProjection layer(given, out_tensor.scalar_type(), out.rows, out.columns);
  dequantize(dtype_of(out_tensor, "out"), layer, 0, Matrix{out.data, out.rows, out.columns, out.columns});
}

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  m.impl("dequantize_step", boxed<dequantize_step>);
  register_launch<linear_fused_out<QuantProjection>>(m, "fxweld::quant_linear_fused_out");
  register_launch<gated_mlp_fused_out<QuantProjection>>(m, "fxweld::quant_gated_mlp_fused_out");
  m.impl("quant_linear_out", boxed<quant_linear_out>);
  register_launch<quant_grouped_linear_out>(m, "fxweld::quant_grouped_linear_out");
  m.impl("quant_gated_mlp_out", boxed<quant_gated_mlp_out>);
}

}  // namespace fxweld

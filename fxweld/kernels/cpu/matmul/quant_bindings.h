// The out variants of the quantized ops.
#pragma once

#include "matmul/bindings.h"
#include "matmul/quant.h"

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
  using Given = QuantArguments;
  using Kernels = QuantLayer;
  const Given* given;

  QuantProjection(const Given& own, ScalarType type, int64_t features, int64_t columns) : given(&own) {
    require(own.is_given(), "codes", "are missing");
    depth = columns;
    require(depth < 1 << kByChannel, "x", "has too many columns");
    const int64_t group = *own.group;
    require(group == 0 || group == 32 || group == 64 || group == 128, "group", "must be 0, 32, 64 or 128");
    group_shift = group ? std::countr_zero(uint64_t(group)) : kByChannel;
    const int64_t groups = group ? (depth + group - 1) / group : 1;
    encoding = find_encoding(*own.encoding);
    require(encoding, "encoding", "must be one that has a CPU kernel");
    rounds = own.activations == "int8" && encoding->is_integer;
    codes = bytes_of(*own.codes, "codes", features, (depth * encoding->bits + 7) / 8);
    scale_type = dtype_of(*own.scales, "scales");
    scales = table_of(*own.scales, "scales", codes.rows, groups);
    if (own.zeros) zeros = bytes_of(*own.zeros, "zeros", codes.rows, groups);
    if (own.bias) bias = Operand(*own.bias, "bias", type, 1, codes.rows, 1);
    if (own.order) {
      require(own.order->is_contiguous(), "order", "must be contiguous");
      order = Operand(*own.order, "order", ScalarType::Int, 1, depth, 1).at<int32_t>(0, 0);
      const auto is_inside = [&](int32_t column) { return column >= 0 && column < depth; };
      require(std::all_of(order, order + depth, is_inside), "order", "is out of range");
    }
  }

  int64_t features() const { return codes.rows; }
  bool streams_with(const QuantLayer& other) const { return stage_alike(*this, other); }

  static void stream(const Means& means, const Matrix& x, std::span<const QuantLayer> layers,
                     const Gating* gating, const Destination* outs) {
    float* staging = means.staging(quant_staging_size(x.rows, x.columns));
    project_quantized(means.dtype, x, layers, gating, staging, outs);
  }

  void by_library(const Means& means, const Operand& x, const Operand& out) const {
    const Operand space = output(*means.extra, "dense", x.tensor.scalar_type(), 1, kAny, 1);
    require(space.columns >= depth, "dense", "is too small");
    const int64_t most = depth ? space.columns / depth : codes.rows;
    const int64_t chunk = most < codes.rows && most > 64 ? most / 64 * 64 : most;
    for (int64_t first = 0; first < codes.rows; first += chunk) {
      const int64_t count = std::min(chunk, codes.rows - first);
      dequantize(means.dtype, *this, first, Matrix{space.data, count, depth, depth});
      MaybeTensor some_bias;
      if (given->bias) {
        some_bias = view_of(*given->bias, first * bias.column_stride, {&count, 1}, {&bias.column_stride, 1});
      }
      library_linear(x.as_tensor(), matrix_in(*means.extra, 0, count, depth, depth), some_bias,
                     matrix_in(out.tensor, first, x.rows, count, codes.rows));
    }
  }
};

inline void quant_linear_out(const Tensor& x, const QuantArguments& layer, const Tensor& scratch,
                             const Tensor& dense, const Tensor& out, int64_t band) {
  run_linear<QuantProjection>({x, scratch, &dense, band}, x, layer, out);
}

inline void quant_gated_mlp_out(const Tensor& x_tensor, const QuantArguments& gate,
                                const QuantArguments& up, const QuantArguments& down,
                                const GatingArguments& gating, const Tensor& scratch, const Tensor& dense,
                                const Tensor& hidden, const Tensor& spare, const Tensor& out, int64_t band) {
  const Operand x = activation(x_tensor);
  run_mlp<QuantProjection>({x_tensor, scratch, &dense, band}, x, {x, gate, up, down}, gating, hidden,
                           spare, out);
}

}  // namespace fxweld

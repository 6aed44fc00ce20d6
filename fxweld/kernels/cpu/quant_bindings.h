// The out variants of the quantized ops.
#pragma once

#include <bit>

#include "operands.h"
#include "quant.h"

namespace fxweld {

// A layer's arguments, in the order of ops/quant_linear.py.
#define FXWELD_QUANT_PARAMETERS(name)                                                       \
  const Tensor &name##_codes, const Tensor &name##_scales, const MaybeTensor &name##_zeros, \
      const MaybeTensor &name##_order, const std::string &name##_encoding,                  \
      int64_t name##_group, const MaybeTensor &name##_bias,                                 \
      const std::optional<std::string> &name##_activations
#define FXWELD_QUANT_ARGUMENTS(name)                                                      \
  name##_codes, name##_scales, name##_zeros, name##_order, name##_encoding, name##_group, \
      name##_bias, name##_activations

inline Encoding encoding_of(const std::string& name) {
  if (name == "uint4") return Encoding::Uint4;
  if (name == "uint8") return Encoding::Uint8;
  if (name == "int8") return Encoding::Int8;
  require(name == "fp8", "encoding", "must be uint4, uint8, int8 or fp8");
  return Encoding::Fp8;
}

inline Matrix table_of(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  const Operand table(tensor, name, tensor.scalar_type(), rows, columns);
  require(table.row_major() || !table.rows, name, "must have contiguous rows");
  return table;
}

inline Matrix bytes_of(const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
  require(tensor.element_size() == 1, name, "must be of a one-byte dtype");
  return table_of(tensor, name, rows, columns);
}

inline Tensor view_of(const Tensor& whole, int64_t offset, std::initializer_list<int64_t> sizes,
                      std::initializer_list<int64_t> strides) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(whole.get(), sizes.size(), sizes.begin(),
                                                        strides.begin(), offset, &view));
  return Tensor(view);
}

struct QuantProjection : QuantLayer {
  const MaybeTensor& bias_tensor;

  QuantProjection(FXWELD_QUANT_PARAMETERS(own), ScalarType type, int64_t features, int64_t columns)
      : bias_tensor(own_bias) {
    depth = columns;
    require(depth < 1 << kByChannel, "x", "has too many columns");
    require(own_group == 0 || own_group == 32 || own_group == 64 || own_group == 128, "group",
            "must be 0, 32, 64 or 128");
    group_shift = own_group ? std::countr_zero(uint64_t(own_group)) : kByChannel;
    const int64_t groups = own_group ? (depth + own_group - 1) / own_group : 1;
    encoding = encoding_of(own_encoding);
    rounds = own_activations == "int8" && encoding != Encoding::Fp8;
    codes = bytes_of(own_codes, "codes", features, encoding == Encoding::Uint4 ? (depth + 1) / 2 : depth);
    scale_type = dtype_of(own_scales, "scales");
    scales = table_of(own_scales, "scales", codes.rows, groups);
    if (own_zeros) zeros = bytes_of(*own_zeros, "zeros", codes.rows, groups);
    if (own_bias) bias = Operand(*own_bias, "bias", type, 1, codes.rows, 1);
    if (own_order) {
      require(own_order->is_contiguous(), "order", "must be contiguous");
      order = Operand(*own_order, "order", ScalarType::Int, 1, depth, 1).at<int32_t>(0, 0);
      const auto is_inside = [&](int32_t column) { return column >= 0 && column < depth; };
      require(std::all_of(order, order + depth, is_inside), "order", "is out of range");
    }
  }

  void by_library(Dtype dtype, const Operand& x, const Tensor& dense, const Operand& out) const {
    const Operand space = output(dense, "dense", x.tensor.scalar_type(), 1, kAny, 1);
    require(space.columns >= depth, "dense", "is too small");
    const int64_t most = depth ? space.columns / depth : codes.rows;
    const int64_t chunk = most < codes.rows && most > 64 ? most / 64 * 64 : most;
    for (int64_t first = 0; first < codes.rows; first += chunk) {
      const int64_t count = std::min(chunk, codes.rows - first);
      dequantize(dtype, *this, first, Matrix{space.data, count, depth, depth});
      MaybeTensor some_bias;
      if (bias_tensor) {
        some_bias = view_of(*bias_tensor, first * bias.column_stride, {count}, {bias.column_stride});
      }
      library_linear(x.tensor, view_of(dense, 0, {count, depth}, {depth, 1}), some_bias,
                     view_of(out.tensor, first, {x.rows, count}, {codes.rows, 1}));
    }
  }
};

inline float* quant_staging_in(const Tensor& scratch, int64_t size) {
  const std::span<float> floats = floats_in(scratch, "scratch");
  require(std::ssize(floats) >= size, "scratch", "is too small");
  return floats.data();
}

inline void quant_linear_out(const Tensor& x_tensor, FXWELD_QUANT_PARAMETERS(own),
                             const Tensor& scratch, const Tensor& dense, const Tensor& out_tensor,
                             int64_t band) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x(x_tensor, "x", type, kAny, kAny);
  const QuantProjection layer(FXWELD_QUANT_ARGUMENTS(own), type, kAny, x.columns);
  const Operand out = output(out_tensor, "out", type, x.rows, layer.codes.rows);
  if (x.rows > band) return layer.by_library(dtype, x, dense, out);
  float* staging = quant_staging_in(scratch, quant_staging_size(x.rows, x.columns));
  project_quantized(dtype, x, &layer, nullptr, staging, out);
}

inline void quant_gated_mlp_out(const Tensor& x_tensor, FXWELD_QUANT_PARAMETERS(gate),
                                FXWELD_QUANT_PARAMETERS(up), FXWELD_QUANT_PARAMETERS(down),
                                const std::string& activation, const MaybeRamp& gate_ramp,
                                const MaybeRamp& up_ramp, const Tensor& scratch, const Tensor& dense,
                                const Tensor& hidden_tensor, const Tensor& spare_tensor,
                                const Tensor& out_tensor, int64_t band) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x(x_tensor, "x", type, kAny, kAny);
  const QuantProjection gate(FXWELD_QUANT_ARGUMENTS(gate), type, kAny, x.columns);
  const int64_t width = gate.codes.rows;
  const QuantProjection up(FXWELD_QUANT_ARGUMENTS(up), type, width, x.columns);
  const QuantProjection down(FXWELD_QUANT_ARGUMENTS(down), type, kAny, width);
  const Gating gating = gating_of(activation, gate_ramp, up_ramp);
  const Operand hidden = output(hidden_tensor, "hidden", type, x.rows, width);
  const Operand out = output(out_tensor, "out", type, x.rows, down.codes.rows);
  if (x.rows > band) {
    const Operand spare = output(spare_tensor, "spare", type, x.rows, width);
    gate.by_library(dtype, x, dense, hidden);
    up.by_library(dtype, x, dense, spare);
    apply_gating(dtype, gating, hidden.data, spare.data, hidden.data, x.rows * width);
    return down.by_library(dtype, hidden, dense, out);
  }
  float* staging = quant_staging_in(scratch, std::max(2 * quant_staging_size(x.rows, x.columns),
                                                      quant_staging_size(x.rows, width)));
  const QuantLayer both[] = {gate, up};
  project_quantized(dtype, x, both, &gating, staging, hidden);
  project_quantized(dtype, hidden, &down, nullptr, staging, out);
}

}  // namespace fxweld

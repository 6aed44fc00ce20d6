// Turns the ops' arguments into what the kernels see, and checks each on the way.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <limits>
#include <span>

#include "matmul/matmul.h"

namespace fxweld {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;
using MaybeClamp = std::optional<std::vector<double>>;

constexpr int64_t kAny = -1;

[[noreturn]] C10_NOINLINE inline void refuse(const char* argument, const char* problem) {
  throw std::invalid_argument(std::string("fxweld: ") + argument + " " + problem);
}

inline void require(bool holds, const char* argument, const char* problem) {
  if (!holds) refuse(argument, problem);
}

inline Dtype dtype_of(const Tensor& x, const char* name = "x") {
  const ScalarType type = x.scalar_type();
  if (type == ScalarType::BFloat16) return Dtype::BFloat16;
  if (type == ScalarType::Half) return Dtype::Float16;
  require(type == ScalarType::Float, name, "must be float32, float16 or bfloat16");
  return Dtype::Float32;
}

inline Tensor view_of(const Tensor& whole, int64_t offset, std::span<const int64_t> sizes,
                      std::span<const int64_t> strides) {
  AtenTensorHandle view;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(whole.get(), sizes.size(), sizes.data(),
                                                        strides.data(), offset, &view));
  return Tensor(view);
}

inline Tensor matrix_in(const Tensor& whole, int64_t offset, int64_t rows, int64_t columns,
                        int64_t row_stride, int64_t column_stride = 1) {
  const int64_t sizes[] = {rows, columns}, strides[] = {row_stride, column_stride};
  return view_of(whole, offset, sizes, strides);
}

// A tensor that has passed its checks, viewed as the Matrix that the kernels take. If it may have
// any number of dimensions, all but the last are flattened into rows.
struct Operand : Matrix {
  const Tensor& tensor;
  int64_t offset = 0;

  C10_NOINLINE Operand(const Tensor& tensor, const char* name, ScalarType type, int64_t expected_rows,
                       int64_t expected_columns, int64_t dimensions = 2)
      : tensor(tensor) {
    require(tensor.is_cpu() && tensor.scalar_type() == type, name, "has the wrong device or dtype");
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    require(dimensions == kAny ? !sizes.empty() : int64_t(sizes.size()) == dimensions, name,
            "has the wrong number of dimensions");
    // Unlike data_ptr, this leaves a copy-on-write weight shared.
    data = const_cast<void*>(tensor.const_data_ptr());
    rows = 1, columns = sizes.back(), column_stride = strides.back();
    bool is_even = true;
    for (int64_t axis = int64_t(sizes.size()) - 2; axis >= 0; rows *= sizes[axis--]) {
      if (rows == 1) row_stride = strides[axis];
      is_even &= sizes[axis] == 1 || strides[axis] == rows * row_stride;
    }
    require(is_even || !rows || !columns, name, "must have evenly spaced rows");
    require((expected_rows == kAny || rows == expected_rows) &&
                (expected_columns == kAny || columns == expected_columns),
            name, "has the wrong shape");
  }

  Operand between(int64_t first_row, int64_t end_row) const {
    Operand part = *this;
    part.rows = end_row - first_row, part.offset += first_row * row_stride;
    part.data = static_cast<char*>(data) + first_row * row_stride * tensor.element_size();
    return part;
  }

  Tensor as_tensor() const {
    return matrix_in(tensor, offset, rows, columns, rows > 1 ? row_stride : columns * column_stride,
                     column_stride);
  }
};

inline Operand output(const Tensor& tensor, const char* name, ScalarType type, int64_t rows,
                      int64_t columns, int64_t dimensions = 2) {
  Operand operand(tensor, name, type, rows, columns, dimensions);
  require(tensor.is_contiguous(), name, "must be contiguous");
  operand.data = tensor.mutable_data_ptr();
  return operand;
}

using Sizes = std::initializer_list<int64_t>;

inline void require_like(const Tensor& tensor, const char* name, ScalarType type, Sizes expected) {
  require(tensor.is_cpu() && tensor.scalar_type() == type, name, "has the wrong device or dtype");
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  require(std::ranges::equal(tensor.sizes(), expected, fits), name, "has the wrong shape");
}

inline Strided strided(const MaybeTensor& tensor, const char* name, ScalarType type, Sizes expected) {
  if (!tensor) return {};
  require_like(*tensor, name, type, expected);
  Strided found{const_cast<void*>(tensor->const_data_ptr())};
  if (type != ScalarType::Long && type != ScalarType::Int) found.dtype = dtype_of(*tensor, name);
  std::ranges::copy(tensor->sizes(), found.size.begin());
  std::ranges::copy(tensor->strides(), found.stride.begin());
  return found;
}

inline Strided written(const Tensor& tensor, const char* name, ScalarType type, Sizes expected) {
  Strided found = strided(tensor, name, type, expected);
  found.data = tensor.mutable_data_ptr();
  return found;
}

// The type to expect of an operand that may be float32 beside another type.
inline ScalarType or_float(const MaybeTensor& tensor, ScalarType type) {
  return tensor && tensor->scalar_type() == ScalarType::Float ? ScalarType::Float : type;
}

inline const Activation* activation_of(const std::string& name) {
  const Activation* activation = find_activation(name);
  require(activation, "activation", "must be one that has a CPU kernel");
  return activation;
}

inline AffineClamp clamp_of(const MaybeClamp& clamp, const char* name) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (!clamp) return {1, 0, -kInfinity, kInfinity};
  const std::vector<double>& r = *clamp;
  require(r.size() == 4, name, "must be [scale, shift, low, high]");
  return {float(r[0]), float(r[1]), float(r[2]), float(r[3])};
}

inline std::span<float> floats_in(const Tensor& scratch, const char* name) {
  const Operand floats = output(scratch, name, ScalarType::Float, 1, kAny, 1);
  return {static_cast<float*>(floats.data), size_t(floats.columns)};
}

inline void aten_linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                           const Tensor& out) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(x), from(weight), from(bias), from(out)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::linear", "out", stack, TORCH_ABI_VERSION));
  torch::stable::detail::to<Tensor>(stack[0]);  // releases the returned handle
}

}  // namespace fxweld

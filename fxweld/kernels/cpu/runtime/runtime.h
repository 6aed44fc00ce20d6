// What all kernels share. Nothing here knows of tensors or of graphs.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

namespace fxweld {

// The small-M threshold: one pass over the weights serves at most this many rows of the input.
constexpr int64_t kSmallM = 32;
// Staged rows and packed weights pad K (or head_dim) to a multiple of this on every processor.
constexpr int64_t kPadding = 32;

enum class Dtype { Float32, Float16, BFloat16 };

// Strides are in elements. A vector is a matrix of one row; an absent one has no data.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0, columns = 0, row_stride = 0, column_stride = 1;

  template <typename T>
  T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * row_stride + column * column_stride;
  }
  bool row_major() const { return column_stride == 1 || columns <= 1; }
  bool column_major() const { return row_stride == 1 || rows <= 1; }
};

// A tensor of any strides, which are in elements. An absent one has no data.
struct Strided {
  static constexpr int kMostAxes = 5;
  void* data = nullptr;
  Dtype dtype = Dtype::Float32;  // means nothing for integers
  std::array<int64_t, kMostAxes> size = {}, stride = {};

  template <typename T>
  T* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

inline int64_t padded_size(int64_t size) {
  return (size + kPadding - 1) / kPadding * kPadding;
}

// The quantized kernels are a library of their own, which calls what is marked with this.
#define FXWELD_EXPORT __attribute__((visibility("default")))

// Whoever links the kernels defines these, so that the kernels run on the host's thread pool.
FXWELD_EXPORT void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>&);
FXWELD_EXPORT int64_t thread_count();

}  // namespace fxweld

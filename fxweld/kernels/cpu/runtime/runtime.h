// What all kernels share. Nothing here knows of tensors or of graphs.
#pragma once

#include <cstdint>
#include <functional>

namespace fxweld {

// Rows of the activation that one pass over the weights serves.
constexpr int64_t kBand = 32;
// Staged rows and packed weights pad K to a multiple of this, whatever the vector width.
constexpr int64_t kDepthPadding = 32;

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

inline int64_t padded_depth(int64_t depth) {
  return (depth + kDepthPadding - 1) / kDepthPadding * kDepthPadding;
}

// Supplied by whoever links the kernels, so that they run on the host's thread pool.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>&);
int64_t thread_count();

}  // namespace fxweld

// What the kernels offer to bindings.cpp. Nothing here knows of tensors or of graphs.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace fxweld {

// Rows of the activation that one pass over the weights serves.
constexpr int64_t kBand = 32;
// Staged rows and packed weights pad K to a multiple of this, whatever the vector width.
constexpr int64_t kDepthPadding = 32;

enum class Dtype { Float32, Float16, BFloat16 };
enum class Activation { Silu, Gelu, GeluTanh };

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

struct Layer {
  Matrix weight;  // [N, K]
  Matrix bias;    // [1, N], or absent
};

// v -> clamp(scale * v + shift, low, high)
struct Ramp {
  float scale, shift, low, high;
};

// hidden = activation(gate_ramp(gate)) * up_ramp(up)
struct Gating {
  Activation activation;
  Ramp gate_ramp, up_ramp;
};

// v -> residual + scale * v, or with a cap, residual + cap * tanh(scale * v)
struct Tail {
  float scale = 1;
  std::optional<float> cap;
  Matrix residual;  // may be absent

  bool is_empty() const { return scale == 1 && !cap && !residual.data; }
};

// Where a layer's result goes. It is row-major.
struct Destination : Matrix {
  Tail tail;
};

// v -> (v - mean, if centered) / sqrt(mean square + eps) * (offset + weight) + bias
struct Norm {
  Matrix weight, bias;  // either may be absent
  float eps, offset;
  bool centered;
};

inline int64_t padded_depth(int64_t depth) {
  return (depth + kDepthPadding - 1) / kDepthPadding * kDepthPadding;
}

// Floats of scratch that the kernels below need for an activation of this shape.
inline int64_t staging_size(int64_t rows, int64_t depth) {
  return (rows < kBand ? rows : kBand) * padded_depth(depth);
}

// outs[i] = layers[i](x), or with a gating, outs[0] = gating(layers[0](x), layers[1](x)).
// The weights, at most three, are all row-major or all column-major.
void project(Dtype, const Matrix& x, std::span<const Layer>, const Gating*, float* staging,
             const Destination* outs);

// out = layer(x), whose weight's data is in the layout of packed.h for `vector_lanes()` lanes.
void project_packed(Dtype, const Matrix& x, const Layer&, float* staging, const Matrix& out);
int vector_lanes();

void normalize(Dtype, const Matrix& x, const Norm&, const Matrix& out);

// In place.
void apply_tail(Dtype, const Destination&);

// hidden = gating(gate, up), on contiguous arrays. It may lie where either of them does.
void apply_gating(Dtype, const Gating&, const void* gate, const void* up, void* hidden,
                  int64_t count);

// Supplied by whoever links the kernels, so that they run on the host's thread pool.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>&);
int64_t thread_count();

}  // namespace fxweld

// What the dense matmul kernels offer to the bindings.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "runtime/runtime.h"

namespace fxweld {

// Returns the row of this name in the table of activations.h, or null if there is none.
struct Activation;
FXWELD_EXPORT const Activation* find_activation(std::string_view name);

struct Layer {
  Matrix weight;  // [N, K]
  Matrix bias;    // [1, N], or absent
};

// v -> clamp(scale * v + shift, low, high)
struct AffineClamp {
  float scale, shift, low, high;
};

// hidden = activation(gate_clamp(gate)) * up_clamp(up)
struct Gating {
  const Activation* activation;
  AffineClamp gate_clamp, up_clamp;
};

// v -> residual + scale * v, or with a cap, residual + cap * tanh(scale * v)
struct Epilogue {
  float scale = 1;
  std::optional<float> cap;
  Matrix residual;  // may be absent

  bool is_empty() const { return scale == 1 && !cap && !residual.data; }
};

// Where a layer's result goes. It is row-major.
struct Destination : Matrix {
  Epilogue epilogue;
};

// v -> (v - mean, if centered) / sqrt(mean square + eps) * (offset + weight) + bias
struct Norm {
  Matrix weight, bias;  // either may be absent
  float eps, offset;
  bool centered;
};

// Returns the floats of scratch that the kernels below need for an input of this shape.
inline int64_t staging_size(int64_t rows, int64_t in_features) {
  return (rows < kSmallM ? rows : kSmallM) * padded_size(in_features);
}

// outs[i] = layers[i](x), or with a gating, outs[0] = gating(layers[0](x), layers[1](x)).
// The weights, at most three, are all row-major or all column-major.
void project(Dtype, const Matrix& x, std::span<const Layer>, const Gating*, float* staging,
             const Destination* outs);

// outs[i] = layers[i](x), for weights in the layout of packed.h with `vector_lanes()` lanes.
void project_packed(Dtype, const Matrix& x, std::span<const Layer>, float* staging, const Destination* outs);
int vector_lanes();

FXWELD_EXPORT void normalize(Dtype, const Matrix& x, const Norm&, const Matrix& out);

// Applies the destination's epilogue in place, after the fallback has written the product there.
FXWELD_EXPORT void apply_epilogue(Dtype, const Destination&);

// hidden = gating(gate, up), on contiguous arrays. `hidden` may alias either input.
FXWELD_EXPORT void apply_gating(Dtype, const Gating&, const void* gate, const void* up, void* hidden,
                                int64_t count);

}  // namespace fxweld

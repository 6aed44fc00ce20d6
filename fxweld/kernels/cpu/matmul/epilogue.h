// Finishes fp32 sums: adds the bias, applies the gating or the epilogue, and rounds once to the
// output's type.
#pragma once

#include "matmul/activations.h"

namespace fxweld {

// at::vec::minimum and maximum keep a NaN, as torch.clamp does.
inline Vec apply(const AffineClamp& clamp, Vec v) {
  v = at::vec::fmadd(v, Vec(clamp.scale), Vec(clamp.shift));
  return at::vec::minimum(at::vec::maximum(v, Vec(clamp.low)), Vec(clamp.high));
}

inline Vec apply(const Gating& gating, Vec gate, Vec up) {
  return gating.activation->forward(apply(gating.gate_clamp, gate)) * apply(gating.up_clamp, up);
}

template <typename T>
Vec apply(const Epilogue& epilogue, Vec v, int64_t row, int64_t column, int64_t lanes) {
  Floats result = unwrap(v) * epilogue.scale;
  if (epilogue.cap) result = result == result ? *epilogue.cap * hyperbolic_tangent(result) : result;
  const Matrix& r = epilogue.residual;
  if (r.data) result += unwrap(widen(r.at<T>(row, column), lanes, r.column_stride));
  return Vec::loadu(&result);
}

// One pass over the weights: a plain layer, or a gate and an up layer with their gating.
struct Pass {
  Matrix x;
  Layer layers[2];
  const Gating* gating;
  Destination out;

  int layer_count() const { return gating ? 2 : 1; }
};

// The passes of one launch, over at most kSmallM rows of x. Their output columns are cut into units,
// which are numbered through all the passes.
struct Passes {
  Pass each[3];
  int64_t count, starts[4] = {};

  template <typename T>
  static Passes of(const Matrix& x, int64_t first_row, std::span<const Layer> layers,
                   const Gating* gating, const Destination* outs, int64_t unit) {
    const auto slice_rows = [&](Matrix& matrix) {
      if (matrix.data) matrix.data = matrix.at<T>(first_row, 0);
      matrix.rows = std::min(kSmallM, x.rows - first_row);
    };
    Passes passes{.count = gating ? 1 : std::ssize(layers)};
    for (int i = 0; i < passes.count; ++i) {
      Pass& pass = passes.each[i] = {x, {layers[i], gating ? layers[1] : Layer{}}, gating, outs[i]};
      slice_rows(pass.x), slice_rows(pass.out), slice_rows(pass.out.epilogue.residual);
      passes.starts[i + 1] = passes.starts[i] + ceil_div(pass.out.columns, unit);
    }
    return passes;
  }

  int64_t units() const { return starts[count]; }
};

// Finishes `count` output columns from `first` on. sums[layer] is [x.rows][stride], and is
// readable up to the next whole vector.
template <typename T>
C10_NOINLINE void finish(const Pass& pass, const float* const sums[2], int64_t stride,
                         int64_t first, int64_t count) {
  for (int64_t n = 0; n < count; n += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, count - n);
    Vec bias[2] = {Vec(0.f), Vec(0.f)};
    for (int i = 0; i < pass.layer_count(); ++i) {
      const Matrix& b = pass.layers[i].bias;
      if (b.data) bias[i] = widen(b.at<T>(0, first + n), lanes, b.column_stride);
    }
    for (int64_t m = 0; m < pass.x.rows; ++m) {
      const auto biased = [&](int i) { return Vec::loadu(sums[i] + m * stride + n) + bias[i]; };
      const Vec result = pass.gating ? apply(*pass.gating, biased(0), biased(1))
                                     : apply<T>(pass.out.epilogue, biased(0), m, first + n, lanes);
      narrow(result, pass.out.at<T>(m, first + n), lanes);
    }
  }
}

}  // namespace fxweld

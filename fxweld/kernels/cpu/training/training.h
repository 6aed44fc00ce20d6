// The steps that the chunked ops are made of. Nothing here knows of tensors or of graphs.
#pragma once

#include <optional>
#include <span>

#include "matmul/matmul.h"

namespace fxweld {

// A matrix that is of the operands' type, or of fp32.
struct Sums : Matrix {
  bool wide = false;
};

// One thread multiplies blocks of at most kProductBlock rows and columns, kProductSteps at a time.
constexpr int64_t kProductBlock = 384, kProductSteps = 128;
constexpr int64_t kProductWorkspace = kProductBlock * (kProductBlock + 2 * kProductSteps);

// out = addend + a @ b, for 16-bit operands of any strides. The addend may be absent, or be `out`.
void multiply(Dtype, const Matrix& a, const Matrix& b, const Sums& addend, const Sums& out,
              std::span<float> workspace);

// Contiguous arrays. d_gate and d_up may alias gate and up.
struct GatingGradients {
  const void *gate, *up;
  void *d_gate, *d_up;
  void* hidden;  // holds its own gradient on entry
  bool flat_corners;  // whether a clamp's gradient is zero exactly at its bounds
};
void gate_backward(Dtype, const Gating&, const GatingGradients&, int64_t count);

// out = the gradient of x, given that of its norm.
void norm_backward(Dtype, const Matrix& x, const Norm&, const Matrix& grad, const Matrix& out);

// Some columns of the logits. A score is scale * logit, or with a cap, cap * tanh(scale * logit).
struct Logits {
  Matrix chunk;
  int64_t first;  // its first column
  const int64_t* targets;
  int64_t ignored;
  float scale;
  std::optional<float> cap;
};

// Accumulates a chunk into each row's {largest score, sum of exponentials}. The last one sets the losses.
void add_to_losses(Dtype, const Logits&, bool is_last, float* statistics, float* losses);
// Overwrites a chunk with its gradient.
void differentiate_losses(Dtype, const Logits&, const float* statistics, const Matrix& d_losses);

}  // namespace fxweld

// What the kernel of SDPA's gradients offers to its bindings. ops/attention_backward.py defines them.
#pragma once

#include "attention/attention.h"

namespace fxweld {

constexpr int64_t kBackwardBlock = 64;

// All but the mask have contiguous rows. d_key and d_value are fp32, and have the query's heads.
struct AttentionBackward {
  Dtype dtype;
  bool causal;
  float scale;
  Array grad, query, key, value, result, logsumexp, d_query, d_key, d_value;
  Scores mask;
};

// Returns the floats of scratch that one thread needs.
inline int64_t backward_workspace_size(int64_t tokens, int64_t head_dim) {
  const int64_t rows = (tokens + kBackwardBlock - 1) / kBackwardBlock * kBackwardBlock;
  return (rows + kBackwardBlock) * (5 * padded_size(head_dim) + 2) + 3 * kBackwardBlock * kBackwardBlock;
}

// Uses as many threads as there are workspaces.
void attend_backward(const AttentionBackward&, std::span<float> workspaces);

}  // namespace fxweld

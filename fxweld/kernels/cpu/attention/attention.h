// What the attention and rotary kernels offer to the bindings. Their files in ops/ define the results.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "matmul/matmul.h"

namespace fxweld {

// This many query rows share one staged block of keys.
constexpr int64_t kTileRows = 192;
constexpr int64_t kKeyBlock = 192;

// [batch, heads, length, columns], with strides in elements.
struct Array {
  void* data = nullptr;
  std::array<int64_t, 4> size = {}, stride = {};

  int64_t offset(int64_t batch, int64_t head, int64_t position) const {
    return batch * stride[0] + head * stride[1] + position * stride[2];
  }
  template <typename T>
  T* at(int64_t batch, int64_t head, int64_t position) const {
    return static_cast<T*>(data) + offset(batch, head, position);
  }
};

// A mask or the sinks.
struct Scores : Array {
  enum Type { Absent, Boolean, Float32, LikeQuery } type = Absent;
};

struct Attention {
  Dtype dtype;
  bool causal, empty_is_nan;
  Array query, key, value, out;
  Scores mask, sinks;
  float scale, fill;
  std::optional<float> cap;
  float* logsumexp = nullptr;  // [batch, tokens, heads], if it is wanted; 0 for an empty row
};

// Returns the floats in a query row's running result: its values, then its sums and its maximum.
inline int64_t row_size(int64_t value_dim) { return padded_size(value_dim) + kPadding; }

// V is staged in whole panels, which have at most 64 columns.
inline int64_t staged_value_dim(int64_t value_dim) { return (value_dim + 63) / 64 * 64; }

// Returns the floats of scratch that one thread needs.
inline int64_t workspace_size(int64_t head_dim, int64_t value_dim) {
  return kKeyBlock * (padded_size(head_dim) + staged_value_dim(value_dim)) +
         kTileRows * (padded_size(head_dim) + row_size(value_dim));
}

// The angles of rotary embedding. They broadcast to the rows that they rotate.
struct Rotation {
  Array cos, sin;
  bool wide_tables, interleaved;
};

// Writes RoPE(norm(x)) to `out`, which has contiguous rows. The norm may be null.
void rotate(Dtype, const Rotation&, const Array& x, const Norm*, const Array& out);

// cache[:, :, slots[token]] = x[:, :, token]
void store_rows(Dtype, const Array& x, const int64_t* slots, const Array& cache);

// Uses as many threads as there are workspaces, and splits the keys as far as `partials` allows.
void attend(const Attention&, std::span<float> workspaces, std::span<float> partials);

}  // namespace fxweld

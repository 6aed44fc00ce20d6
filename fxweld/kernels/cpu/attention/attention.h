// What the attention and rotary kernels offer to the bindings. Their files in ops/ give the meaning.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "matmul/matmul.h"

namespace fxweld {

// Query rows that share one staging of a block of keys.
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

// Floats of one query row's running result: its values, then its sums and its maximum.
inline int64_t row_size(int64_t value_depth) { return padded_depth(value_depth) + kDepthPadding; }

// V is staged in whole panels, which have at most 64 columns.
inline int64_t staged_value_depth(int64_t value_depth) { return (value_depth + 63) / 64 * 64; }

// Floats of scratch for one thread.
inline int64_t workspace_size(int64_t depth, int64_t value_depth) {
  return kKeyBlock * (padded_depth(depth) + staged_value_depth(value_depth)) +
         kTileRows * (padded_depth(depth) + row_size(value_depth));
}

// The angles of rotary embedding. They broadcast to the rows that they turn.
struct Rotation {
  Array cos, sin;
  bool wide_tables, interleaved;
};

// `out` has contiguous rows. The norm may be absent.
void rotate(Dtype, const Rotation&, const Array& x, const Norm*, const Array& out);

// cache[:, :, slots[token]] = x[:, :, token]
void store_rows(Dtype, const Array& x, const int64_t* slots, const Array& cache);

// Uses as many threads as there are workspaces, and splits the keys as far as `partials` allows.
void attend(const Attention&, std::span<float> workspaces, std::span<float> partials);

}  // namespace fxweld

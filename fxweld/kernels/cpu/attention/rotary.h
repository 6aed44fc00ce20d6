// Rotates the rows of Q or K, and stores rows in a cache. ops/rotary.py defines the results.
#pragma once

#include "attention/attention.h"
#include "matmul/norm.h"

namespace fxweld::rotary {

// Fewer elements than this do not repay waking a thread.
constexpr int64_t kGrain = 16384;

template <typename Body>
void for_each_row(const Array& x, Body body) {
  const auto [batch, heads, tokens, head_dim] = x.size;
  parallel_for(batch * heads * tokens, ceil_div(kGrain, head_dim + 1), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) body(r / heads / tokens, r % heads, r / heads % tokens);
  });
}

template <typename T>
void copy_row(const T* from, int64_t from_stride, T* to, int64_t to_stride, int64_t count) {
  if (from_stride == 1 && to_stride == 1) return void(std::copy_n(from, count, to));
  for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
}

template <typename T>
C10_NOINLINE void rotate_row(const Rotation& r, T* row, int64_t batch, int64_t head, int64_t token) {
  const int64_t pairs = r.cos.size[3] / 2, step = r.interleaved ? 2 : 1;
  for (int64_t pair = 0; pair < pairs; pair += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, pairs - pair);
    const int64_t places[] = {pair * step, pair * step + (r.interleaved ? 1 : pairs)};
    const auto table = [&](const Array& t, int64_t place) {
      const int64_t at = t.offset(batch, head, token) + place * t.stride[3], stride = step * t.stride[3];
      return r.wide_tables ? widen((const float*)t.data + at, lanes, stride)
                           : widen((const T*)t.data + at, lanes, stride);
    };
    const Vec x[] = {widen(row + places[0], lanes, step), widen(row + places[1], lanes, step)};
    for (int i = 0; i < 2; ++i) {
      T rotated[kLanes];
      narrow(x[i] * table(r.cos, places[i]) + (i ? x[0] : x[1].neg()) * table(r.sin, places[i]), rotated,
             lanes);
      copy_row(rotated, 1, row + places[i], step, lanes);
    }
  }
}

template <typename T>
void rotate(const Rotation& r, const Array& x, const Norm* norm, const Array& out) {
  for_each_row(x, [&](int64_t batch, int64_t head, int64_t token) {
    const T* from = x.at<T>(batch, head, token);
    T* row = out.at<T>(batch, head, token);
    if (norm) {
      NormedRow<T>(from, x.size[3], x.stride[3], *norm).write(row);
    } else {
      copy_row(from, x.stride[3], row, 1, x.size[3]);
    }
    rotate_row(r, row, batch, head, token);
  });
}

template <typename T>
void store(const Array& x, const int64_t* slots, const Array& cache) {
  for_each_row(x, [&](int64_t batch, int64_t head, int64_t token) {
    copy_row(x.at<T>(batch, head, token), x.stride[3], cache.at<T>(batch, head, slots[token]),
             cache.stride[3], x.size[3]);
  });
}

}  // namespace fxweld::rotary

// The GEMV for a prepacked weight, [N / kLanes][K / pair][kLanes][pair]. A vector holds one
// step of K for kLanes outputs, and x is broadcast against it.
//
//                      x0  x1  x2  x3
//     strip 0  ---> [ acc acc acc acc ]     a strip: kLanes outputs, contiguous along K
//     strip 1  ---> [ acc acc acc acc ]
//     strip 2  ---> [ acc acc acc acc ]     the strips are far apart, like row_major's streams
//
// No lanes are summed at the end, and x costs a scalar a step instead of a vector. K is walked in
// chunks that stay in L1 while each block of x visits them; chunks also keep the sums short.
#pragma once

#include "matmul/tiling.h"

namespace fxweld::packed {

constexpr int kChunk = 256;

// Elements of K in one lane: two bf16, or one of the other types.
template <typename T>
constexpr int kPair = Dot<T>::kStep / kLanes;
// Floats of staged x for one step of K: its parts.
template <typename T>
constexpr int kStaged = Dot<T>::kParts;

using StripSums = float[kMostStreams][kSmallM][kLanes];

// Stages x as [m][padded K]: widened, or as it is where the instruction takes pairs.
template <typename T>
void stage(const Matrix& x, float* staged) {
  const int64_t padded_k = padded_size(x.columns), row_size = padded_k / kPair<T> * kStaged<T>;
  for (int64_t m = 0; m < x.rows; ++m, staged += row_size) {
    if constexpr (kPair<T> == kStaged<T>) {
      for (int64_t k = 0; k < padded_k; k += kLanes) {
        const int64_t count = std::clamp<int64_t>(x.columns - k, 0, kLanes);
        widen(x.at<T>(m, count ? k : 0), count, x.column_stride).store(staged + k);
      }
    } else {
      for (int64_t k = 0; k < padded_k; ++k) {
        const T element = k < x.columns ? *x.at<T>(m, k) : T{};
        std::memcpy(reinterpret_cast<T*>(staged) + k, &element, sizeof element);
      }
    }
  }
}

// Adds `steps` steps of strips[s] times staged row m to [s][m] of the StripSums at `sums`.
template <typename T, int kStreams, int kRows>
struct Tile {
  static C10_NOINLINE void run(const T* const* strips, const float* staged, int64_t row_size,
                               int64_t steps, Lookahead ahead, float* sums) {
    using D = Dot<T>;
    constexpr int kLineSteps = kCacheLine / (D::kStep * sizeof(T));
    Floats acc[kRows][kStreams] = {};
    const T* w[kStreams];
    FXWELD_UNROLL
    for (int s = 0; s < kStreams; ++s) w[s] = strips[s];

    for (int64_t line = 0; line < steps; line += kLineSteps, ahead.offset += ahead.pace) {
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) prefetch_weights(w[s], ahead.offset);
      FXWELD_UNROLL
      for (int i = 0; i < kLineSteps * D::kParts; ++i, ++staged) {
        int64_t k = (line + i / D::kParts) * D::kStep;
        if constexpr (kRows == kBlock) k = hidden_from_optimizer(k);
        Floats weights[kStreams];
        FXWELD_UNROLL
        for (int s = 0; s < kStreams; ++s) weights[s] = D::part(w[s] + k, i % D::kParts);
        FXWELD_UNROLL
        for (int m = 0; m < kRows; ++m) {
          const Floats x = in_register(broadcast(staged + m * row_size));
          FXWELD_UNROLL
          for (int s = 0; s < kStreams; ++s) acc[m][s] = D::add(acc[m][s], weights[s], x);
        }
      }
    }
    FXWELD_UNROLL
    for (int m = 0; m < kRows; ++m) {
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        float* sum = sums + (s * kSmallM + m) * kLanes;
        store(load_as<Floats>(sum) + acc[m][s], sum);
      }
    }
  }
};

// Computes the output columns [begin, end); `begin` is a multiple of kLanes.
template <typename T>
void gemv(const Pass& pass, const float* staged, int64_t begin, int64_t end) {
  const Blocks blocks(pass.x.rows);
  const int streams = streams_for(pass.x.rows);
  const int64_t padded_k = padded_size(pass.x.columns), row_size = padded_k / kPair<T> * kStaged<T>;
  const int64_t length = ceil_div(end - begin, streams * kLanes) * kLanes;
  const T* weight = static_cast<const T*>(pass.layers[0].weight.data);
  constexpr int64_t kChunkBytes = kChunk * kLanes * sizeof(T);
  alignas(kCacheLine) StripSums sums;
  for (int64_t first = begin; first < begin + length; first += kLanes) {
    for (int s = 0; s < streams; ++s) std::fill_n(sums[s][0], pass.x.rows * kLanes, 0.f);
    for (int64_t k = 0; k < padded_k; k += kChunk) {
      const T* strips[kMostStreams];
      for (int s = 0; s < streams; ++s) {  // a stream that has run out repeats the first
        const int64_t column = first + s * length;
        strips[s] = weight + (column < end ? column : first) * padded_k + k * kLanes;
      }
      const int64_t steps = std::min<int64_t>(kChunk, padded_k - k) / kPair<T>;
      const int64_t share_bytes = steps * Dot<T>::kStep * sizeof(T) / blocks.count;
      for (int block = 0; block < blocks.count; ++block) {
        const int64_t row = blocks.first(block);
        tile_for<Tile, T>(streams, blocks.size(block))(
            strips, staged + row * row_size + k / kPair<T> * kStaged<T>, row_size, steps,
            blocks.lookahead(kChunkBytes + block * share_bytes), sums[0][row]);
      }
    }
    for (int s = 0; s < streams; ++s) {
      const float* const strip[2] = {sums[s][0], nullptr};
      const int64_t column = first + s * length;
      finish<T>(pass, strip, kLanes, column, std::min<int64_t>(kLanes, end - column));
    }
  }
}

}  // namespace fxweld::packed

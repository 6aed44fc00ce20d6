// The GEMV for a row-major weight [N, K]: every output is a dot product along K.
//
//   a thread's weight rows        a tile: one row of each stream, times a block of x
//   +-----------------+                      x0  x1  x2  x3
//   |##| stream 0     |           stream 0 [ acc acc acc acc ]   vectors along K, whose lanes
//   |##| stream 1     |           stream 1 [ acc acc acc acc ]   are summed once, at the end
//   |##| stream 2     |           stream 2 [ acc acc acc acc ]
//   +-----------------+
//    ^ a panel: kRun rows of each, whose sums go to the epilogue together
//
// A core reads faster from several far-apart streams than from one. A group of rows stays in
// cache while each block of x visits it, and meanwhile the next group is prefetched, so memory is
// read once and never idles. A sum's order depends on K alone, not on other rows or on threads.
#pragma once

#include "matmul/tiling.h"

namespace fxweld::row_major {

constexpr int kRun = 16;
constexpr int kGroup = 2;

template <typename T>
int64_t staged_row_size(int64_t in_features) {
  return ceil_div(in_features, Dot<T>::kStep) * Dot<T>::kParts * kLanes;
}

// Shuffles x into [block][step][part][row of the block][lane], the order in which tiles read it.
template <typename T>
void stage(const Matrix& x, float* staged) {
  using D = Dot<T>;
  const Blocks blocks(x.rows);
  for (int64_t block = 0; block < blocks.count; ++block) {
    const int64_t first = blocks.first(block), size = blocks.size(block);
    for (int64_t k = 0; k < x.columns; k += D::kStep) {
      const int64_t count = std::min<int64_t>(D::kStep, x.columns - k);
      for (int64_t m = 0; m < size; ++m) {
        const T* step = x.at<T>(first + m, k);
        T gathered[D::kStep];
        if (count < D::kStep || x.column_stride != 1) {
          for (int i = 0; i < D::kStep; ++i) gathered[i] = i < count ? step[i * x.column_stride] : T{};
          step = gathered;
        }
        for (int p = 0; p < D::kParts; ++p) {
          store(D::part(step, p), staged + (p * size + m) * kLanes);
        }
      }
      staged += D::kParts * size * kLanes;
    }
  }
}

// The rows [first, first + count) of each stream. A stream may have run out: its count is 0.
struct Panel {
  int streams;
  int64_t first[kMostStreams], count[kMostStreams];
};
using PanelSums = float[kMostStreams][kSmallM][kRun];

// Writes dot(rows[s], staged row m) to [s][m][0] of the PanelSums that starts at `sums`.
template <typename T, int kStreams, int kRows>
struct Tile {
  static C10_NOINLINE void run(const T* const* rows, const float* staged, int64_t in_features,
                               Lookahead ahead, float* sums) {
    using D = Dot<T>;
    constexpr int kLine = kCacheLine / sizeof(T);
    Floats acc[ceil_div(kRows * kStreams, 4) * 4] = {};
    const T* w[kStreams];

    const auto step = [&](int64_t k) __attribute__((always_inline)) {
      FXWELD_UNROLL
      for (int p = 0; p < D::kParts; ++p) {
        Floats weights[kStreams];
        FXWELD_UNROLL
        for (int s = 0; s < kStreams; ++s) weights[s] = D::part(w[s] + k, p);
        FXWELD_UNROLL
        for (int m = 0; m < kRows; ++m, staged += kLanes) {
          const Floats x = in_register(load_as<Floats>(staged));
          FXWELD_UNROLL
          for (int s = 0; s < kStreams; ++s) {
            acc[m * kStreams + s] = D::add(acc[m * kStreams + s], weights[s], x);
          }
        }
        if constexpr (kRows == kBlock) k = hidden_from_optimizer(k);
      }
    };

    FXWELD_UNROLL
    for (int s = 0; s < kStreams; ++s) w[s] = rows[s];
    int64_t k = 0;
    for (; k + kLine <= in_features; k += kLine, ahead.offset += ahead.pace) {
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) prefetch_weights(w[s], ahead.offset);
      FXWELD_UNROLL
      for (int i = 0; i < kLine; i += D::kStep) step(k + i);
    }
    if (k < in_features) {
      T padded[kStreams][kLine] = {};
      for (int s = 0; s < kStreams; ++s) std::copy(rows[s] + k, rows[s] + in_features, padded[s]);
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) w[s] = padded[s];
      for (int64_t i = 0; k + i < in_features; i += D::kStep) step(i);
    }
    FXWELD_UNROLL
    for (int i = 0; i < kRows * kStreams; i += 4) {
      const Quad totals = sum_lanes(acc[i], acc[i + 1], acc[i + 2], acc[i + 3]);
      FXWELD_UNROLL
      for (int j = 0; j < 4; ++j) {
        const int m = (i + j) / kStreams, s = (i + j) % kStreams;
        if (m < kRows) sums[(s * kSmallM + m) * kRun] = totals[j];
      }
    }
  }
};

template <typename T>
void multiply_panel(const Matrix& weight, const Panel& panel, const float* staged,
                    const Blocks& blocks, PanelSums& sums) {
  const int64_t in_features = weight.columns, share_bytes = in_features * sizeof(T) / blocks.count;
  for (int64_t group = 0; group < panel.count[0]; group += kGroup) {
    for (int64_t block = 0; block < blocks.count; ++block) {
      const int64_t first = blocks.first(block), size = blocks.size(block);
      const auto multiply = tile_for<Tile, T>(panel.streams, size);
      const Lookahead ahead =
          blocks.lookahead(kGroup * weight.row_stride * sizeof(T) + block * share_bytes);
      for (int64_t r = group; r < std::min(group + kGroup, panel.count[0]); ++r) {
        const T* rows[kMostStreams];
        for (int s = 0; s < panel.streams; ++s) {  // a stream that has run out repeats the first
          rows[s] = weight.at<T>(panel.first[r < panel.count[s] ? s : 0] + r, 0);
        }
        multiply(rows, staged + first * staged_row_size<T>(in_features), in_features, ahead,
                 &sums[0][first][r]);
      }
    }
  }
}

// Computes the output columns [begin, end).
template <typename T>
void gemv(const Pass& pass, const float* staged, int64_t begin, int64_t end) {
  const Blocks blocks(pass.x.rows);
  Panel panel{streams_for(pass.x.rows), {}, {}};
  const int64_t length = ceil_div(end - begin, panel.streams);
  alignas(kCacheLine) PanelSums sums[2];
  for (int64_t done = 0; done < length; done += kRun) {
    for (int s = 0; s < panel.streams; ++s) {
      panel.first[s] = begin + s * length + done;
      const int64_t left = std::min(length - done, end - panel.first[s]);
      panel.count[s] = std::clamp<int64_t>(left, 0, kRun);
    }
    for (int i = 0; i < pass.layer_count(); ++i) {
      multiply_panel<T>(pass.layers[i].weight, panel, staged, blocks, sums[i]);
    }
    for (int s = 0; s < panel.streams; ++s) {
      const float* const run[2] = {sums[0][s][0], sums[1][s][0]};
      finish<T>(pass, run, kRun, panel.first[s], panel.count[s]);
    }
  }
}

}  // namespace fxweld::row_major

// The GEMV for a weight that is stored [K, N], as GPT-2's are. Weight rows are scaled by x and
// added into a panel of sums.
//
//            panel
//      k   [ ########## .......... ]      sums[m][n] += x[m][k] * w[k][n], kUnroll k at a time
//      k+1 [ ########## .......... ]
//
// The panel is as wide as L1 allows, because each row of it is one contiguous read.
#pragma once

#include "matmul/epilogue.h"

namespace fxweld::column_major {

constexpr int kUnroll = 8;
constexpr int kPanelFloats = 4096;

// Widens x into [k][m], the order in which it is broadcast.
template <typename T>
void stage(const Matrix& x, float* staged) {
  for (int64_t m = 0; m < x.rows; ++m) {
    for (int64_t k = 0; k < x.columns; ++k) staged[k * x.rows + m] = float(*x.at<T>(m, k));
  }
}

// With kOneRow, the loop over x's rows is gone, and its values stay in registers.
template <typename T, int kSteps, bool kOneRow>
C10_NOINLINE void accumulate(const T* w, int64_t w_stride, const float* __restrict x, int64_t rows, int64_t count,
                             float* __restrict sums, int64_t width) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  rows = kOneRow ? 1 : rows;
  const auto add = [&](int64_t n, int64_t lanes) __attribute__((always_inline)) {
    Floats weights[kSteps];
    FXWELD_UNROLL
    for (int k = 0; k < kSteps; ++k) weights[k] = unwrap(widen(w + k * w_stride + n, lanes));
    for (int64_t m = 0; m < rows; ++m) {
      // Summing the steps apart from the running sum shortens both chain and rounding error.
      Floats sum = in_register(weights[0] * x[m]);
      FXWELD_UNROLL
      for (int k = 1; k < kSteps; ++k) sum += weights[k] * x[k * rows + m];
      store(in_register(sum) + load_as<Floats>(sums + m * width + n), sums + m * width + n);
    }
  };
  int64_t n = 0;
  for (; n + kLine <= count; n += kLine) {
    FXWELD_UNROLL
    for (int k = 0; k < kSteps; ++k) prefetch(w + k * w_stride + n, kSteps * w_stride * sizeof(T));
    FXWELD_UNROLL
    for (int i = 0; i < kLine; i += kLanes) add(n + i, kLanes);
  }
  for (; n < count; n += kLanes) add(n, std::min<int64_t>(kLanes, count - n));
}

// Computes the output columns [begin, end).
template <typename T>
void gemv(const Pass& pass, const float* staged, int64_t begin, int64_t end) {
  const int64_t rows = pass.x.rows, in_features = pass.x.columns;
  const int64_t widest = kPanelFloats / rows / kLanes * kLanes;
  alignas(kCacheLine) float sums[2][kPanelFloats];
  for (int64_t first = begin; first < end; first += widest) {
    const int64_t count = std::min(widest, end - first);
    const int64_t width = ceil_div(count, kLanes) * kLanes;
    for (int i = 0; i < pass.layer_count(); ++i) {
      const Matrix& weight = pass.layers[i].weight;
      const auto add = [&](auto kernel, int64_t k) {
        kernel(weight.at<T>(first, k), weight.column_stride, staged + k * rows, rows, count,
               sums[i], width);
      };
      std::fill_n(sums[i], rows * width, 0.f);
      int64_t k = 0;
      for (; k + kUnroll <= in_features; k += kUnroll) {
        add(rows == 1 ? accumulate<T, kUnroll, true> : accumulate<T, kUnroll, false>, k);
      }
      for (; k < in_features; ++k) add(accumulate<T, 1, false>, k);
    }
    const float* const panel[2] = {sums[0], sums[1]};
    finish<T>(pass, panel, width, first, count);
  }
}

}  // namespace fxweld::column_major

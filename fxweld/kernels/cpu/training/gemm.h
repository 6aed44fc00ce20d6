// A matmul for many rows, which can add to fp32 sums and reads either operand transposed.
//
//                   kStrips strips of b
//     row 0        [ acc acc acc ]      Both operands are staged as strips: [step][kLanes].
//     ...          [ acc acc acc ]      A step is one fp32, or a pair of bf16 where the processor
//     kHeight - 1  [ acc acc acc ]      multiplies pairs. Rows of a are broadcast from their strip.
//
// The strips of b stay in L1 while all of a block's rows visit them. A sum's order depends on K
// alone, not on the blocks or on threads.
#pragma once

#include "training/training.h"
#include "runtime/vector_math.h"

namespace fxweld::matmul {

constexpr int kStrips = 3, kHeight = kRegisters == 32 ? 8 : 4;
constexpr int kWidth = kStrips * kLanes, kRowUnit = std::max(kHeight, kLanes);
constexpr int64_t kStripSize = kProductSteps * kLanes;
static_assert(kProductBlock % kWidth == 0 && kProductBlock % kRowUnit == 0);

inline Matrix transposed(const Matrix& m) {
  return {m.data, m.columns, m.rows, m.column_stride, m.row_stride};
}

template <typename T>
Matrix part_of(const Matrix& m, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return {m.at<T>(row, column), std::min(rows, m.rows - row), std::min(columns, m.columns - column),
          m.row_stride, m.column_stride};
}

// Loads one step of K for kLanes rows from `row` on. Elements outside the matrix are zero.
template <typename T>
C10_ALWAYS_INLINE Floats step_across_rows(const Matrix& m, int64_t row, int64_t step) {
  const int64_t count = std::min<int64_t>(kLanes, m.rows - row), k = step * kPacked<T>;
  const Floats first = unwrap(widen(m.at<T>(row, k), count, m.row_stride));
  if constexpr (kPacked<T> == 1) return first;
  Words pairs = (Words)first >> 16;
  if (k + 1 < m.columns) pairs |= (Words)unwrap(widen(m.at<T>(row, k + 1), count, m.row_stride));
  return (Floats)pairs;
}

// Stages [rows, K] as strips, and pads the rows with zeros to a multiple of `unit`.
template <typename T>
C10_NOINLINE void stage(const Matrix m, int64_t unit, float* staged) {
  constexpr int64_t kSquare = kLanes * kPacked<T>;
  const int64_t steps = ceil_div(m.columns, kPacked<T>);
  const int64_t whole_rows = m.column_stride == 1 ? m.rows / kLanes * kLanes : 0;
  const int64_t whole_steps = m.columns / kSquare * kLanes;
  for (int64_t row = 0; row < whole_rows; row += kLanes) {
    for (int64_t step = 0; step < whole_steps; step += kLanes) {
      Floats square[kLanes];
      FXWELD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const T* from = m.at<T>(row + i, step * kPacked<T>);
        prefetch(from, kLanes * m.row_stride * sizeof(T));
        square[i] = kPacked<T> == 2 ? load_as<Floats>(from) : unwrap(widen(from));
      }
      transpose(square, kEachLane);
      FXWELD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        store(square[i], staged + row * kProductSteps + (step + i) * kLanes);
      }
    }
  }
  // The rest goes a few steps at a time, so that neither reads nor writes crowd into one cache set.
  constexpr int64_t kRun = 4;
  for (int64_t run = 0; run < steps; run += kRun) {
    const int64_t first_row = run < whole_steps ? whole_rows : 0;
    for (int64_t row = first_row; row < ceil_div(m.rows, unit) * unit; row += kLanes) {
      for (int64_t step = run; step < std::min(run + kRun, steps); ++step) {
        for (int i = 0; i < kPacked<T>; ++i) {
          const int64_t ahead = (step + kRun) * kPacked<T> + i;
          prefetch(m.data, (row * m.row_stride + ahead * m.column_stride) * sizeof(T));
        }
        store(row < m.rows ? step_across_rows<T>(m, row, step) : Floats{},
              staged + row * kProductSteps + step * kLanes);
      }
    }
  }
}

// `sums` is [kHeight][kWidth]. It is overwritten unless `adds`.
template <typename S>
C10_NOINLINE void multiply_tile(const float* a, const float* b, int64_t steps, bool adds,
                                float* sums) {
  Floats acc[kHeight][kStrips] = {};
  FXWELD_UNROLL
  for (int i = 0; i < kHeight * kWidth * 4 / kCacheLine; ++i) prefetch(sums, i * kCacheLine);
  for (int64_t step = 0; step < steps; ++step, a += kLanes, b += kLanes) {
    Floats columns[kStrips];
    FXWELD_UNROLL
    for (int s = 0; s < kStrips; ++s) columns[s] = in_register(load_as<Floats>(b + s * kStripSize));
    FXWELD_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Floats x = in_register(broadcast(a + r / kLanes * kStripSize + r % kLanes));
      FXWELD_UNROLL
      for (int s = 0; s < kStrips; ++s) acc[r][s] = Dot<S>::add(acc[r][s], columns[s], x);
    }
  }
  FXWELD_UNROLL
  for (int r = 0; r < kHeight; ++r) {
    FXWELD_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      float* sum = sums + r * kWidth + s * kLanes;
      store(adds ? load_as<Floats>(sum) + acc[r][s] : acc[r][s], sum);
    }
  }
}

// The rows and columns of the result that a tile holds.
struct TileBounds {
  int64_t row, rows, column, columns;

  C10_ALWAYS_INLINE void prefetch_from(const Sums& sums) const {
    const int64_t size = sums.wide ? 4 : 2;
    for (int64_t r = 0; sums.data && r < rows; ++r) {
      const int64_t start = ((row + r) * sums.row_stride + column * sums.column_stride) * size;
      for (int64_t i = 0; i < columns * size; i += kCacheLine) prefetch(sums.data, start + i);
      prefetch(sums.data, start + columns * size - 1);
    }
  }
};

template <typename T>
C10_NOINLINE void finish(const float* sums, const Sums addend, const Sums out, const TileBounds tile) {
  for (int64_t r = 0; r < tile.rows; ++r) {
    for (int64_t c = 0; c < tile.columns; c += kLanes) {
      const int64_t m = tile.row + r, n = tile.column + c;
      const int64_t lanes = std::min<int64_t>(kLanes, tile.columns - c);
      Vec sum = Vec::loadu(sums + r * kWidth + c);
      if (addend.data) {
        sum += addend.wide ? widen(addend.at<float>(m, n), lanes, addend.column_stride)
                           : widen(addend.at<T>(m, n), lanes, addend.column_stride);
      }
      out.wide ? narrow(sum, out.at<float>(m, n), lanes) : narrow(sum, out.at<T>(m, n), lanes);
    }
  }
}

struct Grid {
  int64_t height, width, down, across;

  // Chooses the largest equal blocks that divide evenly among the threads.
  Grid(int64_t rows, int64_t columns, int64_t threads) {
    down = ceil_div(rows, kProductBlock), across = ceil_div(columns, kProductBlock);
    const auto is_even = [&] { return down * across % threads == 0 || down * across > 8 * threads; };
    while (!is_even() && std::max(rows / down, columns / across) > 2 * kWidth) {
      ++(rows / down > columns / across ? down : across);
    }
    height = ceil_div(rows, down * kRowUnit) * kRowUnit;
    width = ceil_div(columns, across * kWidth) * kWidth;
    down = ceil_div(rows, height), across = ceil_div(columns, width);
  }
};

template <typename T>
void multiply_block(const Matrix& a, const Matrix& b, const Sums& addend, const Sums& out,
                    const Grid& grid, int64_t block, float* workspace) {
  // K is cut into equal blocks, each a whole number of the squares that `stage` transposes.
  constexpr int64_t kSquare = kLanes * kPacked<T>;
  const int64_t k_blocks = std::max<int64_t>(ceil_div(a.columns, kProductSteps * kPacked<T>), 1);
  const int64_t block_k = std::max<int64_t>(ceil_div(a.columns, k_blocks * kSquare), 1) * kSquare;
  const int64_t row = block / grid.across * grid.height, column = block % grid.across * grid.width;
  const int64_t rows = std::min(grid.height, out.rows - row);
  const int64_t columns = std::min(grid.width, out.columns - column);
  float *staged_a = workspace, *staged_b = staged_a + kProductBlock * kProductSteps;
  float* sums = staged_b + kProductBlock * kProductSteps;
  for (int64_t k = 0; k == 0 || k < a.columns; k += block_k) {
    stage<T>(part_of<T>(a, row, rows, k, block_k), kRowUnit, staged_a);
    stage<T>(part_of<T>(transposed(b), column, columns, k, block_k), kWidth, staged_b);
    const int64_t steps = ceil_div(std::min(block_k, a.columns - k), kPacked<T>);
    const bool is_last = k + block_k >= a.columns;
    for (int64_t c = 0; c < columns; c += kWidth) {
      for (int64_t r = 0; r < rows; r += kHeight) {
        const TileBounds tile{row + r, std::min<int64_t>(kHeight, rows - r), column + c,
                          std::min<int64_t>(kWidth, columns - c)};
        // The result's lines arrive while the tile is multiplied.
        if (is_last) tile.prefetch_from(addend), tile.prefetch_from(out);
        float* own = sums + c * kProductBlock + r * kWidth;
        multiply_tile<Staged<T>>(staged_a + r / kLanes * kStripSize + r % kLanes,
                                 staged_b + c * kProductSteps, steps, k > 0, own);
        if (is_last) finish<T>(own, addend, out, tile);
      }
    }
  }
}

}  // namespace fxweld::matmul

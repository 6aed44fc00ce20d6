// Two parallel loops, each over the tiles of all the adapters.
//
//   low = scale * x @ a.T     a tile is kRanks rows of a, with vectors along K
//   out = y + low @ b.T       a tile is kLanes rows of b, transposed so that a lane is an output
//
// A row of b is too short for a dot product of its own. A sum's order depends on no other row of x.
#include "glue/glue.h"
#include "runtime/vector_math.h"

namespace fxweld {
namespace {

constexpr int kRanks = 4, kTileRows = kRegisters / 8;
// This many rows of x stay in cache while the tiles visit them.
constexpr int64_t kBlockRows = 32;
// Fewer multiply-adds than this do not repay waking a thread.
constexpr int64_t kGrain = 4096;

template <typename T>
Floats vector_at(const Matrix& m, int64_t row, int64_t column) {
  return unwrap(widen(m.at<T>(row, column), std::min<int64_t>(kLanes, m.columns - column), m.column_stride));
}

// Calls tile<rows>(first row) over the rows [first, end).
void for_rows(int64_t first, int64_t end, auto tile) {
  for (; first + kTileRows <= end; first += kTileRows) tile.template operator()<kTileRows>(first);
  for (; first < end; ++first) tile.template operator()<1>(first);
}

// Calls body(adapter, first row of its weight, first and end row of x), with `height` rows a tile.
void for_tiles(const Lora& l, Matrix Adapter::*weight, int64_t height, auto body) {
  const auto tiles_of = [&](const Adapter& each) { return ceil_div((each.*weight).rows, height); };
  int64_t tiles = 0;
  for (const Adapter& each : l.adapters) tiles += tiles_of(each);
  const int64_t work = height * (l.adapters[0].*weight).columns * std::min(l.x.rows, kBlockRows);
  parallel_for(tiles * ceil_div(l.x.rows, kBlockRows), ceil_div(kGrain, work + 1), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Adapter* own = l.adapters.data();
      int64_t tile = i % tiles;
      while (tile >= tiles_of(*own)) tile -= tiles_of(*own++);
      const int64_t first = i / tiles * kBlockRows;
      body(*own, tile * height, first, std::min(first + kBlockRows, l.x.rows));
    }
  });
}

template <typename T, typename W>
void shrink(const Lora& l, const Adapter& own, int64_t rank, int64_t first, int64_t end) {
  const int64_t count = std::min<int64_t>(kRanks, own.a.rows - rank), in_features = l.x.columns;
  const int64_t next_tile = kRanks * own.a.row_stride * sizeof(W);
  const int64_t whole = l.x.column_stride == 1 && own.a.column_stride == 1 ? in_features / kLanes * kLanes : 0;
  int64_t ranks[kRanks];  // A short tile repeats its last row.
  for (int r = 0; r < kRanks; ++r) ranks[r] = rank + std::min<int64_t>(r, count - 1);
  for_rows(first, end, [&]<int kRows>(int64_t row) {
    Floats sums[kRows][kRanks] = {};
    const auto step = [&](auto x_at, auto a_at) __attribute__((always_inline)) {
      Floats a[kRanks];
      FXWELD_UNROLL
      for (int r = 0; r < kRanks; ++r) a[r] = a_at(ranks[r]);
      FXWELD_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const Floats x = x_at(row + m);
        FXWELD_UNROLL
        for (int r = 0; r < kRanks; ++r) sums[m][r] += x * a[r];
      }
    };
    for (int64_t k = 0; k < whole; k += kLanes) {
      step([&](int64_t m) { return unwrap(widen(l.x.at<T>(m, 0) + k)); }, [&](int64_t r) {
        prefetch(own.a.at<W>(r, 0) + k, next_tile);
        return unwrap(widen(own.a.at<W>(r, 0) + k));
      });
    }
    for (int64_t k = whole; k < in_features; k += kLanes) {
      step([&](int64_t m) { return vector_at<T>(l.x, m, k); }, [&](int64_t r) { return vector_at<W>(own.a, r, k); });
    }
    FXWELD_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Quad totals = sum_lanes(sums[m][0], sums[m][1], sums[m][2], sums[m][3]) * own.scale;
      for (int r = 0; r < count; ++r) *l.low.at<float>(row + m, own.first + rank + r) = totals[r];
    }
  });
}

template <typename T, typename W>
void expand(const Lora& l, const Adapter& own, int64_t column, int64_t first, int64_t end) {
  const int64_t lanes = std::min<int64_t>(kLanes, own.b.rows - column), rank = own.b.columns;
  const int64_t ahead = 4 * kLanes * own.b.row_stride * sizeof(W);
  Floats b[kMostRank];
  for (int64_t r = 0; r < rank; r += kLanes) {
    for (int n = 0; n < kLanes; ++n) {
      const int64_t row = column + std::min<int64_t>(n, lanes - 1);
      prefetch(own.b.at<W>(row, r), ahead);
      b[r + n] = vector_at<W>(own.b, row, r);
    }
    transpose(b + r, kEachLane);
  }
  for_rows(first, end, [&]<int kRows>(int64_t row) {
    Floats sums[kRows] = {};
    for (int64_t r = 0; r < rank; ++r) {
      FXWELD_UNROLL
      for (int m = 0; m < kRows; ++m) sums[m] += b[r] * broadcast(l.low.at<float>(row + m, 0) + own.first + r);
    }
    FXWELD_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Floats result = sums[m] + vector_at<T>(own.y, row + m, column);
      narrow(Vec::loadu(&result), own.out.at<T>(row + m, column), lanes);
    }
  });
}

template <typename T, typename W>
void run_with(const Lora& l) {
  for_tiles(l, &Adapter::a, kRanks, [&](const Adapter& own, auto... tile) { shrink<T, W>(l, own, tile...); });
  for_tiles(l, &Adapter::b, kLanes, [&](const Adapter& own, auto... tile) { expand<T, W>(l, own, tile...); });
}

}  // namespace

void run(const Lora& l) {
  with_type(l.dtype, [&]<typename T>(T) { l.is_wide ? run_with<T, float>(l) : run_with<T, T>(l); });
}

}  // namespace fxweld

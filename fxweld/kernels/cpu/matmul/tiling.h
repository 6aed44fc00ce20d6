// Register tiles. A tile multiplies a block of the rows of x by a few streams: sequential reads of
// the weights that lie far apart, so that the hardware prefetches each by itself.
#pragma once

#include "matmul/epilogue.h"

namespace fxweld {

// A tile's sums, its weight vectors and one vector of x must all stay in registers: 16 of them
// hold 3 streams by 4 rows, or 4 by 2.
constexpr int kMostStreams = 4;
constexpr int kFewestStreams = kRegisters == 16 ? 3 : 4;
constexpr int block_for(int streams) { return (kRegisters - streams - 1) / streams; }
constexpr int kBlock = block_for(kFewestStreams);

// With 512-bit vectors a single row of x is memory-bound, and two streams that prefetch far ahead
// read fastest. Zen 4 is the exception.
constexpr int kOneRowStreams = kLanes == 16 ? 2 : kMostStreams;
// This many bytes are prefetched and not yet read, over all of a thread's streams.
constexpr int kBytesInFlight = kLanes == 16 ? 4608 : 2048;

inline int streams_for(int64_t rows) {
  if (rows == 1 && !is_zen4) return kOneRowStreams;
  return rows <= block_for(kMostStreams) ? kMostStreams : kFewestStreams;
}

// Where a tile prefetches: `offset` bytes past each stream's start, then `pace` more at each line.
struct Lookahead {
  int64_t offset, pace;
};

// Splits the rows of x evenly, since a short last block would run far below the others' rate.
struct Blocks {
  int count, pace, distance, starts[kSmallM + 1];

  explicit Blocks(int rows)
      : count(ceil_div(rows, kBlock)),
        pace(ceil_div(kCacheLine, count)),
        distance(kBytesInFlight / streams_for(rows)) {
    for (int block = 0; block <= count; ++block) starts[block] = block * rows / count;
  }
  int64_t first(int64_t block) const { return starts[block]; }
  int64_t size(int64_t block) const { return starts[block + 1] - starts[block]; }

  // A single block prefetches just ahead of itself. Several revisit the same weights, and each
  // prefetches its share of the next ones, so that memory never idles.
  Lookahead lookahead(int64_t share) const { return {count == 1 ? distance : share, pace}; }
};

template <template <typename, int, int> class Tile, typename T, int kStreams = kMostStreams,
          int kRows = block_for(kStreams)>
auto tile_for(int streams, int64_t rows) {
  if (streams == kOneRowStreams && rows == 1) return &Tile<T, kOneRowStreams, 1>::run;
  if constexpr (kStreams > kFewestStreams) {
    if (streams < kStreams) return tile_for<Tile, T, kStreams - 1>(streams, rows);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_for<Tile, T, kStreams, kRows - 1>(streams, rows);
  }
  return &Tile<T, kStreams, kRows>::run;
}

}  // namespace fxweld

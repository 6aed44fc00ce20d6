// Register tiles over quantized rows: two far-apart streams, times up to four rows of x.
//
// x is staged in the order of a step's parts. Rounded, a step of it is four vectors: the int8
// values that meet the low nibbles, those that meet the high ones, each lane's scale, and its sum.
// So a scale covers just one lane's 8 or 4 values, which costs no more than a wider block would.
#pragma once

#include "quant_rows.h"

namespace fxweld::quant {

constexpr int kStreams = 2, kMostRows = 4, kRun = 16;
using RunSums = float[kStreams][kBand][kRun];

template <int kParts>
C10_ALWAYS_INLINE void store_rounded(const Floats (&parts)[kParts], float* staged) {
  // Compared as bits, a NaN is the largest. The floor keeps the reciprocal finite.
  Ints largest = (Ints)splat(1e-25f);
  FXWELD_UNROLL
  for (int p = 0; p < kParts; ++p) {
    const Ints size = (Ints)parts[p] & 0x7fffffff;
    largest = size > largest ? size : largest;
  }
  const Floats peak = (Floats)largest, factor = 127.f / peak;
  constexpr float kRounder = 0x1.8p23f;
  Words bytes[2] = {};
  Floats sum = {};
  FXWELD_UNROLL
  for (int p = 0; p < kParts; ++p) {
    const Floats rounded = parts[p] * factor + kRounder;
    bytes[p % (kParts / 4)] |= ((Words)rounded & 0xff) << 8 * (p / (kParts / 4));
    sum += rounded - kRounder;  // NaN, if a value is not finite
  }
  store((Floats)bytes[0], staged);
  store((Floats)bytes[1], staged + kLanes);
  store(peak / 127.f, staged + 2 * kLanes);
  store(sum, staged + 3 * kLanes);
}

// Floats that a step of x takes.
template <int kParts, bool kRounded>
constexpr int kStagedStep = (kRounded ? 4 : kParts) * kLanes;

template <typename T, int kParts>
void stage(const Matrix& x, const QuantLayer& layer, float* staging) {
  constexpr int kSize = kParts * kLanes;
  for (int64_t m = 0; m < x.rows; ++m) {
    float* staged = staging + m * quant_staging_size(1, x.columns);
    for (int64_t k = 0; k < x.columns; k += kSize) {
      const int64_t count = std::min<int64_t>(kSize, x.columns - k);
      const T* step = x.at<T>(m, k);
      T gathered[kSize];
      if (count < kSize || x.column_stride != 1 || layer.order) {
        std::fill_n(gathered, kSize, T(0));
        for (int i = 0; i < count; ++i) gathered[i] = *x.at<T>(m, layer.order ? layer.order[k + i] : k + i);
        step = gathered;
      }
      Floats parts[kParts];
      FXWELD_UNROLL
      for (int p = 0; p < kParts; ++p) parts[p] = unwrap(widen(step + p * kLanes));
      unzip(parts, kEachLane);
      if (layer.rounds) {
        store_rounded(parts, staged);
        staged += kStagedStep<kParts, true>;
      } else {
        FXWELD_UNROLL
        for (int p = 0; p < kParts; ++p, staged += kLanes) store(parts[p], staged);
      }
    }
  }
}

template <Encoding kEncoding, bool kRounded, int kRows>
struct Tile {
  using S = Step<kEncoding>;
  Floats sums[ceil_div(kRows * kStreams, 4) * 4] = {};

  C10_ALWAYS_INLINE void add_exact(const S (&steps)[kStreams], const float* x, int64_t stride) {
    Floats unscaled[kRows * kStreams] = {};
    FXWELD_UNROLL
    for (int p = 0; p < S::kParts; ++p) {
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const Floats weights = steps[s].part(p);
        FXWELD_UNROLL
        for (int m = 0; m < kRows; ++m) {
          unscaled[m * kStreams + s] += weights * load_as<Floats>(x + m * stride + p * kLanes);
        }
      }
    }
    FXWELD_UNROLL
    for (int i = 0; i < kRows * kStreams; ++i) sums[i] += unscaled[i] * steps[i % kStreams].scales;
  }

  C10_ALWAYS_INLINE void add_rounded(const S (&steps)[kStreams], const float* x, int64_t stride) {
    FXWELD_UNROLL
    for (int m = 0; m < kRows; ++m, x += stride) {
      const Words x_low = load_as<Words>(x), x_high = load_as<Words>(x + (S::kBits == 4) * kLanes);
      const Floats x_scale = load_as<Floats>(x + 2 * kLanes), x_sum = load_as<Floats>(x + 3 * kLanes);
      FXWELD_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        const Words low = steps[s].codes & 0x0f0f0f0fu, high = steps[s].codes >> 4 & 0x0f0f0f0fu;
        const Ints dot = dot_nibbles<S::kBits == 4 ? 1 : 16>(low, x_low, high, x_high);
        sums[m * kStreams + s] += (to_floats(dot) - steps[s].zeros * x_sum) * x_scale * steps[s].scales;
      }
    }
  }

  // Takes rows first[s] + r, for r < count, and writes [s][m][r] of the RunSums at `results`.
  static void run(const QuantLayer& layer, const int64_t* first, int64_t count, const float* staged,
                  float* results) {
    const Reader<kEncoding> reader(layer);
    const int64_t stride = quant_staging_size(1, layer.depth), last = layer.codes.rows - 1;
    for (int64_t r = 0; r < count; ++r) {
      Tile tile;
      const int64_t rows[] = {first[0] + r, std::min(first[1] + r, last)};
      const float* x = staged;
      reader.walk(rows, [&](int64_t, const S(&steps)[kStreams]) __attribute__((always_inline)) {
        if constexpr (kRounded) tile.add_rounded(steps, x, stride);
        if constexpr (!kRounded) tile.add_exact(steps, x, stride);
        x += kStagedStep<S::kParts, kRounded>;
      });
      FXWELD_UNROLL
      for (int i = 0; i < kRows * kStreams; i += 4) {
        const Quad totals = sum_lanes(tile.sums[i], tile.sums[i + 1], tile.sums[i + 2], tile.sums[i + 3]);
        FXWELD_UNROLL
        for (int j = 0; j < 4; ++j) {
          const int m = (i + j) / kStreams, s = (i + j) % kStreams;
          if (m < kRows) results[(s * kBand + m) * kRun + r] = totals[j];
        }
      }
    }
  }
};

template <Encoding kEncoding, bool kRounded, int kRows = kMostRows>
auto tile_of(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<kEncoding, kRounded, kRows - 1>(rows);
  }
  return &Tile<kEncoding, kRounded, kRows>::run;
}

inline auto tile_for(const QuantLayer& layer, int64_t rows) {
  using enum Encoding;
  if (layer.encoding == Fp8) return tile_of<Fp8, false>(rows);
  if (layer.encoding == Uint4) {
    return layer.rounds ? tile_of<Uint4, true>(rows) : tile_of<Uint4, false>(rows);
  }
  return layer.rounds ? tile_of<Uint8, true>(rows) : tile_of<Uint8, false>(rows);
}

}  // namespace fxweld::quant

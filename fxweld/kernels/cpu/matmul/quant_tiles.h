// Register tiles over rows of plain codes: two far-apart streams, times up to four rows of exact x.
//
// x is staged in the order of a step's parts, in one of two forms:
//
//   Fp32      plain floats
//   Paired    pairs of bf16, where the processor multiplies those; then each lane's sum
#pragma once

#include "matmul/quant_rows.h"
#include "matmul/quant_staging.h"

namespace fxweld::quant {

constexpr int kStreams = 2, kMostRows = 4, kRun = 16;
enum class Form { Fp32, Paired };

template <typename T>
constexpr Form kFormOf = Form::Fp32;
#if defined(__AVX512BF16__)
template <>
inline constexpr Form kFormOf<BFloat16> = Form::Paired;
#endif

// Returns the floats that one staged step of x takes.
constexpr int staged_step(Form form, int parts) { return (form == Form::Fp32 ? parts : parts / 2 + 1) * kLanes; }

using RunSums = float[kStreams][kSmallM][kRun];

template <int kParts>
C10_ALWAYS_INLINE void store_paired(const Floats (&parts)[kParts], float* staged) {
  Floats sum = {};
  FXWELD_UNROLL
  for (int p = 0; p < kParts / 2; ++p) {
    store(as_pairs(parts[p], parts[p + kParts / 2]), staged + p * kLanes);
    sum += parts[p] + parts[p + kParts / 2];
  }
  store(sum, staged + kParts / 2 * kLanes);
}

template <typename T, int kParts>
void stage(const Matrix& x, const QuantLayer& layer, float* staging) {
  constexpr int kSize = kParts * kLanes;
  constexpr Form form = kFormOf<T>;
  for (int64_t m = 0; m < x.rows; ++m) {
    float* staged = staging + m * quant_staging_size(1, x.columns);
    for (int64_t k = 0; k < x.columns; k += kSize) {
      T gathered[kSize];
      const T* step = columns_of(x, m, k, layer.order, gathered);
      Floats parts[kParts];
      FXWELD_UNROLL
      for (int p = 0; p < kParts; ++p) parts[p] = unwrap(widen(step + p * kLanes));
      unzip(parts, kEachLane);
      if (form == Form::Fp32) std::memcpy(staged, parts, sizeof parts);
      if (form == Form::Paired) store_paired(parts, staged);
      staged += staged_step(form, kParts);
    }
  }
}

template <typename E, Form kForm, int kRows>
struct Tile {
  using S = Step<E>;
  // A single row of x leaves registers for two rows of each stream, which then share the bookkeeping.
  static constexpr int kPerStream = kRows == 1 && kRegisters == 32 ? 2 : 1, kWeights = kStreams * kPerStream;
  Floats sums[ceil_div(kRows * kWeights, 4) * 4] = {};

  C10_ALWAYS_INLINE void add(const S (&steps)[kWeights], const float* x, int64_t stride) {
    constexpr bool kPaired = kForm == Form::Paired;
    using D = Dot<std::conditional_t<kPaired, BFloat16, float>>;
    Floats unscaled[kRows * kWeights] = {};
    FXWELD_UNROLL
    for (int p = 0; p < S::kParts / (1 + kPaired); ++p, x += kLanes) {
      Floats weights[kWeights];
      FXWELD_UNROLL
      for (int s = 0; s < kWeights; ++s) {
        if constexpr (kPaired) weights[s] = steps[s].pairs(p);
        if constexpr (!kPaired) weights[s] = steps[s].part(p);
      }
      FXWELD_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const Floats values = in_register(load_as<Floats>(x + m * stride));
        FXWELD_UNROLL
        for (int s = 0; s < kWeights; ++s) {
          unscaled[m * kWeights + s] = pinned(D::add(unscaled[m * kWeights + s], weights[s], values));
        }
      }
    }
    FXWELD_UNROLL
    for (int i = 0; i < kRows * kWeights; ++i) {
      const S& step = steps[i % kWeights];
      if constexpr (kPaired && S::kBits == 4) {
        unscaled[i] -= (step.zeros + 128.f) * in_register(load_as<Floats>(x + i / kWeights * stride));
      }
      sums[i] += unscaled[i] * step.scales;
    }
  }

  // Takes rows first[s] + r, for r < count, and writes [s][m][r] of the RunSums at `results`.
  static void run(const QuantLayer& layer, const int64_t* first, int64_t count, const float* staged,
                  float* results) {
    const Reader<E> reader(layer);
    const int64_t stride = quant_staging_size(1, layer.in_features), last = layer.codes.rows - 1;
    for (int64_t r = 0; r < count; r += kPerStream) {
      Tile tile;
      int64_t rows[kWeights];
      FXWELD_UNROLL
      for (int w = 0; w < kWeights; ++w) rows[w] = std::min(first[w / kPerStream] + r + w % kPerStream, last);
      const float* x = staged;
      const auto add = [&](int64_t, const S(&steps)[kWeights]) __attribute__((always_inline)) {
        tile.add(steps, x, stride);
        x += staged_step(kForm, S::kParts);
      };
      reader.template walk<kRows == 1>(rows, add);
      FXWELD_UNROLL
      for (int i = 0; i < kRows * kWeights; i += 4) {
        const Quad totals = sum_lanes(tile.sums[i], tile.sums[i + 1], tile.sums[i + 2], tile.sums[i + 3]);
        FXWELD_UNROLL
        for (int j = 0; j < 4; ++j) {
          const int m = (i + j) / kWeights, s = (i + j) % kWeights;
          if (m < kRows) results[(s / kPerStream * kSmallM + m) * kRun + r + s % kPerStream] = totals[j];
        }
      }
    }
  }
};

template <typename E, Form kForm, int kRows = kMostRows>
auto tile_of(int64_t rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<E, kForm, kRows - 1>(rows);
  }
  return &Tile<E, kForm, kRows>::run;
}

template <typename E>
auto tile_in(Form form, int64_t rows) {
#if defined(__AVX512BF16__)
  if (form == Form::Paired) return tile_of<E, Form::Paired>(rows);
#endif
  return tile_of<E, Form::Fp32>(rows);
}

}  // namespace fxweld::quant

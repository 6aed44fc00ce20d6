// Register tiles over quantized rows: two far-apart streams, times up to four rows of x.
//
// x is staged in the order of a step's parts, in one of three forms:
//
//   Fp32      plain floats
//   Paired    pairs of bf16, where the processor multiplies those; then each lane's sum
//   Int8      the int8 values that multiply the low nibbles, those that multiply the high ones, and
//             each lane's scale, which costs no more than a wider block's would. The row ends with
//             each group's sum, so that zero points stay out of the inner loop.
#pragma once

#include "matmul/quant_rows.h"

namespace fxweld::quant {

constexpr int kStreams = 2, kMostRows = 4, kRun = 16;
enum class Form { Fp32, Paired, Int8 };

template <typename T>
Form form_of(const QuantLayer& layer) {
#if defined(__AVX512BF16__)
  if (!layer.int8_x && layer.encoding->pairs && std::is_same_v<T, BFloat16>) return Form::Paired;
#endif
  return layer.int8_x ? Form::Int8 : Form::Fp32;
}

// Returns the floats that one staged step of x takes.
constexpr int staged_step(Form form, int parts) {
  return (form == Form::Fp32 ? parts : form == Form::Paired ? parts / 2 + 1 : 3) * kLanes;
}

inline int64_t group_sums_offset(int64_t in_features) { return quant_staging_size(1, in_features) / 4 * 3; }

using RunSums = float[kStreams][kSmallM][kRun];

// Quantizes a step of x to int8 and stores it. Returns each lane's sum of the quantized values.
template <int kParts>
C10_ALWAYS_INLINE Floats store_int8(const Floats (&parts)[kParts], float* staged) {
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
  return sum * (peak / 127.f);
}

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
  const Form form = form_of<T>(layer);
  for (int64_t m = 0; m < x.rows; ++m) {
    float* staged = staging + m * quant_staging_size(1, x.columns);
    float* group_sums = staged + group_sums_offset(x.columns);
    if (form == Form::Int8 && x.columns) {
      std::fill_n(group_sums, ceil_div(x.columns, int64_t(kLanes) << layer.group_shift) * kLanes, 0.f);
    }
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
      if (form == Form::Fp32) std::memcpy(staged, parts, sizeof parts);
      if (form == Form::Paired) store_paired(parts, staged);
      if (form == Form::Int8) {
        const Floats sums = store_int8(parts, staged);
        for (int i = 0; i * kParts < count; i += 4) {
          group_sums[(k + i * kParts) >> layer.group_shift] +=
              (sums[i] + sums[i + 1]) + (sums[i + 2] + sums[i + 3]);
        }
      }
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

  C10_ALWAYS_INLINE void add_float(const S (&steps)[kWeights], const float* x, int64_t stride) {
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

  C10_ALWAYS_INLINE void add_int8(const S (&steps)[kWeights], const float* x, int64_t stride) {
    FXWELD_UNROLL
    for (int m = 0; m < kRows; ++m, x += stride) {
      const auto load = [&](int vector) { return in_register(load_as<Floats>(x + vector * kLanes)); };
      const Words x_low = (Words)load(0), x_high = S::kBits == 4 ? (Words)load(1) : x_low;
      const Floats x_scale = load(2);
      FXWELD_UNROLL
      for (int s = 0; s < kWeights; ++s) {
        const Words low = steps[s].codes & 0x0f0f0f0fu, high = steps[s].codes >> 4 & 0x0f0f0f0fu;
        const Ints dot = dot_nibbles<S::kBits == 4 ? 1 : 16>(low, x_low, high, x_high);
        sums[m * kWeights + s] += to_floats(dot) * x_scale * steps[s].scales;
      }
    }
  }

  // Takes rows first[s] + r, for r < count, and writes [s][m][r] of the RunSums at `results`.
  static void run(const QuantLayer& layer, const int64_t* first, int64_t count, const float* staged,
                  float* results) {
    const Reader<E> reader(layer);
    const int64_t stride = quant_staging_size(1, layer.in_features), last = layer.codes.rows - 1;
    const float* group_sums = staged + group_sums_offset(layer.in_features);
    for (int64_t r = 0; r < count; r += kPerStream) {
      Tile tile;
      int64_t rows[kWeights];
      FXWELD_UNROLL
      for (int w = 0; w < kWeights; ++w) rows[w] = std::min(first[w / kPerStream] + r + w % kPerStream, last);
      const float* x = staged;
      const auto add = [&](int64_t, const S(&steps)[kWeights]) __attribute__((always_inline)) {
        if constexpr (kForm == Form::Int8) tile.add_int8(steps, x, stride);
        if constexpr (kForm != Form::Int8) tile.add_float(steps, x, stride);
        x += staged_step(kForm, S::kParts);
      };
      const auto subtract_zeros = [&](int64_t group, const Floats* scales, const Floats* zeros)
          __attribute__((always_inline)) {
        FXWELD_UNROLL
        for (int i = 0; i < (kForm == Form::Int8) * kRows * kWeights; ++i) {
          const Floats x_sums = load_as<Floats>(group_sums + i / kWeights * stride + group);
          tile.sums[i] -= zeros[i % kWeights] * scales[i % kWeights] * x_sums;
        }
      };
      reader.template walk<kRows == 1>(rows, add, subtract_zeros);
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
  if constexpr (E::kPairs) {
    if (form == Form::Paired) return tile_of<E, Form::Paired>(rows);
  }
#endif
  if constexpr (E::kIsInteger) {
    if (form == Form::Int8) return tile_of<E, Form::Int8>(rows);
  }
  return tile_of<E, Form::Fp32>(rows);
}

}  // namespace fxweld::quant

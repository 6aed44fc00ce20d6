// Both products of attention on one register tile, and the staging of K and V that allows it.
//
//                        a panel: [step][kVectors vectors]
//     row 0  broadcast  [ acc acc acc acc ]      Q times K: steps along head_dim, keys in lanes
//     row 1  broadcast  [ acc acc acc acc ]      P times V: steps along the keys, value_dim in lanes
//
// A step is one fp32, or a pair of bf16 where the processor multiplies pairs. No lanes are summed.
// Transposing K costs less than waiting for it, so decode takes the same path as prefill.
#pragma once

#include "attention/attention.h"
#include "runtime/vector_math.h"

namespace fxweld::attention {

constexpr int kVectors = kRegisters == 32 ? 4 : 2;
constexpr int kPanel = kVectors * kLanes;
constexpr int kRows = 6;
static_assert(kKeyBlock % kPanel == 0 && 64 % kPanel == 0);

// Fetches the next block of K and V a little at a time, so that memory is busy during arithmetic.
struct Prefetcher {
  const char *key = nullptr, *value = nullptr;
  int64_t key_pace = 0, value_pace = 0, left = 0;

  C10_ALWAYS_INLINE void tick() {
    if (left <= 0) return;
    --left;
    __builtin_prefetch(key, 0, 2);
    __builtin_prefetch(value, 0, 2);
    key += key_pace;
    value += value_pace;
  }
};

// sums[r] = sums[r] * kept[r] + rows[r] times the panel. Without `kept`, sums are overwritten.
struct Product {
  const float* rows;
  int64_t row_stride;
  const float* panel;
  int64_t steps;
  float* sums;
  int64_t sum_stride;
  const float* kept;
};

template <typename S, int kHeight, int kWidth>
C10_NOINLINE void multiply_tile(const Product& p, Prefetcher& prefetcher) {
  Floats acc[kHeight][kWidth] = {};
  Prefetcher ahead = prefetcher;
  const float* panel = p.panel;
  for (int64_t step = 0; step < p.steps; ++step, panel += kPanel) {
    ahead.tick();
    Floats columns[kWidth];
    FXWELD_UNROLL
    for (int v = 0; v < kWidth; ++v) columns[v] = in_register(load_as<Floats>(panel + v * kLanes));
    FXWELD_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const Floats x = in_register(broadcast(p.rows + r * p.row_stride + step));
      FXWELD_UNROLL
      for (int v = 0; v < kWidth; ++v) acc[r][v] = Dot<S>::add(acc[r][v], columns[v], x);
    }
  }
  prefetcher = ahead;
  const Product q = p;  // the stores below might otherwise alias it
  FXWELD_UNROLL
  for (int r = 0; r < kHeight; ++r) {
    FXWELD_UNROLL
    for (int v = 0; v < kWidth; ++v) {
      float* sum = q.sums + r * q.sum_stride + v * kLanes;
      store(q.kept ? load_as<Floats>(sum) * q.kept[r] + acc[r][v] : acc[r][v], sum);
    }
  }
}

template <typename S>
void multiply(int64_t height, int64_t vectors, const Product& product, Prefetcher& ahead) {
  static constexpr auto tiles = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{&multiply_tile<S, kIndex / kVectors + 1, kIndex % kVectors + 1>...};
  }(std::make_integer_sequence<int, kRows * kVectors>());
  tiles[(height - 1) * kVectors + vectors - 1](product, ahead);
}

// Loads one vector of a row from `column` on, in memory order. Lanes past the row's end are zero.
template <typename T>
C10_NOINLINE Floats gathered_words(const T* row, int64_t column, const Array& array) {
  T elements[Dot<T>::kStep] = {};
  const int64_t count = std::min<int64_t>(Dot<T>::kStep, array.size[3] - column);
  if (array.stride[3] == 1) {
    std::memcpy(elements, row + column, count * sizeof(T));
  } else {
    for (int64_t i = 0; i < count; ++i) elements[i] = row[(column + i) * array.stride[3]];
  }
  return Dot<T>::kStep == kLanes ? unwrap(widen(elements)) : load_as<Floats>(elements);
}

// Loads one whole, contiguous vector. It is widened to fp32 where a word holds one element.
template <typename T>
C10_ALWAYS_INLINE Floats words(const T* from) {
  return Dot<T>::kStep == kLanes ? unwrap(widen(from)) : load_as<Floats>(from);
}

template <typename T>
void stage_query(const T* row, const Array& query, float* staged) {
  const int64_t head_dim = query.size[3], stride = query.stride[3];
  for (int64_t d = 0; d < head_dim; d += kLanes * kPacked<T>, staged += kLanes) {
    if constexpr (kPacked<T> == 2) {
      const bool whole = stride == 1 && d + 2 * kLanes <= head_dim;
      store(whole ? words(row + d) : gathered_words(row, d, query), staged);
    } else {
      widen(row + d * stride, std::min<int64_t>(kLanes, head_dim - d), stride).store(staged);
    }
  }
}

// Stages `count` keys as panels of [padded head_dim / kPacked] steps. The last key fills its vector.
template <typename T>
void stage_keys(const T* first, int64_t count, const Array& key, float* staged,
                Prefetcher& prefetcher) {
  using D = Dot<T>;
  const int64_t head_dim = key.size[3], stride = key.stride[2];
  const int64_t panel_size = padded_size(head_dim) / kPacked<T> * kPanel;
  Prefetcher ahead = prefetcher;
  for (int64_t k = 0; k < count; k += kLanes) {
    float* to = staged + k / kPanel * panel_size + k % kPanel;
    for (int64_t d = 0; d < head_dim; d += D::kStep) {
      Floats rows[kLanes];
      if (key.stride[3] == 1 && d + D::kStep <= head_dim && k + kLanes <= count) {
        FXWELD_UNROLL
        for (int i = 0; i < kLanes; ++i) rows[i] = words(first + (k + i) * stride + d);
      } else {
        Floats ragged[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          const T* row = first + std::min(k + i, count - 1) * stride;
          const bool whole = key.stride[3] == 1 && d + D::kStep <= head_dim;
          ragged[i] = whole ? words(row + d) : gathered_words(row, d, key);
        }
        FXWELD_UNROLL
        for (int i = 0; i < kLanes; ++i) rows[i] = ragged[i];
      }
      transpose(rows, kEachLane);
      FXWELD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (i % 4 == 0) ahead.tick();
        if constexpr (D::kParts == 2) {
          store((Floats)((Words)rows[i] << 16), to);
          store((Floats)((Words)rows[i] & 0xffff0000u), to + kPanel);
        } else {
          store(rows[i], to);
        }
        to += D::kParts * kPanel;
      }
    }
  }
  prefetcher = ahead;
}

// Stages `count` values as panels of [kKeyBlock / kPacked] steps.
template <typename T>
void stage_values(const T* first, int64_t count, const Array& value, float* staged,
                  Prefetcher& prefetcher) {
  const int64_t value_dim = value.size[3], stride = value.stride[2], column_stride = value.stride[3];
  Prefetcher ahead = prefetcher;
  for (int64_t k = 0; k < count; k += kPacked<T>, staged += kPanel) {
    const T* row = first + k * stride;
    // A lone last key is paired with zeros, since zero times whatever follows it may be NaN.
    const int64_t next = k + 1 < count ? stride : 0;
    const uint32_t next_bits = k + 1 < count ? 0xffff0000u : 0;
    const auto stage = [&](int64_t d, auto load) __attribute__((always_inline)) {
      Floats step = unwrap(load(row));
      if constexpr (kPacked<T> == 2) {
        step = (Floats)((Words)step >> 16 | ((Words)unwrap(load(row + next)) & next_bits));
      }
      store(step, staged + d / kPanel * (kKeyBlock / kPacked<T> * kPanel) + d % kPanel);
    };
    int64_t d = 0;
    for (; column_stride == 1 && d + kPanel <= value_dim; d += kPanel) {
      ahead.tick();
      FXWELD_UNROLL
      for (int v = 0; v < kPanel; v += kLanes) {
        stage(d + v, [&](const T* from) { return widen(from + d + v); });
      }
    }
    for (; d < value_dim; d += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, value_dim - d);
      stage(d, [&](const T* from) { return widen(from + d * column_stride, lanes, column_stride); });
    }
  }
  prefetcher = ahead;
}

}  // namespace fxweld::attention

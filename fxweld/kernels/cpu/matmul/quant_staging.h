// Stages x for a panel, as [block of 32 columns][row of x].
#pragma once

#include "matmul/quant.h"
#include "matmul/quant_simd.h"

namespace fxweld::quant {

constexpr int kBlock = 32;

struct ExactBlock {
  float values[kBlock];
};

// A block that is rounded to int8, with one scale.
struct RoundedBlock {
  uint32_t words[8];  // beside nibbles, each eight has those that meet low ones first
  // The sums of the rounded values, negated. Zero points and minimums are applied through them.
  float scale, whole, halves[2];
};
static_assert(sizeof(RoundedBlock) <= sizeof(ExactBlock));

// Adds a block's integer dot products to a sum. Its steps are pinned so that every kernel rounds alike.
template <bool kHasMinimums, typename X>
C10_ALWAYS_INLINE Floats add_block(Floats sum, Floats dots, Floats scale, Floats zero, X x_scale, X x_sum) {
  if constexpr (kHasMinimums) return pinned(pinned(sum + zero * x_sum) + dots * (scale * x_scale));
  return pinned(sum + (pinned(zero * x_sum) + dots * x_scale) * scale);
}

// Returns the values of row m that meet the codes from k on. Past the last column they are zero.
template <typename T, int kCount>
C10_ALWAYS_INLINE const T* columns_of(const Matrix& x, int64_t m, int64_t k, const int32_t* order,
                                      T (&gathered)[kCount]) {
  const int64_t count = std::min<int64_t>(kCount, x.columns - k);
  if (count == kCount && x.column_stride == 1 && !order) return x.at<T>(m, k);
  std::fill_n(gathered, kCount, T(0));
  for (int i = 0; i < count; ++i) gathered[i] = *x.at<T>(m, order ? order[k + i] : k + i);
  return gathered;
}

C10_ALWAYS_INLINE void store_block(Floats (&parts)[kBlock / kLanes], bool, ExactBlock& out) {
  std::memcpy(out.values, parts, sizeof parts);
}

C10_ALWAYS_INLINE void store_block(Floats (&parts)[kBlock / kLanes], bool for_nibbles, RoundedBlock& out) {
  constexpr int kParts = kBlock / kLanes;
  // Compared as bits, a NaN is the largest. The floor keeps the reciprocal finite.
  const auto largest = [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; };
  Floats peak = splat(1e-25f), sums[2] = {};
  FXWELD_UNROLL
  for (int p = 0; p < kParts; ++p) peak = largest(peak, (Floats)((Words)parts[p] & 0x7fffffffu));
  peak = fold(peak, largest, kEachLane);
  constexpr float kRounder = 0x1.8p23f;
  const Floats factor = 127.f / peak;
  FXWELD_UNROLL
  for (int p = 0; p < kParts; ++p) {
    parts[p] = parts[p] * factor + kRounder;
    sums[2 * p / kParts] += kRounder - parts[p];  // NaN, if a value is not finite
  }
  store_bytes(parts, for_nibbles, out.words);
  const float first = fold(sums[0], std::plus(), kEachLane)[0], second = fold(sums[1], std::plus(), kEachLane)[0];
  out.scale = peak[0] / 127.f;
  out.whole = (first + second) * out.scale, out.halves[0] = first * out.scale, out.halves[1] = second * out.scale;
}

template <typename T, typename Block>
C10_ALWAYS_INLINE void stage_block(const Matrix& x, const QuantLayer& layer, int64_t m, int64_t block, Block& out) {
  T gathered[kBlock];
  const T* values = columns_of(x, m, block * kBlock, layer.order, gathered);
  Floats parts[kBlock / kLanes];
  FXWELD_UNROLL
  for (int p = 0; p < kBlock / kLanes; ++p) parts[p] = unwrap(widen(values + p * kLanes));
  store_block(parts, layer.encoding->bits < 8, out);
}

// Stages the blocks [begin, end) of each row.
template <typename T, typename Block>
void stage_blocks(const Matrix& x, const QuantLayer& layer, int64_t begin, int64_t end, Block* staged) {
  for (int64_t m = 0; m < x.rows; ++m) {
    for (int64_t block = begin; block < end; ++block) stage_block<T>(x, layer, m, block, staged[block * x.rows + m]);
  }
}

}  // namespace fxweld::quant

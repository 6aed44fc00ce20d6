// Plain 4-bit codes times one rounded row of x, which is how a model decodes.
//
//     four rows, as they lie          their dot products       transposed and added
//     | block 0 | block 1 | ... |     | d d d d | d d d d |    | row 0 1 2 3 | row 0 1 2 3 |
//     | block 0 | block 1 | ... |  -> | d d d d | d d d d | ->     block 0       block 1
//
// With one row, nothing would share a panel's transposed codes. Multiplying first leaves a quarter
// as much to shuffle, and takes half the instructions. Its sums are the panel's, bit for bit: both
// keep one for each place in a vector of blocks.
#pragma once

#include "matmul/quant_rows.h"
#include "matmul/quant_staging.h"

namespace fxweld::quant {

// The blocks in a vector of codes. On Arm that is one, so a panel is as cheap.
constexpr int kQuads = kLanes / 4;
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
constexpr bool kHasOneRowKernel = true;
#else
constexpr bool kHasOneRowKernel = false;
Ints dot_quads(const Words (&)[4], Words, Words);
#endif

constexpr bool has_one_row_kernel(const Encoding& e) { return kHasOneRowKernel && is_plain(e) && e.bits == 4; }

// kQuads rounded blocks, with four lanes for each.
struct RoundedStep {
  uint32_t low[kLanes], high[kLanes];
  float scale[kLanes], whole[kLanes];
};

template <typename T>
void stage_one_row(const Matrix& x, const QuantLayer& layer, RoundedStep* staged) {
  const int64_t blocks = ceil_div(x.columns, kBlock);
  if (blocks % kQuads) staged[blocks / kQuads] = {};
  for (int64_t b = 0; b < blocks; ++b) {
    RoundedBlock block;
    stage_block<T>(x, layer, 0, b, block);
    RoundedStep& step = staged[b / kQuads];
    FXWELD_UNROLL
    for (int w = 0; w < 4; ++w) {
      const int lane = b % kQuads * 4 + w;
      step.low[lane] = block.words[2 * w], step.high[lane] = block.words[2 * w + 1];
      step.scale[lane] = block.scale, step.whole[lane] = block.whole;
    }
  }
}

// Gives the entries of four rows' tables for four steps, a row in each lane of a block.
template <typename Load>
C10_ALWAYS_INLINE void by_step(Ints groups, Words (&steps)[4], Load load) {
  Floats rows[4];
  FXWELD_UNROLL
  for (int r = 0; r < 4; ++r) rows[r] = by_group(load(r), groups);
  transpose_quads(rows, steps, kEachLane);
}

// Writes the products of the kLanes rows from `first` on.
template <int... kLane>
void multiply_one_row(const QuantLayer& layer, int64_t first, const RoundedStep* staged, float* results,
                      std::integer_sequence<int, kLane...>) {
  constexpr int64_t kStepBytes = 4 * kLanes, kSpan = kBlock * kLanes;
  const int64_t size = layer.scale_type == Dtype::Float32 ? 4 : 2;
  const Table codes(layer.codes, 1), scales(layer.scales, size), zeros(layer.zeros, 1);
  const Ints groups = Ints{(kLane % 4 * kQuads + kLane / 4) * kBlock...} >> layer.group_shift;
  // Each of four streams takes consecutive rows, and prefetches its place in the next panel.
  for (int q = 0; q < kQuads; ++q) {
    int64_t rows[4];
    FXWELD_UNROLL
    for (int r = 0; r < 4; ++r) rows[r] = std::min(first + r * kQuads + q, layer.codes.rows - 1);
    const auto load = [&]<typename Bits>(Bits, const Table& table, int r, int64_t byte, bool whole) __attribute__((always_inline)) {
      const uint8_t* from = table.data + rows[r] * table.stride + byte;
      prefetch(from, kLanes * table.stride);
      return whole ? load_as<Bits>(from) : load_prefix<Bits>(from, table.length - byte, table.limit);
    };
    Floats sum = {};
    const RoundedStep* x = staged;
    const auto span = [&](int64_t k, bool whole) __attribute__((always_inline)) {
      const int64_t group = k >> layer.group_shift;
      Words own_scales[4], own_zeros[4];
      if (layer.scale_type == Dtype::Float32) {
        by_step(groups, own_scales, [&](int r) { return (Floats)load(Words{}, scales, r, 4 * group, false); });
      } else {
        by_step(groups, own_scales, [&](int r) {
          const HalfWords bits = load(HalfWords{}, scales, r, 2 * group, false);
          return unwrap(layer.scale_type == Dtype::Float16 ? widen((const Half*)&bits) : widen((const BFloat16*)&bits));
        });
      }
      if (zeros.data) {
        by_step(groups, own_zeros, [&](int r) { return to_floats(widen_bytes(load(LaneBytes{}, zeros, r, group, false))); });
      } else {
        std::fill_n(own_zeros, 4, (Words)splat(8));
      }
      FXWELD_UNROLL
      for (int s = 0; s < 4; ++s, ++x) {
        const int64_t byte = k / 2 + s * kStepBytes;
        if (!whole && byte >= codes.length) break;
        Words own[4];
        FXWELD_UNROLL
        for (int r = 0; r < 4; ++r) own[r] = load(Words{}, codes, r, byte, whole);
        const Floats dots = to_floats(dot_quads(own, load_as<Words>(x->low), load_as<Words>(x->high)));
        const Floats offset = pinned((Floats)own_zeros[s] * load_as<Floats>(x->whole));
        sum = pinned(sum + (offset + dots * load_as<Floats>(x->scale)) * (Floats)own_scales[s]);
      }
    };
    int64_t k = 0;
    for (; k + kSpan <= layer.in_features; k += kSpan) span(k, true);
    if (k < layer.in_features) span(k, false);
    sum += pick<(kLane ^ 4) % kLanes...>(sum, sum);
    if (kQuads == 4) sum += pick<(kLane ^ 8) % kLanes...>(sum, sum);
    FXWELD_UNROLL
    for (int r = 0; r < 4; ++r) results[r * kQuads + q] = sum[r];
  }
}

}  // namespace fxweld::quant

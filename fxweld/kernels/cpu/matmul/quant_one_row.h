// Uniform 4-bit codes times one rounded row of x, which is how a model decodes.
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

constexpr bool has_one_row_kernel(const Encoding& e) { return kHasOneRowKernel && e.bits == 4 && !e.levels; }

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

// Four rows of a table, which lie `apart` rows from each other. A load prefetches for the next panel.
struct FourRows {
  const uint8_t *data, *limit;
  int64_t step, length, ahead;

  FourRows(const Table& table, int64_t row, int64_t apart)
      : data(table.data + row * table.stride),
        limit(table.limit),
        step(apart * table.stride),
        length(table.length),
        ahead(kLanes * table.stride) {}

  template <typename Bits>
  C10_ALWAYS_INLINE Bits load(int r, int64_t byte) const {
    const uint8_t* from = data + r * step + byte;
    prefetch(from, ahead);
    return load_prefix<Bits>(from, length - byte, limit);
  }

  // Gives each lane the entry that `groups` names, counting from `first`.
  C10_ALWAYS_INLINE void floats(Dtype type, int64_t first, Ints groups, Floats (&rows)[4]) const {
    const auto read = [&]<typename T, typename Bits>(T, Bits) __attribute__((always_inline)) {
      FXWELD_UNROLL
      for (int r = 0; r < 4; ++r) {
        const Bits bits = load<Bits>(r, sizeof(T) * first);
        rows[r] = by_group(unwrap(widen((const T*)&bits)), groups);
      }
    };
    if (type == Dtype::Float32) return read(0.f, Words{});
    type == Dtype::Float16 ? read(Half{}, HalfWords{}) : read(BFloat16{}, HalfWords{});
  }

  template <bool kSigned>
  C10_ALWAYS_INLINE Floats bytes(int r, int64_t first, Ints groups) const {
    return by_group(to_floats(widen_bytes<kSigned>(load<LaneBytes>(r, first))), groups);
  }
};

// Writes the products of the kLanes rows from `first` on.
template <bool kHasMinimums, bool kHasBlocks, int... kLane>
void multiply_one_row(const QuantLayer& layer, int64_t first, const RoundedStep* staged, float* results,
                      std::integer_sequence<int, kLane...>) {
  constexpr int64_t kStepBytes = 4 * kLanes, kSpan = kBlock * kLanes, kAhead = 4096;
  const Dtype type = layer.scale_type;
  const int64_t size = type == Dtype::Float32 ? 4 : 2, columns = layer.in_features;
  const Table all_codes(layer.codes, 1), all_scales(layer.scales, size), all_zeros(layer.zeros, kHasMinimums ? size : 1);
  const Planes planes(*layer.encoding, columns);
  const int shift = layer.group_shift;
  const Ints blocks = {kLane % 4 * kQuads + kLane / 4 ...}, groups = blocks * kBlock >> shift;
  const int64_t count = std::min<int64_t>(kLanes, layer.codes.rows - first);
  for (int64_t q = 0, apart; q < count; q += 1 + 3 * apart) {
    // Where fewer than four rows are left, each takes all four places.
    apart = count - q >= 4;
    const FourRows codes(all_codes, first + q, apart), scales(all_scales, first + q, apart);
    const FourRows zeros(all_zeros, first + q, apart);
    // The codes are prefetched in the order in which they lie, which Zen 5 reads up to a tenth faster.
    const uint8_t* const next = codes.data + 4 * codes.step;
    int64_t fetched = kAhead;
    Floats sum = {};
    const RoundedStep* x = staged;
    const auto span = [&](int64_t k, bool whole) __attribute__((always_inline)) {
      const auto read = [&](const FourRows& table, int64_t plane, Words(&steps)[4]) __attribute__((always_inline)) {
        Floats rows[4];
        table.floats(type, k >> shift, groups, rows);
        FXWELD_UNROLL
        for (int r = 0; kHasBlocks && r < 4; ++r) rows[r] *= codes.bytes<true>(r, plane + k / kBlock, blocks);
        transpose_quads(rows, steps, kEachLane);
      };
      Words own_scales[4], own_zeros[4];
      read(scales, planes.high, own_scales);
      if constexpr (kHasMinimums) {
        read(zeros, planes.scales, own_zeros);
      } else if (layer.zeros.data) {
        Floats rows[4];
        FXWELD_UNROLL
        for (int r = 0; r < 4; ++r) rows[r] = zeros.bytes<false>(r, k >> shift, groups);
        transpose_quads(rows, own_zeros, kEachLane);
      } else {
        FXWELD_UNROLL
        for (int s = 0; s < 4; ++s) own_zeros[s] = (Words)splat(8);
      }
      const uint8_t* from[4];
      FXWELD_UNROLL
      for (int r = 0; r < 4; ++r) from[r] = hidden_from_optimizer(codes.data + r * codes.step + k / 2);
      FXWELD_UNROLL
      for (int s = 0; s < 4; ++s, ++x) {
        const int64_t byte = s * kStepBytes, rest = planes.low - k / 2 - byte;
        if (!whole && rest <= 0) break;
        Words own[4];
        FXWELD_UNROLL
        for (int r = 0; r < 4; ++r) {
          if (r * kStepBytes % kCacheLine == 0) prefetch(next, fetched + r * kStepBytes);
          own[r] = whole ? load_as<Words>(from[r] + byte) : load_prefix<Words>(from[r] + byte, rest, codes.limit);
        }
        fetched += 4 * kStepBytes;
        const Floats dots = to_floats(dot_quads(own, load_as<Words>(x->low), load_as<Words>(x->high)));
        sum = add_block<kHasMinimums>(sum, dots, (Floats)own_scales[s], (Floats)own_zeros[s], load_as<Floats>(x->scale),
                                      load_as<Floats>(x->whole));
      }
    };
    int64_t k = 0;
    for (; k + kSpan <= columns; k += kSpan) span(k, true);
    if (k < columns) span(k, false);
    for (; kHasBlocks && fetched < kAhead + 4 * codes.length; fetched += kCacheLine) prefetch(next, fetched);
    sum += pick<(kLane ^ 4) % kLanes...>(sum, sum);
    if (kQuads == 4) sum += pick<(kLane ^ 8) % kLanes...>(sum, sum);
    FXWELD_UNROLL
    for (int r = 0; r < 4; ++r) results[r * apart + q] = sum[r];
  }
}

}  // namespace fxweld::quant

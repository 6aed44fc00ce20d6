// Reads rows of a quantized weight, a vector of codes at each step.
//
//   a step    | lane 0: 4 bytes | lane 1 | ... |     A lane holds kParts consecutive codes, and so
//   part p      code p            code kParts + p    lies in one group: a step needs one vector of
//                                                    scales and one of zeros.
#pragma once

#include "matmul/encodings.h"

namespace fxweld::quant {

template <typename E>
struct Step {
  static constexpr int kBits = E::kBits, kParts = 32 / kBits, kSize = kParts * kLanes;
  Words codes;
  Floats scales, zeros;

  C10_ALWAYS_INLINE Floats part(int p) const { return E::decode(codes, p, zeros); }
  C10_ALWAYS_INLINE Floats pairs(int p) const { return E::pairs(codes, p, zeros); }
};

// A table of `size`-byte elements.
struct Table {
  const uint8_t *data, *limit;
  int64_t stride, length;

  Table(const Matrix& m, int64_t size)
      : data(static_cast<const uint8_t*>(m.data)),
        limit(data + (std::max<int64_t>(m.rows - 1, 0) * m.row_stride + m.columns) * size),
        stride(m.row_stride * size),
        length(m.columns * size) {}

  template <typename Bits>
  C10_ALWAYS_INLINE Bits load(int64_t row, int64_t byte, int64_t ahead, bool whole = false) const {
    const uint8_t* from = data + row * stride + byte;
    prefetch_weights(from, ahead);
    return whole ? load_as<Bits>(from) : load_prefix<Bits>(from, length - byte, limit);
  }
};

template <typename E>
class Reader {
  using S = Step<E>;
  // Bytes that each stream prefetches ahead of itself.
  static constexpr int kCodesAhead = kLanes == 16 ? 4096 : 1024, kTablesAhead = 256;
  const Table codes, scales, zeros;
  const Dtype scale_type;
  const int shift;
  const uint8_t flip;
  const int64_t in_features;

  C10_ALWAYS_INLINE Floats scales_from(int64_t row, int64_t group) const {
    if (scale_type == Dtype::Float32) return (Floats)scales.load<Words>(row, 4 * group, kTablesAhead);
    const HalfWords bits = scales.load<HalfWords>(row, 2 * group, kTablesAhead);
    return unwrap(scale_type == Dtype::BFloat16 ? widen((const BFloat16*)&bits)
                                                : widen((const Half*)&bits));
  }

  C10_ALWAYS_INLINE Floats zeros_from(int64_t row, int64_t group) const {
    if (!zeros.data) return splat(1 << (S::kBits - 1));
    return to_floats(widen_bytes(zeros.load<LaneBytes>(row, group, kTablesAhead) ^ flip));
  }

 public:
  explicit Reader(const QuantLayer& layer)
      : codes(layer.codes, 1),
        scales(layer.scales, layer.scale_type == Dtype::Float32 ? 4 : 2),
        zeros(layer.zeros, 1),
        scale_type(layer.scale_type),
        shift(layer.group_shift),
        flip(layer.encoding->flip),
        in_features(layer.in_features) {}

  // Calls visit(k, steps) along these rows. One load of each table serves kLanes groups. With
  // kPeeled, whole steps have a loop of their own.
  template <bool kPeeled, int kCount, typename Visit>
  C10_ALWAYS_INLINE void walk(const int64_t (&rows)[kCount], Visit visit) const {
    for (int64_t k = 0, group = 0; k < in_features; group += kLanes) {
      Floats some_scales[kCount], some_zeros[kCount];
      FXWELD_UNROLL
      for (int s = 0; s < kCount; ++s) {
        some_scales[s] = scales_from(rows[s], group), some_zeros[s] = zeros_from(rows[s], group);
      }
      Ints column = numbered(kEachLane) * S::kParts;
      const auto step = [&](bool whole) __attribute__((always_inline)) {
        const Ints groups = column >> shift;
        S steps[kCount];
        FXWELD_UNROLL
        for (int s = 0; s < kCount; ++s) {
          Words bits = codes.load<Words>(rows[s], uint64_t(k) / (8 / S::kBits), kCodesAhead, whole);
          if constexpr (E::kIsInteger && E::kBits == 8) bits ^= flip * 0x01010101u;
          steps[s] = {bits, by_group(some_scales[s], groups), by_group(some_zeros[s], groups)};
        }
        visit(k, steps);
        k += S::kSize, column += S::kSize;
      };
      const int64_t end = std::min(in_features, (group + kLanes) << shift);
      while (kPeeled && k + S::kSize <= end) step(true);
      while (k < end) step(false);
    }
  }
};

}  // namespace fxweld::quant

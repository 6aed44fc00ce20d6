// The encodings of formats/encodings.py. A name that is missing here is refused.
#pragma once

#include "matmul/quant.h"
#include "matmul/quant_simd.h"

namespace fxweld::quant {

// How quant_tiles.h reads codes. A lane of `codes` holds 32 / kBits consecutive ones.
// `decode(codes, p, zeros)` gives the value of each lane's code p, less its zero point. Where the
// processor multiplies pairs of bf16, `pairs` gives codes p and p + 16 / kBits as such a pair.
template <int kWidth>
struct Unsigned {
  static constexpr int kBits = kWidth;
  static constexpr bool kIsInteger = true;

  // In the last bits of 2^23, a code counts in ones.
  C10_ALWAYS_INLINE static Floats decode(Words codes, int p, Floats zeros) {
    const Words raised = (codes >> kBits * p & ((1u << kBits) - 1)) | 0x4b000000u;
    return (Floats)raised - (zeros + 0x1p23f);
  }

  // A 4-bit code comes as 128 + code, and the tile subtracts its zero point.
  C10_ALWAYS_INLINE static Floats pairs(Words codes, int p, Floats zeros) {
    if constexpr (kBits == 4) return (Floats)((codes >> 4 * p & 0x000f000fu) | 0x43004300u);
    return as_pairs(decode(codes, p, zeros), decode(codes, p + 2, zeros));
  }
};

struct Fp8 {
  static constexpr int kBits = 8;
  static constexpr bool kIsInteger = false;

  C10_ALWAYS_INLINE static Floats decode(Words codes, int p, Floats) {
    const Words size = (codes >> 8 * p & 0x7f) << 20, sign = codes << (24 - 8 * p) & 0x80000000u;
    const Floats normal = (Floats)(size + (120u << 23)), subnormal = 2.f * normal - 0x1p-6f;
    const Words is_nan = (Words)(size == 0x7fu << 20);
    return (Floats)((Words)(subnormal < normal ? subnormal : normal) | sign | is_nan);
  }

#if defined(__AVX512BF16__)
  C10_ALWAYS_INLINE static Floats pairs(Words codes, int p, Floats) { return bf16_of_fp8(codes >> 8 * p); }
#endif
};

// These codes need no table but their scales and zero points, so exact x meets them in quant_tiles.h.
constexpr bool is_plain(const Encoding& e) { return e.bits % 4 == 0 && !e.levels && !e.has_minimums && !e.block; }

inline constexpr Levels kNf4{{-1.0f, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f,
                              -0.091050036f, 0.0f, 0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f,
                              0.44070983f, 0.562617f, 0.72295684f, 1.0f}};
inline constexpr Levels kIq4{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 1, 128};
inline constexpr Levels kFp4{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5, 16};

inline constexpr Encoding kEncodings[] = {
    {"uint4", 4},
    {"uint8", 8},
    {.name = "int8", .bits = 8, .flip = 0x80},
    {.name = "fp8", .bits = 8, .is_integer = false},
    {.name = "nf4", .bits = 4, .is_integer = false, .levels = &kNf4},
    {.name = "q4_1", .bits = 4, .has_minimums = true},
    {"q5_0", 5},
    {.name = "q5_1", .bits = 5, .has_minimums = true},
    {.name = "q4_k", .bits = 4, .has_minimums = true, .block = 32},
    {.name = "q5_k", .bits = 5, .has_minimums = true, .block = 32},
    {.name = "q6_k", .bits = 6, .block = 16},
    {.name = "iq4_nl", .bits = 4, .levels = &kIq4},
    {.name = "iq4_xs", .bits = 4, .levels = &kIq4, .block = 32},
    {.name = "mxfp4", .bits = 4, .levels = &kFp4, .block = 32, .block_scale = BlockScale::E8M0},
    {.name = "nvfp4", .bits = 4, .levels = &kFp4, .block = 16, .block_scale = BlockScale::E4M3},
};

}  // namespace fxweld::quant

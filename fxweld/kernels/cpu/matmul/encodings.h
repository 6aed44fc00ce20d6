// The encodings of formats/encodings.py. A name that is missing here is refused.
//
// A lane of `codes` holds 32 / kBits consecutive codes. `decode(codes, p, zeros)` gives the value of
// each lane's code p, less its zero point. Where the processor multiplies pairs of bf16 and kPairs is
// set, `pairs` gives codes p and p + 16 / kBits as such a pair.
#pragma once

#include <string_view>
#include <tuple>

#include "matmul/quant_simd.h"

namespace fxweld::quant {

template <int kWidth>
struct Unsigned {
  using Kernels = Unsigned;  // the encoding whose kernels it runs
  static constexpr std::string_view kName = kWidth == 4 ? "uint4" : "uint8";
  static constexpr int kBits = kWidth;
  static constexpr uint8_t kFlip = 0;  // is XOR-ed into each byte of the codes and the zero points
  static constexpr bool kIsInteger = true, kPairs = true;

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

struct Int8 : Unsigned<8> {
  static constexpr std::string_view kName = "int8";
  static constexpr uint8_t kFlip = 0x80;
};

struct Fp8 {
  using Kernels = Fp8;
  static constexpr std::string_view kName = "fp8";
  static constexpr int kBits = 8;
  static constexpr uint8_t kFlip = 0;
  static constexpr bool kIsInteger = false, kPairs = true;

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

struct Nf4 {
  using Kernels = Nf4;
  static constexpr std::string_view kName = "nf4";
  static constexpr int kBits = 4;
  static constexpr uint8_t kFlip = 0;
  static constexpr bool kIsInteger = false, kPairs = false;  // bf16 does not hold its levels
  static constexpr float kLevels[16] = {
      -1.0f, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
      0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1.0f};

  C10_ALWAYS_INLINE static Floats decode(Words codes, int p, Floats) { return look_up(kLevels, codes >> 4 * p); }
};

using Encodings = std::tuple<Unsigned<4>, Unsigned<8>, Int8, Fp8, Nf4>;

}  // namespace fxweld::quant

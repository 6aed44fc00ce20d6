// All that differs between instruction sets for quantized weights.
#pragma once

#include "runtime/vector_math.h"

namespace fxweld {

typedef uint8_t LaneBytes __attribute__((vector_size(kLanes)));

// Loads the first `count` > 0 bytes and zeroes the rest. Nothing is read at or past `limit`.
template <typename Bits>
C10_ALWAYS_INLINE Bits load_prefix(const uint8_t* from, int64_t count, const uint8_t* limit) {
  constexpr int64_t kSize = sizeof(Bits);
#if defined(CPU_CAPABILITY_AVX512)
  const uint64_t mask = ~uint64_t(0) >> (64 - std::min(count, kSize));
  if constexpr (kSize == 64) return (Bits)_mm512_maskz_loadu_epi8(mask, from);
  if constexpr (kSize == 32) return (Bits)_mm256_maskz_loadu_epi8(mask, from);
  if constexpr (kSize == 16) return (Bits)_mm_maskz_loadu_epi8(mask, from);
#else
  if (C10_LIKELY(count >= kSize)) return load_as<Bits>(from);
  static constexpr int64_t kOnesThenZeros[8] = {-1, -1, -1, -1};
  if (C10_LIKELY(limit - from >= kSize)) {
    return load_as<Bits>(from) & load_as<Bits>((const uint8_t*)kOnesThenZeros + 32 - count);
  }
  // This is a loop because a call of memcpy would spill the caller's sums.
  uint8_t bytes[kSize] = {};
  for (int64_t i = 0; i < count; ++i) bytes[i] = from[hidden_from_optimizer(i)];
  return load_as<Bits>(bytes);
#endif
}

C10_ALWAYS_INLINE Ints widen_bytes(LaneBytes bytes) {
#if defined(CPU_CAPABILITY_AVX512)
  return (Ints)_mm512_cvtepu8_epi32((__m128i)bytes);
#elif defined(CPU_CAPABILITY_AVX2)
  return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)bytes));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

// Keeps a sum's steps in the order written. Left alone, GCC loads every operand first, and spills.
C10_ALWAYS_INLINE Floats pinned(Floats sum) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

C10_ALWAYS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Lane i takes table[groups[i]]. A group spans at least four lanes.
C10_ALWAYS_INLINE Floats by_group(Floats table, Ints groups) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_permutexvar_ps((__m512i)groups, table);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_permutevar8x32_ps(table, (__m256i)groups);
#else
  Floats result;
  FXWELD_UNROLL
  for (int i = 0; i < kLanes; ++i) result[i] = table[groups[i / 4 * 4]];
  return result;
#endif
}

// Lane i takes the entry that the last four bits of codes[i] name.
C10_ALWAYS_INLINE Floats look_up(const float (&table)[16], Words codes) {
#if defined(CPU_CAPABILITY_AVX512)
  return _mm512_permutexvar_ps((__m512i)codes, _mm512_loadu_ps(table));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)codes);
  const __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)codes);
  return _mm256_blendv_ps(low, high, (__m256)(codes << 28));
#else
  Floats result;
  FXWELD_UNROLL
  for (int i = 0; i < kLanes; ++i) result[i] = table[codes[i] & 15];
  return result;
#endif
}

// In each lane, over its four bytes: low . x_low + kHigh * (high . x_high). `low` and `high` are
// nibbles, so that no instruction set saturates; the bytes of x are signed.
template <int kHigh>
C10_ALWAYS_INLINE Ints dot_nibbles(Words low, Words x_low, Words high, Words x_high) {
#if defined(__AVX512VNNI__)
  const auto add = [](Ints sum, Words w, Words x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
  };
  if constexpr (kHigh == 16) return add(Ints{}, low | high << 4, x_low);
  return add(add(Ints{}, low, x_low), high, x_high);
#elif defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
#if defined(CPU_CAPABILITY_AVX512)
  const auto pairs = [](Words w, Words x) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); };
  const auto quads = [](Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); };
#else
  const auto pairs = [](Words w, Words x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); };
  const auto quads = [](Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); };
#endif
  if constexpr (kHigh == 1) return quads(pairs(low, x_low) + pairs(high, x_high), Shorts{} + 1);
  return quads(pairs(low, x_low), Shorts{} + 1) + quads(pairs(high, x_high), Shorts{} + int16_t(kHigh));
#else
  const auto dot = [](Words w, Words x) {
#if defined(__ARM_FEATURE_DOTPROD)
    return (Ints)vdotq_s32(vdupq_n_s32(0), (int8x16_t)w, (int8x16_t)x);
#elif defined(__aarch64__)
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
    const int16x8_t first = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return (Ints)vpaddlq_s16(vpaddq_s16(first, vmull_high_s8(a, b)));
#else
    Ints sum = {};
    for (int i = 0; i < 32; i += 8) sum += ((Ints)(w << i) >> 24) * ((Ints)(x << i) >> 24);
    return sum;
#endif
  };
  return dot(low, x_low) + kHigh * dot(high, x_high);
#endif
}

// Packs two vectors, whose values are exact in bf16, into one vector of bf16 pairs.
C10_ALWAYS_INLINE Floats as_pairs(Floats low, Floats high) {
  return (Floats)((Words)low >> 16 | (Words)high);
}

#if defined(__AVX512BF16__)
// Converts the E4M3 in the low byte of each 16 bits. NaN and the smallest codes come from a table.
C10_ALWAYS_INLINE Floats bf16_of_fp8(Words codes) {
  typedef uint16_t Shorts __attribute__((vector_size(64)));
  constexpr Shorts kByNextCode = {0x7fc0, 0,      0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40,
                                  0x3c60, 0x3c80, 0x3c90, 0x3ca0, 0x3cb0, 0x3cc0, 0x3cd0, 0x3ce0};
  const Shorts own = (Shorts)codes, next = own + 1, normal = (own << 4 & 0x7f0) + (120 << 7);
  const __mmask32 listed = _mm512_testn_epi16_mask((__m512i)next, _mm512_set1_epi16(0x70));
  const auto size = _mm512_mask_permutexvar_epi16((__m512i)normal, listed, (__m512i)next, (__m512i)kByNextCode);
  return (Floats)((Words)size | (codes << 8 & 0x80008000u));
}
#endif

// Deinterleaves 4 or 8 consecutive vectors: lane i of part p takes element kParts * i + p.
template <int kParts, int... kLane>
C10_ALWAYS_INLINE void unzip(Floats (&v)[kParts], std::integer_sequence<int, kLane...>) {
  FXWELD_UNROLL
  for (int round = 0; round < kParts / 4 + 1; ++round) {
    Floats next[kParts];
    FXWELD_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      next[i] = pick<(2 * kLane)...>(v[2 * i], v[2 * i + 1]);
      next[i + kParts / 2] = pick<(2 * kLane + 1)...>(v[2 * i], v[2 * i + 1]);
    }
    FXWELD_UNROLL
    for (int i = 0; i < kParts; ++i) v[i] = next[i];
  }
}

// Undoes `unzip`.
template <int kParts, int... kLane>
C10_ALWAYS_INLINE void zip(Floats (&v)[kParts], std::integer_sequence<int, kLane...>) {
  FXWELD_UNROLL
  for (int round = 0; round < kParts / 4 + 1; ++round) {
    Floats next[kParts];
    FXWELD_UNROLL
    for (int i = 0; i < kParts / 2; ++i) {
      const Floats even = v[i], odd = v[i + kParts / 2];
      next[2 * i] = pick<(kLane / 2 + kLane % 2 * kLanes)...>(even, odd);
      next[2 * i + 1] = pick<((kLanes + kLane) / 2 + kLane % 2 * kLanes)...>(even, odd);
    }
    FXWELD_UNROLL
    for (int i = 0; i < kParts; ++i) v[i] = next[i];
  }
}

}  // namespace fxweld

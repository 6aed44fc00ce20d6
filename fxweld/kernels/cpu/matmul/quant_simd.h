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

template <bool kSigned = false>
C10_ALWAYS_INLINE Ints widen_bytes(LaneBytes bytes) {
#if defined(CPU_CAPABILITY_AVX512)
  return (Ints)(kSigned ? _mm512_cvtepi8_epi32((__m128i)bytes) : _mm512_cvtepu8_epi32((__m128i)bytes));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m128i low = _mm_cvtsi64_si128((int64_t)bytes);
  return (Ints)(kSigned ? _mm256_cvtepi8_epi32(low) : _mm256_cvtepu8_epi32(low));
#else
  const Ints values = __builtin_convertvector(bytes, Ints);
  return kSigned ? values << 24 >> 24 : values;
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
C10_ALWAYS_INLINE Floats look_up(const float* table, Words codes) {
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

// Each byte takes the entry that its own value, which is below 16, names.
C10_ALWAYS_INLINE Words look_up_bytes(const uint8_t* table, Words nibbles) {
#if defined(CPU_CAPABILITY_AVX512)
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_as<__m128i>(table)), (__m512i)nibbles);
#elif defined(CPU_CAPABILITY_AVX2)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), (__m256i)nibbles);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
#else
  uint8_t bytes[sizeof nibbles];
  std::memcpy(bytes, &nibbles, sizeof nibbles);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_as<Words>(bytes);
#endif
}

// Loads 16 bytes for every four lanes, from addresses that lie `stride` apart.
C10_ALWAYS_INLINE Floats load_quads(const uint8_t* from, int64_t stride) {
  const auto quad = [&](int i) { return load_as<Quad>(from + i * stride); };
#if defined(CPU_CAPABILITY_AVX512)
  const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(low, quad(2), 2), quad(3), 3);
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#else
  Quad quads[kLanes / 4];
  for (int i = 0; i < kLanes / 4; ++i) quads[i] = quad(i);
  return load_as<Floats>(quads);
#endif
}

// Does that for kLanes / 4 consecutive runs of 16 bytes, and reads each address's line only once.
C10_ALWAYS_INLINE void load_quads(const uint8_t* from, int64_t stride, Floats (&runs)[kLanes / 4]) {
#if defined(CPU_CAPABILITY_AVX512)
  FXWELD_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto eight = [&](int i) { return load_as<__m256>(from + i * stride + 32 * half); };
    const auto pair = [&](int i) { return _mm512_insertf32x8(_mm512_castps256_ps512(eight(i)), eight(i + 1), 1); };
    const __m512 first = pair(0), second = pair(2);
    runs[2 * half] = _mm512_shuffle_f32x4(first, second, 0x88);
    runs[2 * half + 1] = _mm512_shuffle_f32x4(first, second, 0xdd);
  }
#else
  FXWELD_UNROLL
  for (int run = 0; run < kLanes / 4; ++run) runs[run] = load_quads(from + 16 * run, stride);
#endif
}

// Transposes each 4 x 4 matrix that the same four lanes of these vectors make.
template <int... kLane>
C10_ALWAYS_INLINE void transpose_quads(const Floats (&v)[4], Words* to, std::integer_sequence<int, kLane...>) {
  // These are the masks of x86's `unpcklps` and `unpcklpd`, and with 2 added, of their high forms.
  constexpr auto singles = [](int i) { return i / 4 * 4 + i % 4 / 2 + i % 2 * kLanes; };
  constexpr auto doubles = [](int i) { return i / 4 * 4 + i % 2 + i % 4 / 2 * kLanes; };
  const Floats a = pick<singles(kLane)...>(v[0], v[1]), b = pick<singles(kLane) + 2 ...>(v[0], v[1]);
  const Floats c = pick<singles(kLane)...>(v[2], v[3]), d = pick<singles(kLane) + 2 ...>(v[2], v[3]);
  to[0] = (Words)pick<doubles(kLane)...>(a, c), to[1] = (Words)pick<doubles(kLane) + 2 ...>(a, c);
  to[2] = (Words)pick<doubles(kLane)...>(b, d), to[3] = (Words)pick<doubles(kLane) + 2 ...>(b, d);
}

// Stores the lowest byte of 32 lanes. With `evens_first`, that is their order within each eight.
C10_ALWAYS_INLINE void store_bytes(const Floats (&parts)[32 / kLanes], bool evens_first, void* to) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  const auto eight = [&](int i) { return load_as<__m256i>((const float*)parts + 8 * i) & _mm256_set1_epi32(255); };
  const auto sixteen = [&](int i) { return _mm256_packus_epi32(eight(2 * i), eight(2 * i + 1)); };
  __m256i bytes = _mm256_packus_epi16(sixteen(0), sixteen(1));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  constexpr int64_t kFirst = 0x0705030106040200, kSecond = 0x0f0d0b090e0c0a08;
  if (evens_first) bytes = _mm256_shuffle_epi8(bytes, _mm256_setr_epi64x(kFirst, kSecond, kFirst, kSecond));
  std::memcpy(to, &bytes, sizeof bytes);
#else
  for (int i = 0; i < 32; ++i) {
    const int place = evens_first ? i / 8 * 8 + i % 2 * 4 + i % 8 / 2 : i;
    static_cast<uint8_t*>(to)[place] = ((Words)parts[i / kLanes])[i % kLanes];
  }
#endif
}

// x86 multiplies unsigned bytes by signed ones. Elsewhere both are signed, so this is taken from
// 8-bit codes and from their zero points.
#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
constexpr int kByteBias = 0;
#else
constexpr int kByteBias = 128;
#endif

typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
#if defined(CPU_CAPABILITY_AVX512)
C10_ALWAYS_INLINE Shorts dot_pairs(Words w, Words x) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
C10_ALWAYS_INLINE Ints add_pairs(Shorts a, Shorts by) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)by); }
C10_ALWAYS_INLINE Shorts narrowed(Ints a, Ints b) { return (Shorts)_mm512_packs_epi32((__m512i)a, (__m512i)b); }
#elif defined(CPU_CAPABILITY_AVX2)
C10_ALWAYS_INLINE Shorts dot_pairs(Words w, Words x) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
C10_ALWAYS_INLINE Ints add_pairs(Shorts a, Shorts by) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)by); }
C10_ALWAYS_INLINE Shorts narrowed(Ints a, Ints b) { return (Shorts)_mm256_packs_epi32((__m256i)a, (__m256i)b); }
#endif

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
// Each four lanes of codes[r] are a block of nibbles. Lane r of those four gets its dot product.
C10_ALWAYS_INLINE Ints dot_quads(const Words (&codes)[4], Words x_low, Words x_high) {
  const Shorts ones = Shorts{} + 1;
  const auto by_lane = [&](int r) {
    const Words low = codes[r] & 0x0f0f0f0fu, high = codes[r] >> 4 & 0x0f0f0f0fu;
#if defined(__AVX512VNNI__)
    const __m512i some = _mm512_dpbusd_epi32(__m512i{}, (__m512i)low, (__m512i)x_low);
    return (Ints)_mm512_dpbusd_epi32(some, (__m512i)high, (__m512i)x_high);
#else
    return add_pairs(dot_pairs(low, x_low) + dot_pairs(high, x_high), ones);
#endif
  };
  // Half a block's sum still fits 16 bits.
  const auto halved = [&](Ints a, Ints b) { return add_pairs(narrowed(a, b), ones); };
  return halved(halved(by_lane(0), by_lane(1)), halved(by_lane(2), by_lane(3)));
}
#endif

// In each lane, the dot product of its 4 * kWords codes, a byte each, with the same signed bytes.
template <int kBits, int kWords>
C10_ALWAYS_INLINE Ints dot(const Words* codes, const uint32_t* x) {
  Ints sum = {};
#if defined(__AVX512VNNI__)
  FXWELD_UNROLL
  for (int i = 0; i < kWords; ++i) {
    // From the intrinsic, GCC makes the broadcast an instruction of its own.
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes[i]), "m"(x[i]));
  }
#elif defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)
  // Sixteen products of a nibble and a byte fit 16 bits, and half as many for each further bit.
  // Not even two of whole bytes do, so those are multiplied a nibble at a time.
  constexpr int kDigits = kBits == 8 ? 2 : 1, kRun = std::min(kWords, 8 >> kBits % 4);
  FXWELD_UNROLL
  for (int first = 0; first < kWords; first += kRun) {
    Shorts runs[kDigits] = {};
    FXWELD_UNROLL
    for (int i = first * kDigits; i < (first + kRun) * kDigits; ++i) {
      const Words own = codes[i / kDigits], digit = kBits == 8 ? own >> 4 * (i % 2) & 0x0f0f0f0fu : own;
      runs[i % kDigits] = (Shorts)pinned((Floats)(runs[i % kDigits] + dot_pairs(digit, Words{} + x[i / kDigits])));
    }
    FXWELD_UNROLL
    for (int d = 0; d < kDigits; ++d) sum += add_pairs(runs[d], Shorts{} + int16_t(1 << 4 * d));
  }
#else
  FXWELD_UNROLL
  for (int i = 0; i < kWords; ++i) {
    const Words w = codes[i], v = Words{} + x[i];
#if defined(__ARM_FEATURE_DOTPROD)
    sum = (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)v);
#elif defined(__aarch64__)
    const int8x16_t a = (int8x16_t)w, b = (int8x16_t)v;
    const int16x8_t first = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    sum += (Ints)vpaddq_s32(vpaddlq_s16(first), vpaddlq_s16(vmull_high_s8(a, b)));
#else
    for (int shift = 0; shift < 32; shift += 8) sum += ((Ints)(w << shift) >> 24) * ((Ints)(v << shift) >> 24);
#endif
  }
#endif
  return sum;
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

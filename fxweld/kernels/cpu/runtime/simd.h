// All that differs between instruction sets: widening loads and the dot-product step.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

#include "runtime/runtime.h"

#define FXWELD_UNROLL _Pragma("GCC unroll 16")

namespace fxweld {

using Vec = at::vec::Vectorized<float>;
using c10::BFloat16;
using c10::Half;

constexpr int kLanes = Vec::size();
constexpr int kCacheLine = 64;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Body>
void with_type(Dtype dtype, Body body) {
  switch (dtype) {
    case Dtype::Float32: return body(float{});
    case Dtype::Float16: return body(Half{});
    case Dtype::BFloat16: return body(BFloat16{});
  }
}

inline float number(const Strided& s, int64_t i, int64_t j = 0, int64_t k = 0) {
  float value = 0;
  with_type(s.dtype, [&]<typename T>(T) { value = float(*s.at<T>(i, j, k)); });
  return value;
}

// The compiler's own vector types serve the inner loops: GCC spills arrays of at::vec's classes.
typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t HalfWords __attribute__((vector_size(kLanes * 2)));

template <typename Bits>
C10_ALWAYS_INLINE Bits load_as(const void* from) {
  Bits bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

C10_ALWAYS_INLINE void store(Floats values, float* to) { std::memcpy(to, &values, sizeof values); }
C10_ALWAYS_INLINE Floats unwrap(Vec values) { return load_as<Floats>(&values); }

// Stops the compiler from loading the value again for each instruction that uses it.
C10_ALWAYS_INLINE Floats in_register(Floats values) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  asm("" : "+v"(values));
#endif
  return values;
}

// Makes the compiler load the weights at this index again. Left alone, it keeps them in registers
// for their next part, and spills sums instead.
template <typename Index>
C10_ALWAYS_INLINE Index hidden_from_optimizer(Index index) {
  asm volatile("" : "+r"(index));
  return index;
}

// Copies bits, not a value, since they may be a pair of bf16.
C10_ALWAYS_INLINE Floats broadcast(const float* from) {
  return (Floats)(Words{} + load_as<uint32_t>(from));
}

// The address may lie past the allocation: a prefetch never faults.
C10_ALWAYS_INLINE void prefetch(const void* base, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes));
}

#if defined(__AVX512F__)
inline const bool is_zen4 = (__builtin_cpu_init(), __builtin_cpu_is("amdfam19h"));
#else
constexpr bool is_zen4 = false;
#endif

// Zen 4 reads memory faster when its prefetches stop at L2.
C10_ALWAYS_INLINE void prefetch_weights(const void* base, int64_t bytes) {
  if (!is_zen4) return prefetch(base, bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 2);
}

// Loads kLanes consecutive elements as fp32.
C10_ALWAYS_INLINE Vec widen(const float* from) { return Vec::loadu(from); }

C10_ALWAYS_INLINE Vec widen(const BFloat16* from) {
  Vec wide;
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  at::vec::load_fp32_from_bf16(from, wide);
#else
  const Words bits = __builtin_convertvector(load_as<HalfWords>(from), Words) << 16;
  wide = Vec::loadu(&bits);
#endif
  return wide;
}

C10_ALWAYS_INLINE Vec widen(const Half* from) {
  Vec wide;
#if defined(__aarch64__)
  wide = vcvt_f32_f16(load_as<float16x4_t>(from));
#else
  at::vec::load_fp32_from_fp16(from, wide);
#endif
  return wide;
}

// Does the same for `count` <= kLanes elements that stand `stride` apart; the other lanes are zero.
template <typename T>
C10_ALWAYS_INLINE Vec widen(const T* from, int64_t count, int64_t stride = 1) {
  if (count == kLanes && stride == 1) return widen(from);
  T gathered[kLanes] = {};
  for (int64_t i = 0; i < count; ++i) gathered[i] = from[i * stride];
  return widen(gathered);
}

// Rounds the first `count` lanes to T and stores them.
template <typename T>
C10_ALWAYS_INLINE void narrow(Vec values, T* to, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    values.store(to, count);
#if defined(__AVX512BF16__)
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)_mm512_cvtneps_pbh(values));
#endif
  } else {
    T rounded[2 * kLanes];
    at::vec::convert_from_float<T>(values, values).store(rounded);
    if (count == kLanes) {
      std::memcpy(to, rounded, kLanes * sizeof(T));
    } else {
      std::memcpy(to, rounded, count * sizeof(T));
    }
  }
}

// {sum(a), sum(b), sum(c), sum(d)}
typedef float Quad __attribute__((vector_size(16)));

C10_ALWAYS_INLINE Quad sum_lanes(Floats a, Floats b, Floats c, Floats d) {
  const auto fold = [](Floats v) {
    Quad sum = {v[0], v[1], v[2], v[3]};
    FXWELD_UNROLL
    for (int i = 4; i < kLanes; i += 4) sum += Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
    return sum;
  };
  const auto add_pairs = [](Quad l, Quad r) {
    return Quad{l[0], l[2], r[0], r[2]} + Quad{l[1], l[3], r[1], r[3]};
  };
  return add_pairs(add_pairs(fold(a), fold(b)), add_pairs(fold(c), fold(d)));
}

// One step of a dot product takes kStep elements, as kParts vectors. The activation is staged
// with the same `part` that reads the weight, so a part may hold its elements in any order.
template <typename T>
struct Dot {
  static constexpr int kStep = kLanes, kParts = 1;
  static C10_ALWAYS_INLINE Floats part(const T* step, int) { return unwrap(widen(step)); }
  static C10_ALWAYS_INLINE Floats add(Floats sum, Floats w, Floats x) { return sum + w * x; }
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
// The instruction multiplies pairs as they lie in memory, so a part is just their bits.
template <>
struct Dot<BFloat16> {
  static constexpr int kStep = 2 * kLanes, kParts = 1;
  static C10_ALWAYS_INLINE Floats part(const BFloat16* step, int) { return load_as<Floats>(step); }
  static C10_ALWAYS_INLINE Floats add(Floats sum, Floats w, Floats x) {
#if defined(__aarch64__)
    return vbfdotq_f32(sum, (bfloat16x8_t)w, (bfloat16x8_t)x);
#else
    return _mm512_dpbf16_ps(sum, (__m512bh)w, (__m512bh)x);
#endif
  }
  // Rounds `low`, then `high`, to bf16, and packs both into one part.
  static C10_ALWAYS_INLINE Floats rounded(Floats low, Floats high) {
#if defined(__aarch64__)
    return (Floats)vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high);
#else
    return (Floats)_mm512_cvtne2ps_pbh(high, low);
#endif
  }
};
#else
// A bf16 is the top half of an fp32: a shift widens the even elements, and a mask the odd ones.
template <>
struct Dot<BFloat16> {
  static constexpr int kStep = 2 * kLanes, kParts = 2;
  static C10_ALWAYS_INLINE Floats part(const BFloat16* step, int odd) {
    const Words pairs = load_as<Words>(step);
    return (Floats)(odd ? pairs & 0xffff0000u : pairs << 16);
  }
  static C10_ALWAYS_INLINE Floats add(Floats sum, Floats w, Floats x) { return sum + w * x; }
};
#endif

// Elements in a staged word, and the type whose dot product takes such words.
template <typename T>
constexpr int kPacked = Dot<T>::kStep / kLanes / Dot<T>::kParts;
template <typename T>
using Staged = std::conditional_t<kPacked<T> == 2, T, float>;

}  // namespace fxweld

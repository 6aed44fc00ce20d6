// Shuffles, reductions and exponentials on the compiler's vector types.
#pragma once

#include <limits>
#include <utility>

#include "runtime/simd.h"

namespace fxweld {

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

C10_ALWAYS_INLINE Floats splat(float value) { return value - Floats{}; }
// Returns the maximum, ignoring a NaN in `b`.
C10_ALWAYS_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

template <int... kIndex>
C10_ALWAYS_INLINE Ints numbered(std::integer_sequence<int, kIndex...>) {
  return Ints{kIndex...};
}

// Selects lanes by their index in the concatenation of a and b.
template <int... kIndex>
C10_ALWAYS_INLINE Floats pick(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

// Transposes kLanes vectors: each stage swaps the off-diagonal blocks of half the last one's size.
template <int kSize = kLanes / 2, int... kLane>
C10_ALWAYS_INLINE void transpose(Floats* rows, std::integer_sequence<int, kLane...> lanes) {
  FXWELD_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kSize) continue;
    const Floats a = rows[i], b = rows[i + kSize];
    rows[i] = pick<(kLane & kSize ? kLanes + kLane - kSize : kLane)...>(a, b);
    rows[i + kSize] = pick<(kLane & kSize ? kLanes + kLane : kLane + kSize)...>(a, b);
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows, lanes);
}

// Reduces across the lanes, and leaves the result in every lane.
template <int kDistance = kLanes / 2, typename Combine, int... kLane>
C10_ALWAYS_INLINE Floats fold(Floats v, Combine combine, std::integer_sequence<int, kLane...> lanes) {
  v = combine(v, pick<(kLane ^ kDistance)...>(v, v));
  if constexpr (kDistance > 1) return fold<kDistance / 2>(v, combine, lanes);
  return v;
}

// exp(x) = power * (1 + fraction), for x from kUnderflow to 0. A NaN shows in the fraction.
struct Exponential {
  static constexpr float kUnderflow = -87.f;
  Floats power, fraction;

  // The polynomial's relative error is 1.3e-8, or with kApproximate 1.8e-5: far below a 16-bit step.
  template <bool kApproximate>
  static C10_ALWAYS_INLINE Exponential of(Floats x) {
    constexpr float kLog2e = 1.44269504f;
    // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    constexpr float kRounder = 12582912.f + 127.f;
    const Floats rounded = x * kLog2e + kRounder, f = x * kLog2e + (kRounder - rounded);
    Floats p;
    if constexpr (kApproximate) {
      p = ((0.00966637369f * f + 0.0558383427f) * f + 0.240223489f) * f + 0.693136726f;
    } else {
      p = (0.000154614475f * f + 0.00133908674f) * f + 0.00961805667f;
      p = ((p * f + 0.055503571f) * f + 0.240226509f) * f + 0.693147188f;
    }
    return {(Floats)((Words)rounded << 23), p * f};
  }
};

// Returns exp(x) for x <= 0, which is all that a softmax needs.
template <bool kApproximate = false>
C10_ALWAYS_INLINE Floats exp_nonpositive(Floats x) {
  const auto [power, fraction] = Exponential::of<kApproximate>(x);
  return x < Exponential::kUnderflow ? Floats{} : power * fraction + power;
}

// Computes tanh through exp(x) - 1, which stays precise near zero, where a large cap magnifies errors.
template <bool kApproximate = false>
C10_ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr uint32_t kSign = 0x80000000u;
  const Floats exponent = larger(2.f * (Floats)((Words)x | kSign), splat(Exponential::kUnderflow));
  const auto [power, fraction] = Exponential::of<kApproximate>(exponent);
  const Floats less_one = power * fraction + (power - 1.f);
  return (Floats)((Words)(less_one / (-2.f - less_one)) ^ ((Words)x & kSign));
}

}  // namespace fxweld

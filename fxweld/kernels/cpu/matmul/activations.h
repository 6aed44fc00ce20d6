// The activations of fxweld/activations.py. A name that is missing here is refused.
#pragma once

#include <string_view>

#include "matmul/matmul.h"
#include "runtime/vector_math.h"

namespace fxweld {

struct Activated {
  Vec value, derivative;
};

struct Activation {
  std::string_view name;
  Vec (*forward)(Vec);
  Activated (*backward)(Vec);
};

namespace activations {

// v * sigmoid(logit), where `steepness` is the logit's derivative.
inline Activated times_sigmoid(Vec v, Vec logit, Vec steepness) {
  const Vec one(1.f), share = one / (one + logit.neg().exp());
  return {v * share, at::vec::fmadd(v, share * (one - share) * steepness, share)};
}

inline Vec silu(Vec v) { return v / (Vec(1.f) + v.neg().exp()); }
inline Activated silu_backward(Vec v) { return times_sigmoid(v, v, Vec(1.f)); }

inline Vec gelu(Vec v) { return Vec(0.5f) * v * (Vec(1.f) + (v * Vec(float(M_SQRT1_2))).erf()); }
inline Activated gelu_backward(Vec v) {
  const Vec half(0.5f), share = half * (Vec(1.f) + (v * Vec(float(M_SQRT1_2))).erf());
  const Vec density = (half.neg() * (v * v)).exp() * Vec(float(M_SQRT1_2 * M_2_SQRTPI / 2));
  return {v * share, at::vec::fmadd(v, density, share)};
}

// (1 + tanh(t)) / 2 is sigmoid(2t).
constexpr float kTanhFactor = M_SQRT2 * M_2_SQRTPI, kCubic = 0.044715f;
inline Vec gelu_tanh(Vec v) {
  return v / (Vec(1.f) + (Vec(kTanhFactor) * (v + Vec(kCubic) * v * v * v)).neg().exp());
}
inline Activated gelu_tanh_backward(Vec v) {
  const Vec one(1.f), factor(kTanhFactor), square = v * v;
  return times_sigmoid(v, factor * v * (one + Vec(kCubic) * square), factor * (one + Vec(3 * kCubic) * square));
}

// `maximum` keeps a NaN, as eager's ReLU does.
inline Activated relu2_backward(Vec v) {
  const Vec positive = at::vec::maximum(v, Vec(0.f));
  return {positive * positive, positive + positive};
}
inline Vec relu2(Vec v) { return relu2_backward(v).value; }

inline constexpr Activation kTable[] = {
    {"silu", silu, silu_backward},
    {"gelu", gelu, gelu_backward},
    {"gelu_tanh", gelu_tanh, gelu_tanh_backward},
    {"relu2", relu2, relu2_backward},
};

}  // namespace activations
}  // namespace fxweld

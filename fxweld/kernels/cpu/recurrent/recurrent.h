// What the kernels of a recurrent layer's step offer to the bindings. Their files in ops/ define the results.
#pragma once

#include <array>
#include <optional>

#include "runtime/runtime.h"

namespace fxweld {

constexpr int64_t kMostSlots = 16, kMostDeltaWidth = 256;

// Up to three axes, with strides in elements. An absent one has no data.
struct Strided {
  void* data = nullptr;
  Dtype dtype = Dtype::Float32;
  std::array<int64_t, 3> size = {}, stride = {};

  template <typename T>
  T* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }
};

struct CausalConv {
  Strided x, x_gate, state, weight, bias, gate, out;
  bool silu;
};

struct GatedDelta {
  Strided query, key, value, g, beta, log_rate, g_bias, out;
  float* state;
  float scale;
  std::optional<float> eps;
  bool sigmoid;
};

void run(const CausalConv&);
void run(const GatedDelta&);

}  // namespace fxweld

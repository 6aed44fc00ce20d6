// What the kernels of a recurrent layer's step offer to the bindings. Their files in ops/ define the results.
#pragma once

#include <optional>

#include "runtime/runtime.h"

namespace fxweld {

constexpr int64_t kMostSlots = 16, kMostStateWidth = 256;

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

struct SelectiveUpdate {
  Strided x, dt, rate, b, c, out;
  float* state;
};

void run(const CausalConv&);
void run(const GatedDelta&);
void run(const SelectiveUpdate&);

}  // namespace fxweld

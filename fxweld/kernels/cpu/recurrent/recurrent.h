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
// Runs `tokens` steps. A token's query, key, value, g, beta and out lie `bytes` after those of the one before.
void scan(const GatedDelta& first, int64_t tokens, const std::array<int64_t, 6>& bytes);

}  // namespace fxweld

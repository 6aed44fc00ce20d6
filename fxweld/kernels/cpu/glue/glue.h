// What the kernels between a layer's matmuls offer to the bindings. ops/pointwise.py,
// ops/routing.py and ops/add_lora.py define the results.
#pragma once

#include <span>
#include <string_view>

#include "runtime/runtime.h"

namespace fxweld {

constexpr int64_t kMostOperands = 4, kMostSteps = 48, kMostRank = 256;

// Returns the row of this name in the table of pointwise.cpp, or null if there is none.
struct Function;
const Function* find_function(std::string_view name);

// With no function, it is a constant.
struct Step {
  const Function* function;
  int64_t first, second;
  float constant;
};

// Each tensor has all of Strided's axes, and an operand has a stride of 0 where it is broadcast.
struct Pointwise {
  Strided operands[kMostOperands], out;
  std::span<const Step> steps;
};

struct Route {
  Strided logits, weights, ids;
  bool normalize;
};

struct Dispatch {
  Strided x, ids, rows, offsets, sorted, order;
};

struct Combine {
  Strided rows, weights, out;
  std::span<const int64_t> places;  // each choice's row, or -1
};

struct Adapter {
  Matrix y, a, b, out;
  float scale;
  int64_t first;  // its first column of `low`
};

struct Lora {
  Dtype dtype;
  bool is_wide;  // a and b are fp32
  Matrix x, low;
  std::span<const Adapter> adapters;
};

void run(const Lora&);
void run(const Pointwise&);
void run(const Route&);
void run(const Dispatch&);
void run(const Combine&);

}  // namespace fxweld

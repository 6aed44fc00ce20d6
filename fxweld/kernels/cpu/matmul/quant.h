// Matmuls over quantized weights, in the layout of formats/quantized.py.
#pragma once

#include "matmul/matmul.h"

namespace fxweld {

// What the bindings need to know of an encoding. The table is made from encodings.h.
struct Encoding {
  std::string_view name;
  int bits;
  uint8_t flip;
  bool is_integer, pairs;
};
// Returns null if no encoding has this name.
const Encoding* find_encoding(std::string_view name);

// Staged rows pad K to a multiple of this: the 4-bit codes in the widest vector.
constexpr int64_t kQuantPadding = 128;
// This group_shift means one scale a row: the group exceeds every K that the bindings accept.
constexpr int kByChannel = 30;

// All three tables are row-major.
struct QuantLayer {
  Matrix codes, scales, zeros, bias;  // the last two may be absent
  const int32_t* order = nullptr;     // the column of x for each code (GPTQ's act order), or null
  const Encoding* encoding;
  Dtype scale_type;
  int group_shift;  // log2 of the group's size
  int64_t in_features;
  bool int8_x;  // whether x is quantized to int8 too
};

// Returns the floats of scratch that x needs when it is staged for one layer.
inline int64_t quant_staging_size(int64_t rows, int64_t in_features) {
  return (rows < kSmallM ? rows : kSmallM) * ((in_features + kQuantPadding - 1) / kQuantPadding) *
         kQuantPadding;
}

// Says whether both layers can read the same staged copy of x.
inline bool stage_alike(const QuantLayer& a, const QuantLayer& b) {
  const bool same_form = a.encoding->bits == b.encoding->bits && a.encoding->pairs == b.encoding->pairs;
  return same_form && a.order == b.order && a.int8_x == b.int8_x && a.group_shift == b.group_shift;
}

// Does what `project` does, for quantized layers that are staged alike.
void project_quantized(Dtype, const Matrix& x, std::span<const QuantLayer>, const Gating*,
                       float* staging, const Destination* outs);

// Writes the weight's rows from `first` on, with their columns in x's order.
void dequantize(Dtype, const QuantLayer&, int64_t first, const Matrix& out);

}  // namespace fxweld

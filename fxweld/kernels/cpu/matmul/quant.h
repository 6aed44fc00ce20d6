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
// Null if there is none of this name.
const Encoding* find_encoding(std::string_view name);

// Staged rows pad K to a multiple of this: the 4-bit codes in the widest vector.
constexpr int64_t kQuantPadding = 128;
// As a group's shift: one scale a row, for every K that the bindings accept.
constexpr int kByChannel = 30;

// All three tables are row-major.
struct QuantLayer {
  Matrix codes, scales, zeros, bias;  // the last two may be absent
  const int32_t* order = nullptr;     // the column of x that each code meets, if not its own
  const Encoding* encoding;
  Dtype scale_type;
  int group_shift;  // log2 of the group's size
  int64_t depth;
  bool rounds;  // x to int8
};

// Floats of scratch for one layer's view of x.
inline int64_t quant_staging_size(int64_t rows, int64_t depth) {
  return (rows < kBand ? rows : kBand) * ((depth + kQuantPadding - 1) / kQuantPadding) *
         kQuantPadding;
}

// Whether one staging of x serves both.
inline bool stage_alike(const QuantLayer& a, const QuantLayer& b) {
  const bool same_form = a.encoding->bits == b.encoding->bits && a.encoding->pairs == b.encoding->pairs;
  return same_form && a.order == b.order && a.rounds == b.rounds && a.group_shift == b.group_shift;
}

// As `project`, for layers that are staged alike.
void project_quantized(Dtype, const Matrix& x, std::span<const QuantLayer>, const Gating*,
                       float* staging, const Destination* outs);

// Writes the weight's rows from `first` on, with their columns in x's order.
void dequantize(Dtype, const QuantLayer&, int64_t first, const Matrix& out);

}  // namespace fxweld

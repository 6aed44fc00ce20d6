// Matmuls over quantized weights, in the layout of formats/quantized.py.
#pragma once

#include <array>

#include "matmul/matmul.h"

namespace fxweld {

// The values that the 16 codes of a table stand for, in multiples of `unit`.
struct Levels {
  std::array<float, 16> values;
  float unit = 1;  // only an encoding with blocks may have another
  int zero = 0;  // if the values are integers, this makes them all positive
};

enum class BlockScale { Int8, E8M0, E4M3 };

// A row of formats/encodings.py. The table is in encodings.h.
struct Encoding {
  std::string_view name;
  int bits;
  uint8_t flip = 0;  // is XOR-ed into each byte of the codes and the zero points
  bool is_integer = true, has_minimums = false;
  const Levels* levels = nullptr;
  int block = 0;  // the columns that share a one-byte scale, if it has such scales
  BlockScale block_scale = BlockScale::Int8;
};
// Returns null if no encoding has this name.
const Encoding* find_encoding(std::string_view name);

// Where each plane of a row of codes ends, in bytes. formats/planes.py describes them.
struct Planes {
  int64_t low, high, scales, minimums;

  Planes(const Encoding& e, int64_t columns) {
    const int64_t blocks = e.block ? (columns + e.block - 1) / e.block : 0;
    low = e.bits == 8 ? columns : (columns + 1) / 2;
    high = low + (columns + 31) / 32 * 4 * (e.bits % 4);
    scales = high + blocks, minimums = scales + e.has_minimums * blocks;
  }
};

// Staged rows pad K to a multiple of this: the 4-bit codes in the widest vector.
constexpr int64_t kQuantPadding = 128;
// This group_shift means one scale a row: the group exceeds every K that the bindings accept.
constexpr int kByChannel = 30;

// All three tables are row-major.
struct QuantLayer {
  Matrix codes, scales, zeros, bias;  // the last two may be absent; `zeros` may hold minimums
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
bool stage_alike(const QuantLayer&, const QuantLayer&);

// Does what `project` does, for quantized layers that are staged alike.
void project_quantized(Dtype, const Matrix& x, std::span<const QuantLayer>, const Gating*,
                       float* staging, const Destination* outs);

// Writes the weight's rows from `first` on, with their columns in x's order.
void dequantize(Dtype, const QuantLayer&, int64_t first, const Matrix& out);

}  // namespace fxweld

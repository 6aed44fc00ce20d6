// Reads a panel: kLanes rows of a quantized weight, transposed so that a lane is a row.
//
//     as they lie                   in registers
//     row 0   | w0 w1 w2 w3 |       w0 | row 0, row 1, ... |
//     row 1   | w0 w1 w2 w3 |  ->   w1 | row 0, row 1, ... |
//     ...     16 bytes              ...
//
// That costs a shuffle for each 32 nibbles, and spares the weight a layout of its own.
#pragma once

#include <bit>

#include "matmul/encodings.h"
#include "matmul/quant_staging.h"

namespace fxweld::quant {

// A panel's rows of one table. What lies past a row's end is arbitrary.
class PanelTable {
  const uint8_t* data;
  int64_t rows, length, readable, stride, fetched;

  C10_NOINLINE void copy(int64_t byte, uint8_t (&to)[kLanes][4 * kLanes]) const {
    std::memset(to, 0, sizeof to);
    const int64_t count = std::clamp<int64_t>(length - byte, 0, sizeof to[0]);
    for (int r = 0; r < std::min<int64_t>(rows, kLanes); ++r) std::memcpy(to[r], data + r * stride + byte, count);
  }

 public:
  PanelTable(const Matrix& m, int64_t first, int64_t size)
      : data(static_cast<const uint8_t*>(m.data) + first * m.row_stride * size),
        rows(m.rows - first),
        length(m.columns * size),
        readable(rows < kLanes ? 0 : (rows - kLanes) * m.row_stride * size + length),
        stride(m.row_stride * size),
        fetched(kLanes * stride) {}

  // Loads 4 or kLanes words of each row.
  template <int kWords>
  C10_ALWAYS_INLINE void load(int64_t byte, Words* words) const {
    const uint8_t* from = data + byte;
    int64_t step = stride;
    uint8_t padded[kLanes][4 * kLanes];
    if (C10_UNLIKELY(byte + 4 * kWords > readable)) copy(byte, padded), from = padded[0], step = sizeof padded[0];
    Floats runs[4][kWords / 4];
    FXWELD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kWords == 4) runs[i][0] = load_quads(from + i * step, 4 * step);
      if constexpr (kWords > 4) load_quads(from + i * step, 4 * step, runs[i]);
    }
    FXWELD_UNROLL
    for (int r = 0; r < kWords / 4; ++r) {
      transpose_quads({runs[0][r], runs[1][r], runs[2][r], runs[3][r]}, words + 4 * r, kEachLane);
    }
  }

  // Prefetches this many more bytes a row of the next panel, which follows this one in memory. Every
  // four rows are a sequential stream: one stream alone reads a fifth slower.
  C10_ALWAYS_INLINE void prefetch(int64_t bytes) {
    FXWELD_UNROLL
    for (int64_t i = 0; i < 4 * bytes; i += kCacheLine) {
      FXWELD_UNROLL
      for (int r = 0; r < kLanes; r += 4) fxweld::prefetch(data, fetched + i + r * stride);
    }
    fetched += 4 * bytes;
  }
};

// All that some blocks need beside their low bits. `zeros` holds zero points, or minimums.
struct Span {
  static constexpr int kColumns = 512, kMost = kColumns / 16;
  Floats scales[kMost + 1], zeros[kMost];
  Words high[kMost];
};

// One block of 32 columns of a panel. Where 16 columns share a scale, it has two of each.
struct Block {
  const Words *words, *high;
  const Floats *scales, *zeros;
};

class Panel {
  const QuantLayer& layer;
  const Encoding& encoding;
  const Planes planes;
  PanelTable codes, scales, zeros;

  static int64_t size_of(Dtype type) { return type == Dtype::Float32 ? 4 : 2; }
  void read_floats(const PanelTable&, int64_t first, int64_t count, Floats*) const;
  void read_blocks(int64_t byte, int64_t count, const Floats* groups, Floats*) const;
  void read(int64_t k, int64_t columns, Span&);

 public:
  Panel(const QuantLayer& layer, int64_t first)
      : layer(layer),
        encoding(*layer.encoding),
        planes(encoding, layer.in_features),
        codes(layer.codes, first, 1),
        scales(layer.scales, first, size_of(layer.scale_type)),
        zeros(layer.zeros, first, encoding.has_minimums ? size_of(layer.scale_type) : 1) {}

  // Calls visit(block) along the rows. With kUnrolled, the transposed words stay in registers.
  template <int kBits, bool kUnrolled = false, typename Visit>
  C10_ALWAYS_INLINE void walk(Visit visit) {
    constexpr int kBlockWords = kBits == 8 ? 8 : 4, kWords = std::max(kLanes, kBlockWords);
    constexpr int kBlocks = kWords / kBlockWords;
    const int64_t columns = layer.in_features;
    const int shift = encoding.block ? std::countr_zero(unsigned(encoding.block)) : layer.group_shift;
    Span span;
    for (int64_t k = 0; k < columns; k += Span::kColumns) {
      const int count = std::min<int64_t>(Span::kColumns, columns - k), blocks = ceil_div(count, kBlock);
      read(k, count, span);
      for (int first = 0; first < blocks; first += kBlocks) {
        Words words[kWords];
        FXWELD_UNROLL
        for (int w = 0; w < kWords; w += kLanes) {
          codes.load<kLanes>(4 * ((k / kBlock + first) * kBlockWords + w), words + w);
        }
        const auto step = [&](int i) __attribute__((always_inline)) {
          codes.prefetch(kBlock * kBits / 8);
          const int own = (first + i) * kBlock >> shift;
          visit(Block{words + i * kBlockWords, span.high + (first + i) * (kBits % 4), span.scales + own,
                      span.zeros + own});
        };
        if constexpr (kUnrolled) {
          FXWELD_UNROLL
          for (int i = 0; i < kBlocks; ++i) {
            if (!i || first + i < blocks) step(i);
          }
        } else {
          for (int i = 0; i < std::min(kBlocks, blocks - first); ++i) step(i);
        }
      }
    }
  }
};

// A panel's kernels. `multiply` writes a vector of sums for each row of the staged x.
struct PanelKernels {
  using Multiply = void (*)(const QuantLayer&, int64_t first, const void* x, int64_t rows, Floats* sums);
  Multiply multiply_exact, multiply_rounded, multiply_one_rounded;
  // Writes the panel's rows, as many as `out` has.
  void (*dequantize)(Dtype, const QuantLayer&, int64_t first, const Matrix& out);
};

// Only the kernels that the encoding needs are set.
const PanelKernels& panel_kernels(const Encoding&);

}  // namespace fxweld::quant

// Multiplies a panel by any number of rows of x.
//
//     words of a block              x, broadcast
//     w0 | row 0, row 1, ... |  .   | x0 x0 ... |
//     w1 | row 0, row 1, ... |  .   | x1 x1 ... |
//
// A lane is an output row, so nothing is summed across lanes, and a block's unpacked codes serve
// every row of x. With rounded x, a block's sum stays in integers and is scaled once.
#include "matmul/quant_panels.h"

#include "matmul/quant_one_row.h"

namespace fxweld::quant {
namespace {

// Calls convert(word, place in it, first index of its eight) for `count` bytes, and a few more.
template <typename Convert>
C10_ALWAYS_INLINE void read_bytes(const PanelTable& table, int64_t byte, int64_t count, Floats* out, Convert convert) {
  for (int64_t i = 0; i < count; i += 16) {
    Words words[4];
    table.load<4>(byte + i, words);
    FXWELD_UNROLL
    for (int j = 0; j < 16; ++j) out[i + j] = convert(words[j / 4], j % 4, i + j / 8 * 8);
  }
}

}  // namespace

void Panel::read_floats(const PanelTable& table, int64_t first, int64_t count, Floats* out) const {
  const int64_t size = size_of(layer.scale_type);
  for (int64_t i = 0; i < count; i += 16 / size) {
    Words words[4];
    table.load<4>(size * (first + i), words);
    if (layer.scale_type == Dtype::Float32) {
      std::memcpy(out + i, words, sizeof words);
    } else if (layer.scale_type == Dtype::BFloat16) {
      FXWELD_UNROLL
      for (int j = 0; j < 8; ++j) out[i + j] = (Floats)(j % 2 ? words[j / 2] & 0xffff0000u : words[j / 2] << 16);
    } else {
      FXWELD_UNROLL
      for (int j = 0; j < 8; ++j) {
        const HalfWords bits = __builtin_convertvector(words[j / 2] >> 16 * (j % 2), HalfWords);
        out[i + j] = unwrap(widen((const Half*)&bits));
      }
    }
  }
}

// Reads the one-byte scales or minimums of blocks, and multiplies them by those of their groups.
void Panel::read_blocks(int64_t byte, int64_t count, const Floats* groups, Floats* out) const {
  const int shift = layer.group_shift - std::countr_zero(unsigned(encoding.block));
  const auto read = [&](auto decode) __attribute__((always_inline)) {
    read_bytes(codes, byte, count, out, [&](Words w, int p, int64_t i) { return decode(w, p) * groups[i >> shift]; });
  };
  if (encoding.block_scale == BlockScale::Int8) {
    read([](Words w, int p) { return to_floats((Ints)(w << (24 - 8 * p)) >> 24); });
  } else if (encoding.block_scale == BlockScale::E4M3) {
    read([](Words w, int p) { return Fp8::decode(w, p, Floats{}); });
  } else {
    read([](Words w, int p) {
      // The first code is a subnormal, and the last is NaN.
      const Words e = w >> 8 * p & 255;
      return (Floats)(e << 23 | ((Words)((e + 1 & 255) < 2) & 0x400000));
    });
  }
}

void Panel::read(int64_t k, int64_t columns, Span& span) {
  const int64_t group = k >> layer.group_shift, groups = ((columns - 1) >> layer.group_shift) + 1;
  const int64_t count = encoding.block ? ceil_div(columns, encoding.block) : groups;
  const Levels* const levels = encoding.levels;
  const auto read_table = [&](PanelTable& table, int64_t plane, Floats* out) {
    table.prefetch(size_of(layer.scale_type) * groups);
    if (!encoding.block) return read_floats(table, group, groups, out);
    Floats of_groups[8];
    read_floats(table, group, groups, of_groups);
    for (int64_t i = 0; levels && i < groups; ++i) of_groups[i] *= levels->unit;
    codes.prefetch(count);
    read_blocks(plane + k / encoding.block, count, of_groups, out);
  };
  read_table(scales, planes.high, span.scales);
  // The last block's second half may lie past the row, where a scale could be NaN.
  span.scales[count] = Floats{};
  const int middle = levels ? levels->zero : 1 << (encoding.bits - 1), bias = middle == 128 ? kByteBias : 0;
  if (encoding.has_minimums) {
    read_table(zeros, planes.scales, span.zeros);
  } else if (layer.zeros.data) {
    zeros.prefetch(groups);
    const uint32_t flip = encoding.flip * 0x01010101u;
    read_bytes(zeros, group, count, span.zeros, [&](Words w, int p, int64_t) {
      return to_floats((Ints)((w ^ flip) >> 8 * p & 255) - bias);
    });
  } else if (!k) {
    std::fill_n(span.zeros, count + count % 2, splat(middle - bias));
  }
  const int extra = encoding.bits % 4;
  for (int64_t i = 0; i < ceil_div(columns, kBlock) * extra; i += 4) {
    codes.load<4>(planes.low + 4 * (k / kBlock * extra + i), span.high + i);
  }
}

namespace {

// What a kernel must know of an encoding when it is compiled.
struct Form {
  int bits;
  bool has_levels, has_minimums;
  int dot_bits = 0;  // of a code or its level, as an unsigned integer
  bool has_halves = false;
  int sums = 1;  // that a row of x keeps, and adds its blocks to in turn
};

// Returns the codes of the even or the odd columns of a word of nibbles, a byte each.
template <int kBits>
C10_ALWAYS_INLINE Words bytes_of(const Block& block, int i) {
  constexpr int kExtra = kBits - 4;
  const Words low = block.words[i / 2] >> 4 * (i % 2) & 0x0f0f0f0fu;
  if constexpr (!kExtra) return low;
  const Words high = block.high[i * kExtra / 8];
  const int shift = i * kExtra % 8 - 4;
  return low | ((shift < 0 ? high << -shift : high >> shift) & ((1u << kExtra) - 1) * 0x10101010u);
}

template <Form kForm, bool kOneRow>
void multiply_rounded(const QuantLayer& layer, int64_t first, const void* staged, int64_t rows, Floats* results) {
  constexpr int kParts = kForm.has_halves ? 2 : 1;
  const uint8_t bias = kForm.dot_bits == 8 ? kByteBias : 0;
  const Words flip = Words{} + (layer.encoding->flip ^ bias) * 0x01010101u;
  uint8_t table[16];
  if constexpr (kForm.has_levels) {
    const Levels& levels = *layer.encoding->levels;
    for (int i = 0; i < 16; ++i) table[i] = int(levels.values[i]) + levels.zero - bias;
  }
  const auto* x = static_cast<const RoundedBlock*>(staged);
  if (kOneRow) rows = 1;
  Floats all[kForm.sums][kOneRow ? 1 : kSmallM];
  for (auto& sums : all) std::fill_n(sums, rows, Floats{});
  unsigned turn = 0;
  Panel(layer, first).walk<kForm.bits, kOneRow>([&](const Block& block) __attribute__((always_inline)) {
    Words codes[8];
    FXWELD_UNROLL
    for (int i = 0; i < 8; ++i) {
      if constexpr (kForm.bits == 8) codes[i] = block.words[i] ^ flip;
      if constexpr (kForm.bits < 8) codes[i] = bytes_of<kForm.bits>(block, i);
      if constexpr (kForm.has_levels) codes[i] = look_up_bytes(table, codes[i]);
    }
    const Floats scales[] = {block.scales[0], block.scales[kParts - 1]};
    const Floats zeros[] = {block.zeros[0], block.zeros[kParts - 1]};
    Floats* const sums = all[turn++ % kForm.sums];
    for (int64_t m = 0; m < rows; ++m, ++x) {
      Floats sum = sums[m];
      FXWELD_UNROLL
      for (int p = 0; p < kParts; ++p) {
        const Floats whole = to_floats(dot<kForm.dot_bits, 8 / kParts>(codes + 4 * p, x->words + 4 * p));
        const float x_sum = kParts == 1 ? x->whole : x->halves[p];
        sum = add_block<kForm.has_minimums>(sum, whole, scales[p], zeros[p], x->scale, x_sum);
      }
      sums[m] = sum;
    }
  });
  for (int64_t m = 0; m < rows; ++m) {
    results[m] = all[0][m];
    if constexpr (kForm.sums > 1) results[m] += all[1][m];
    if constexpr (kForm.sums > 2) results[m] += all[2][m] + all[3][m];
  }
}

// Gives the weights of a block's word, and returns the factor that they still lack.
template <Form kForm>
C10_ALWAYS_INLINE Floats decode(const Encoding& encoding, const Block& block, int word, Floats (&weights)[8]) {
  const int part = encoding.block == 16 ? word / 2 : 0;
  const Floats scale = block.scales[part], zero = block.zeros[part];
  FXWELD_UNROLL
  for (int p = 0; p < 8; ++p) {
    if constexpr (kForm.has_levels) {
      weights[p] = look_up(encoding.levels->values.data(), block.words[word] >> 4 * p);
    } else {
      const Floats code = to_floats((Ints)(bytes_of<kForm.bits>(block, 2 * word + p % 2) >> 8 * (p / 2) & 255));
      weights[p] = kForm.has_minimums ? code * scale - zero : code - zero;
    }
  }
  return kForm.has_minimums ? splat(1) : scale;
}

template <Form kForm>
void multiply_exact(const QuantLayer& layer, int64_t first, const void* staged, int64_t rows, Floats* sums) {
  const auto* x = static_cast<const ExactBlock*>(staged);
  std::fill_n(sums, rows, Floats{});
  Panel(layer, first).walk<kForm.bits>([&](const Block& block) __attribute__((always_inline)) {
    FXWELD_UNROLL
    for (int word = 0; word < 4; ++word) {
      Floats weights[8];
      const Floats scale = decode<kForm>(*layer.encoding, block, word, weights);
      for (int64_t m = 0; m < rows; ++m) {
        const float* values = x[m].values + 8 * word;
        Floats sum = pinned(weights[0] * values[0]);
        FXWELD_UNROLL
        for (int p = 1; p < 8; ++p) sum += weights[p] * values[p];
        sums[m] += sum * scale;
      }
    }
    x += rows;
  });
}

// Writes a block's weights, a vector for each column, to the rows of `out`.
C10_NOINLINE void write_block(Dtype dtype, const int32_t* order, int64_t k, Floats (&weights)[kBlock],
                              const Matrix& out) {
  for (int i = 0; i < kBlock && k + i < out.columns; i += kLanes) {
    transpose(weights + i, kEachLane);
    const int64_t count = std::min<int64_t>(kLanes, out.columns - k - i);
    with_type(dtype, [&]<typename T>(T) {
      for (int64_t r = 0; r < out.rows; ++r) {
        T own[kLanes];
        narrow(Vec::loadu(&weights[i + r]), order ? own : out.at<T>(r, k + i), count);
        for (int64_t j = 0; order && j < count; ++j) *out.at<T>(r, order[k + i + j]) = own[j];
      }
    });
  }
}

template <Form kForm>
void dequantize(Dtype dtype, const QuantLayer& layer, int64_t first, const Matrix& out) {
  int64_t k = 0;
  Panel(layer, first).walk<kForm.bits>([&](const Block& block) __attribute__((always_inline)) {
    Floats weights[kBlock];
    for (int word = 0; word < 4; ++word) {
      Floats some[8];
      const Floats scale = decode<kForm>(*layer.encoding, block, word, some);
      FXWELD_UNROLL
      for (int p = 0; p < 8; ++p) weights[8 * word + p] = some[p] * scale;
    }
    write_block(dtype, layer.order, k, weights, out);
    k += kBlock;
  });
}

template <size_t kRow>
constexpr PanelKernels kernels_for() {
  constexpr const Encoding& e = kEncodings[kRow];
  PanelKernels kernels{};
  if constexpr (!is_plain(e)) {
    constexpr Form kForm{e.bits, e.levels != nullptr, e.has_minimums};
    kernels.multiply_exact = multiply_exact<kForm>, kernels.dequantize = dequantize<kForm>;
  }
  if constexpr (e.is_integer) {
    constexpr int kDotBits = e.levels ? std::bit_width(unsigned(e.levels->zero)) : e.bits;
    constexpr Form kForm{e.bits, e.levels != nullptr, e.has_minimums, kDotBits, e.block == 16,
                         has_one_row_kernel(e) ? kQuads : 1};
    kernels.multiply_rounded = multiply_rounded<kForm, false>;
    if constexpr (has_one_row_kernel(e)) {
      kernels.multiply_one_rounded = [](const QuantLayer& layer, int64_t first, const void* x, int64_t, Floats* sums) {
        multiply_one_row<kEncodings[kRow].has_minimums, kEncodings[kRow].block != 0>(
            layer, first, static_cast<const RoundedStep*>(x), reinterpret_cast<float*>(sums), kEachLane);
      };
    } else {
      kernels.multiply_one_rounded = multiply_rounded<kForm, true>;
    }
  }
  return kernels;
}

template <size_t... kRow>
constexpr auto table_of(std::index_sequence<kRow...>) {
  return std::array{kernels_for<kRow>()...};
}

constexpr auto kKernels = table_of(std::make_index_sequence<std::size(kEncodings)>());

}  // namespace

const PanelKernels& panel_kernels(const Encoding& encoding) { return kKernels[&encoding - kEncodings]; }

}  // namespace fxweld::quant

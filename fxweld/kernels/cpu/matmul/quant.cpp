// Cuts a quantized matmul into passes over the codes, and shares each among the threads.
#include "matmul/epilogue.h"
#include "matmul/quant_one_row.h"
#include "matmul/quant_panels.h"
#include "matmul/quant_tiles.h"
#include "runtime/sharing.h"

namespace fxweld {
namespace quant {
namespace {

// Fewer multiply-adds than this do not repay waking a thread.
constexpr int64_t kGrain = 65536;
// The same holds for fewer blocks of x to stage.
constexpr int64_t kStagingGrain = 256;
// Threads share the output columns in units of this many.
constexpr int64_t kUnit = kStreams * kRun;

bool takes_panels(const QuantLayer& layer) { return layer.int8_x || !is_plain(*layer.encoding); }

// Calls body(E{}) with the type that reads these plain codes.
template <typename Body>
auto with_codes(const Encoding& e, Body body) {
  return !e.is_integer ? body(Fp8{}) : e.bits == 4 ? body(Unsigned<4>{}) : body(Unsigned<8>{});
}

template <typename T, typename E>
void dequantize_row(const QuantLayer& layer, int64_t row, T* out) {
  using S = Step<E>;
  const int64_t rows[] = {row}, in_features = layer.in_features;
  const auto write = [&](int64_t k, const S(&step)[1]) __attribute__((always_inline)) {
    Floats values[S::kParts];
    FXWELD_UNROLL
    for (int p = 0; p < S::kParts; ++p) values[p] = step[0].part(p) * step[0].scales;
    zip(values, kEachLane);
    T own[S::kSize];
    const bool in_place = !layer.order && k + S::kSize <= in_features;
    FXWELD_UNROLL
    for (int p = 0; p < S::kParts; ++p) {
      narrow(Vec::loadu(&values[p]), (in_place ? out + k : own) + p * kLanes, kLanes);
    }
    for (int64_t i = k; !in_place && i < std::min(in_features, k + S::kSize); ++i) {
      out[layer.order ? layer.order[i] : i] = own[i - k];
    }
  };
  Reader<E>(layer).template walk<false>(rows, write);
}

// Computes kRun output columns for each stream s, starting at column first[s].
template <typename T>
void multiply_runs(const Pass& pass, const QuantLayer* layers, const float* staged,
                   const int64_t (&first)[kStreams]) {
  const int64_t rows = pass.x.rows, blocks = ceil_div(rows, kMostRows);
  const auto count = [&](int s) { return std::min<int64_t>(kRun, pass.out.columns - first[s]); };
  alignas(kCacheLine) RunSums sums[2];
  for (int i = 0; i < pass.layer_count(); ++i) {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t m = block * rows / blocks, size = (block + 1) * rows / blocks - m;
      const float* x = staged + m * quant_staging_size(1, pass.x.columns);
      const auto multiply = with_codes(*layers[i].encoding, [&]<typename E>(E) { return tile_in<E>(kFormOf<T>, size); });
      multiply(layers[i], first, count(0), x, sums[i][0][m]);
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    const float* const run[2] = {sums[0][s][0], sums[1][s][0]};
    finish<T>(pass, run, kRun, first[s], count(s));
  }
}

// Computes kUnit output columns from `begin` on.
template <typename T>
void multiply_panels(const Pass& pass, const QuantLayer* layers, const float* staged, int64_t begin) {
  const int64_t rows = pass.x.rows, end = std::min(begin + kUnit, pass.out.columns);
  Floats sums[2][kSmallM];
  for (int64_t first = begin; first < end; first += kLanes) {
    for (int i = 0; i < pass.layer_count(); ++i) {
      const PanelKernels& own = panel_kernels(*layers[i].encoding);
      const auto rounded = rows == 1 ? own.multiply_one_rounded : own.multiply_rounded;
      (layers[i].int8_x ? rounded : own.multiply_exact)(layers[i], first, staged, rows, sums[i]);
    }
    const float* const panel[2] = {(const float*)sums[0], (const float*)sums[1]};
    finish<T>(pass, panel, kLanes, first, std::min<int64_t>(kLanes, end - first));
  }
}

template <typename T>
void project(const Passes& passes, const QuantLayer* layers, float* staging) {
  const Matrix& x = passes.each[0].x;
  const QuantLayer& layer = layers[0];
  const bool in_panels = takes_panels(layer);
  if (x.rows == 1 && layer.int8_x && has_one_row_kernel(*layer.encoding)) {
    stage_one_row<T>(x, layer, reinterpret_cast<RoundedStep*>(staging));
  } else if (in_panels) {
    parallel_for(ceil_div(x.columns, kBlock), ceil_div(kStagingGrain, x.rows), [&](int64_t begin, int64_t end) {
      layer.int8_x ? stage_blocks<T>(x, layer, begin, end, reinterpret_cast<RoundedBlock*>(staging))
                   : stage_blocks<T>(x, layer, begin, end, reinterpret_cast<ExactBlock*>(staging));
    });
  } else {
    (layer.encoding->bits == 4 ? stage<T, 8> : stage<T, 4>)(x, layer, staging);
  }
  work_stealing_for(passes.units(), ceil_div(kGrain, kUnit * x.rows * (x.columns + 1)), [&](int64_t unit) {
    int i = 0;
    while (unit >= passes.starts[i + 1]) ++i;
    const int64_t own = unit - passes.starts[i], units = passes.starts[i + 1] - passes.starts[i];
    if (in_panels) return multiply_panels<T>(passes.each[i], layers + i, staging, own * kUnit);
    multiply_runs<T>(passes.each[i], layers + i, staging, {own * kRun, (units + own) * kRun});
  });
}

}  // namespace
}  // namespace quant

const Encoding* find_encoding(std::string_view name) {
  const auto found = std::ranges::find(quant::kEncodings, name, &Encoding::name);
  return found == std::end(quant::kEncodings) ? nullptr : found;
}

bool stage_alike(const QuantLayer& a, const QuantLayer& b) {
  const auto form = [](const QuantLayer& each) {
    const Encoding& e = *each.encoding;
    return std::tuple(each.order, each.int8_x, quant::takes_panels(each), quant::has_one_row_kernel(e), e.bits / 8);
  };
  return form(a) == form(b);
}

void project_quantized(Dtype dtype, const Matrix& x, std::span<const QuantLayer> layers,
                       const Gating* gating, float* staging, const Destination* outs) {
  Layer biases[3];
  for (size_t i = 0; i < layers.size(); ++i) biases[i].bias = layers[i].bias;
  with_type(dtype, [&]<typename T>(T) {
    for (int64_t first = 0; first < x.rows; first += kSmallM) {
      const auto passes = Passes::of<T>(x, first, {biases, layers.size()}, gating, outs, quant::kUnit);
      quant::project<T>(passes, layers.data(), staging);
    }
  });
}

void dequantize(Dtype dtype, const QuantLayer& layer, int64_t first, const Matrix& out) {
  const int64_t grain = ceil_div(quant::kGrain, kLanes * (out.columns + 1));
  parallel_for(ceil_div(out.rows, kLanes), grain, [&](int64_t begin, int64_t end) {
    with_type(dtype, [&]<typename T>(T) {
      for (int64_t n = begin * kLanes; n < std::min(end * kLanes, out.rows); n += kLanes) {
        const Matrix rows{out.at<T>(n, 0), std::min<int64_t>(kLanes, out.rows - n), out.columns, out.row_stride};
        if (!quant::is_plain(*layer.encoding)) {
          quant::panel_kernels(*layer.encoding).dequantize(dtype, layer, first + n, rows);
          continue;
        }
        const auto write = quant::with_codes(*layer.encoding, []<typename E>(E) { return &quant::dequantize_row<T, E>; });
        for (int64_t r = 0; r < rows.rows; ++r) write(layer, first + n + r, rows.at<T>(r, 0));
      }
    });
  });
}

}  // namespace fxweld

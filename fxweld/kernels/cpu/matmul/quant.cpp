// Cuts a quantized matmul into passes over the codes, and shares each among the threads.
#include "matmul/epilogue.h"
#include "matmul/quant_tiles.h"
#include "runtime/sharing.h"

namespace fxweld {
namespace quant {
namespace {

// Fewer multiply-adds than this do not repay waking a thread.
constexpr int64_t kGrain = 65536;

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
  Reader<E>(layer).template walk<false>(rows, write, [](auto...) {});
}

// An encoding, with the kernels that multiply by it and dequantize it.
struct Row : Encoding {
  decltype(&tile_in<Fp8>) tile_for;
  template <typename T>
  using Dequantize = void (*)(const QuantLayer&, int64_t, T*);
  std::tuple<Dequantize<float>, Dequantize<Half>, Dequantize<BFloat16>> dequantize;
};

template <typename E, typename K = typename E::Kernels>
constexpr Row row_of(E) {
  return {{E::kName, E::kBits, E::kFlip, E::kIsInteger, E::kPairs},
          tile_in<K>,
          {dequantize_row<float, K>, dequantize_row<Half, K>, dequantize_row<BFloat16, K>}};
}

constexpr auto kTable = std::apply([](auto... each) { return std::array{row_of(each)...}; }, Encodings{});

const Row& row_for(const QuantLayer& layer) { return *static_cast<const Row*>(layer.encoding); }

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
      const auto multiply = row_for(layers[i]).tile_for(form_of<T>(layers[i]), size);
      multiply(layers[i], first, count(0), x, sums[i][0][m]);
    }
  }
  for (int s = 0; s < kStreams; ++s) {
    const float* const run[2] = {sums[0][s][0], sums[1][s][0]};
    finish<T>(pass, run, kRun, first[s], count(s));
  }
}

template <typename T>
void project(const Passes& passes, const QuantLayer* layers, float* staging) {
  const Matrix& x = passes.each[0].x;
  (layers[0].encoding->bits == 4 ? stage<T, 8> : stage<T, 4>)(x, layers[0], staging);
  const int64_t unit_work = kStreams * kRun * x.rows * (x.columns + 1);
  work_stealing_for(passes.units(), ceil_div(kGrain, unit_work), [&](int64_t unit) {
    int i = 0;
    while (unit >= passes.starts[i + 1]) ++i;
    const int64_t own = unit - passes.starts[i], units = passes.starts[i + 1] - passes.starts[i];
    multiply_runs<T>(passes.each[i], layers + i, staging, {own * kRun, (units + own) * kRun});
  });
}

}  // namespace
}  // namespace quant

const Encoding* find_encoding(std::string_view name) {
  const auto found = std::ranges::find(quant::kTable, name, &Encoding::name);
  return found == quant::kTable.end() ? nullptr : &*found;
}

void project_quantized(Dtype dtype, const Matrix& x, std::span<const QuantLayer> layers,
                       const Gating* gating, float* staging, const Destination* outs) {
  Layer biases[3];
  for (size_t i = 0; i < layers.size(); ++i) biases[i].bias = layers[i].bias;
  with_type(dtype, [&]<typename T>(T) {
    for (int64_t first = 0; first < x.rows; first += kSmallM) {
      const auto passes = Passes::of<T>(x, first, {biases, layers.size()}, gating, outs,
                                        quant::kStreams * quant::kRun);
      quant::project<T>(passes, layers.data(), staging);
    }
  });
}

void dequantize(Dtype dtype, const QuantLayer& layer, int64_t first, const Matrix& out) {
  with_type(dtype, [&]<typename T>(T) {
    const auto row = std::get<quant::Row::Dequantize<T>>(quant::row_for(layer).dequantize);
    parallel_for(out.rows, ceil_div(quant::kGrain, out.columns + 1), [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) row(layer, first + n, out.at<T>(n, 0));
    });
  });
}

}  // namespace fxweld

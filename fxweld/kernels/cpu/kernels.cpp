// Cuts each job into passes over the weights, and each pass into one share a thread.
#include "kernels.h"

#include "column_major.h"
#include "packed.h"
#include "row_major.h"

namespace fxweld {
namespace {

// Output columns are shared out in whole units, which are whole vectors on every processor.
constexpr int64_t kColumnUnit = 16;
// Less work than this, in multiply-adds or in gated elements, does not repay waking a thread.
constexpr int64_t kMatmulGrain = 16384;
constexpr int64_t kGatingGrain = 4096;

template <typename T, typename Stage, typename Stream>
void run(const Pass& whole, float* staging, Stage stage, Stream stream) {
  const int64_t columns = whole.out.columns;
  for (int64_t first = 0; first < whole.x.rows; first += kBand) {
    Pass pass = whole;
    pass.x = band_of<T>(whole.x, first);
    pass.out = band_of<T>(whole.out, first);
    stage(pass.x, staging);
    const int64_t unit_work = kColumnUnit * pass.x.rows * std::max<int64_t>(pass.x.columns, 1);
    parallel_for(ceil_div(columns, kColumnUnit), ceil_div(kMatmulGrain, unit_work),
                 [&](int64_t begin, int64_t end) {
                   stream(pass, staging, begin * kColumnUnit, std::min(columns, end * kColumnUnit));
                 });
  }
}

void run(Dtype dtype, const Pass& pass, float* staging) {
  with_type(dtype, [&]<typename T>(T) {
    if (pass.layers[0].weight.row_major() && pass.layers[1].weight.row_major()) {
      run<T>(pass, staging, row_major::stage<T>, row_major::stream<T>);
    } else {
      run<T>(pass, staging, column_major::stage<T>, column_major::stream<T>);
    }
  });
}

}  // namespace

void project(Dtype dtype, const Matrix& x, const Layer& layer, float* staging, const Matrix& out) {
  run(dtype, Pass{x, {layer, Layer{}}, nullptr, out}, staging);
}

void project_packed(Dtype dtype, const Matrix& x, const Layer& layer, float* staging,
                    const Matrix& out) {
  with_type(dtype, [&]<typename T>(T) {
    run<T>(Pass{x, {layer, Layer{}}, nullptr, out}, staging, packed::stage<T>, packed::stream<T>);
  });
}

int vector_lanes() { return kLanes; }

void project_gated(Dtype dtype, const Matrix& x, const Layer& gate, const Layer& up,
                   const Gating& gating, float* staging, const Matrix& out) {
  run(dtype, Pass{x, {gate, up}, &gating, out}, staging);
}

void apply_gating(Dtype dtype, const Gating& gating, const void* gate, const void* up, void* hidden,
                  int64_t count) {
  with_type(dtype, [&]<typename T>(T) {
    parallel_for(count, kGatingGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, end - i);
        const Vec gates = widen(static_cast<const T*>(gate) + i, lanes);
        const Vec ups = widen(static_cast<const T*>(up) + i, lanes);
        narrow(apply(gating, gates, ups), static_cast<T*>(hidden) + i, lanes);
      }
    });
  });
}

}  // namespace fxweld

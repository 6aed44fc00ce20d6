// Splits a dense matmul into passes over the weights, and each pass evenly among the threads.
#include "matmul/matmul.h"

#include "matmul/column_major.h"
#include "matmul/norm.h"
#include "matmul/packed.h"
#include "matmul/row_major.h"

namespace fxweld {
namespace {

// Output columns are shared out in whole units, which are whole vectors on every processor.
constexpr int64_t kColumnUnit = 16;
// Less work than this, in multiply-adds or in gated elements, does not repay waking a thread.
constexpr int64_t kMatmulGrain = 16384;
constexpr int64_t kGatingGrain = 4096;

template <typename T, typename Stage, typename Gemv>
void run(const Matrix& x, std::span<const Layer> layers, const Gating* gating, float* staging,
         const Destination* outs, Stage stage, Gemv gemv) {
  for (int64_t first = 0; first < x.rows; first += kSmallM) {
    const auto passes = Passes::of<T>(x, first, layers, gating, outs, kColumnUnit);
    const Matrix& x_rows = passes.each[0].x;
    stage(x_rows, staging);
    const int64_t unit_work = kColumnUnit * x_rows.rows * std::max<int64_t>(x_rows.columns, 1);
    parallel_for(passes.units(), ceil_div(kMatmulGrain, unit_work), [&](int64_t begin, int64_t end) {
      for (int i = 0; i < passes.count; ++i) {
        const auto column = [&](int64_t unit) {
          return std::clamp<int64_t>((unit - passes.starts[i]) * kColumnUnit, 0, outs[i].columns);
        };
        if (column(begin) < column(end)) gemv(passes.each[i], staging, column(begin), column(end));
      }
    });
  }
}

void for_each_row(const Matrix& matrix, const std::function<void(int64_t)>& body) {
  parallel_for(matrix.rows, ceil_div(kGatingGrain, matrix.columns + 1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace

void project(Dtype dtype, const Matrix& x, std::span<const Layer> layers, const Gating* gating,
             float* staging, const Destination* outs) {
  with_type(dtype, [&]<typename T>(T) {
    if (std::ranges::all_of(layers, [](const Layer& layer) { return layer.weight.row_major(); })) {
      run<T>(x, layers, gating, staging, outs, row_major::stage<T>, row_major::gemv<T>);
    } else {
      run<T>(x, layers, gating, staging, outs, column_major::stage<T>, column_major::gemv<T>);
    }
  });
}

void project_packed(Dtype dtype, const Matrix& x, std::span<const Layer> layers, float* staging,
                    const Destination* outs) {
  with_type(dtype, [&]<typename T>(T) {
    run<T>(x, layers, nullptr, staging, outs, packed::stage<T>, packed::gemv<T>);
  });
}

const Activation* find_activation(std::string_view name) {
  const auto found = std::ranges::find(activations::kTable, name, &Activation::name);
  return found == std::end(activations::kTable) ? nullptr : found;
}

int vector_lanes() { return kLanes; }

void normalize(Dtype dtype, const Matrix& x, const Norm& norm, const Matrix& out) {
  with_type(dtype, [&]<typename T>(T) {
    for_each_row(x, [&](int64_t row) {
      NormedRow<T>(x.at<T>(row, 0), x.columns, x.column_stride, norm).write(out.at<T>(row, 0));
    });
  });
}

void apply_epilogue(Dtype dtype, const Destination& out) {
  if (out.epilogue.is_empty()) return;
  with_type(dtype, [&]<typename T>(T) {
    for_each_row(out, [&](int64_t row) {
      for (int64_t n = 0; n < out.columns; n += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, out.columns - n);
        T* values = out.at<T>(row, n);
        narrow(apply<T>(out.epilogue, widen(values, lanes), row, n, lanes), values, lanes);
      }
    });
  });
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

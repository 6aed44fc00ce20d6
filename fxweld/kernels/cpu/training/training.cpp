// Shares the steps of the chunked ops out among the threads.
#include "training/training.h"

#include <atomic>

#include "matmul/epilogue.h"
#include "matmul/norm.h"
#include "training/losses.h"
#include "training/gemm.h"

namespace fxweld {
namespace {

// Fewer elements than this do not repay waking a thread.
constexpr int64_t kGrain = 4096;

Vec clamp_backward(const AffineClamp& clamp, bool flat_corners, Vec v, Vec gradient) {
  v = at::vec::fmadd(v, Vec(clamp.scale), Vec(clamp.shift));
  const Vec low(clamp.low), high(clamp.high);
  const Vec flat = flat_corners ? (v <= low) | (v >= high) : (v < low) | (v > high);
  return Vec::blendv(gradient * Vec(clamp.scale), Vec(0.f), flat);
}

template <typename T, typename Body>
void for_each_row(const Matrix& chunk, Body body) {
  parallel_for(chunk.rows, ceil_div(kGrain, chunk.columns + 1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row, chunk.at<T>(row, 0));
  });
}

}  // namespace

void multiply(Dtype dtype, const Matrix& a, const Matrix& b, const Sums& addend, const Sums& out,
              std::span<float> workspace) {
  if (!out.rows || !out.columns) return;
  const int64_t threads = std::min(thread_count(), std::ssize(workspace) / kProductWorkspace);
  const matmul::Grid grid(out.rows, out.columns, threads);
  const int64_t blocks = grid.down * grid.across, workers = std::min(threads, blocks);
  const auto run =
      dtype == Dtype::BFloat16 ? matmul::multiply_block<BFloat16> : matmul::multiply_block<Half>;
  std::atomic<int64_t> next = 0;
  parallel_for(workers, 1, [&](int64_t worker, int64_t) {
    for (int64_t block; (block = next++) < blocks;) {
      run(a, b, addend, out, grid, block, &workspace[worker * kProductWorkspace]);
    }
  });
}

void gate_backward(Dtype dtype, const Gating& gating, const GatingGradients& arrays, int64_t count) {
  with_type(dtype, [&]<typename T>(T) {
    parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; i += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, end - i);
        const auto load = [&](const void* from) { return widen((const T*)from + i, lanes); };
        const Vec gate = load(arrays.gate), up = load(arrays.up), d_hidden = load(arrays.hidden);
        const Vec v = apply(gating.gate_clamp, gate), factor = apply(gating.up_clamp, up);
        const auto [activated, derivative] = gating.activation->backward(v);
        const Vec d_v = d_hidden * factor * derivative;
        const bool flat = arrays.flat_corners;
        narrow(clamp_backward(gating.gate_clamp, flat, gate, d_v), (T*)arrays.d_gate + i, lanes);
        narrow(clamp_backward(gating.up_clamp, flat, up, d_hidden * activated), (T*)arrays.d_up + i, lanes);
        narrow(activated * factor, (T*)arrays.hidden + i, lanes);
      }
    });
  });
}

void norm_backward(Dtype dtype, const Matrix& x, const Norm& norm, const Matrix& grad, const Matrix& out) {
  with_type(dtype, [&]<typename T>(T) {
    for_each_row<T>(x, [&](int64_t row, const T* values) {
      NormedRow<T>(values, x.columns, x.column_stride, norm)
          .write_gradient(grad.at<T>(row, 0), grad.column_stride, out.at<T>(row, 0));
    });
  });
}

void add_to_losses(Dtype dtype, const Logits& logits, bool is_last, float* statistics,
                   float* losses) {
  with_type(dtype, [&]<typename T>(T) {
    for_each_row<T>(logits.chunk, [&](int64_t row, const T* values) {
      losses::add(logits, values, logits.targets[row], is_last, statistics + 2 * row, losses[row]);
    });
  });
}

void differentiate_losses(Dtype dtype, const Logits& logits, const float* statistics,
                          const Matrix& d_losses) {
  with_type(dtype, [&]<typename T>(T) {
    for_each_row<T>(logits.chunk, [&](int64_t row, T* values) {
      losses::differentiate(logits, values, logits.targets[row], statistics + 2 * row,
                            *d_losses.at<float>(0, row));
    });
  });
}

}  // namespace fxweld

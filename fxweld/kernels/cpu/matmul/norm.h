// RMSNorm and LayerNorm of one row, in fp32.
#pragma once

#include "matmul/matmul.h"
#include "runtime/vector_math.h"

namespace fxweld {

template <typename T>
class NormedRow {
  const T* values;
  const int64_t size, stride;
  const Norm& norm;
  float mean = 0, factor = 1;

  // Loads a vector of the row less its mean. Lanes past the row's end are zero.
  Floats centered(int64_t k) const {
    const int64_t lanes = std::min<int64_t>(kLanes, size - k);
    const Floats own = unwrap(widen(values + k * stride, lanes, stride));
    return numbered(kEachLane) < int32_t(lanes) ? own - mean : Floats{};
  }

  template <typename Term>
  float average(Term term) const {
    Floats sum = {};
    for (int64_t k = 0; k < size; k += kLanes) sum += term(centered(k));
    return fold(sum, std::plus(), kEachLane)[0] / size;
  }

 public:
  NormedRow(const T* values, int64_t size, int64_t stride, const Norm& norm)
      : values(values), size(size), stride(stride), norm(norm) {
    if (norm.centered) mean = average([](Floats v) { return v; });
    factor = 1 / std::sqrt(average([](Floats v) { return v * v; }) + norm.eps);
  }

  C10_NOINLINE void write(T* out) const {
    for (int64_t k = 0; k < size; k += kLanes) {
      const int64_t lanes = std::min<int64_t>(kLanes, size - k);
      const auto part = [&](const Matrix& m) { return unwrap(widen(m.at<T>(0, k), lanes, m.column_stride)); };
      Floats result = centered(k) * factor;
      if (norm.weight.data) result *= part(norm.weight) + norm.offset;
      if (norm.bias.data) result += part(norm.bias);
      narrow(Vec::loadu(&result), out + k, lanes);
    }
  }

  // Writes the gradient of the row, given that of its result.
  void write_gradient(const T* grad, int64_t grad_stride, T* out) const {
    const auto weighted = [&](int64_t k) {
      const int64_t lanes = std::min<int64_t>(kLanes, size - k);
      const Floats own = unwrap(widen(grad + k * grad_stride, lanes, grad_stride));
      const Matrix& w = norm.weight;
      return w.data ? own * (unwrap(widen(w.at<T>(0, k), lanes, w.column_stride)) + norm.offset) : own;
    };
    Floats sums = {}, products = {};
    for (int64_t k = 0; k < size; k += kLanes) {
      const Floats own = weighted(k);
      sums += own, products += own * centered(k);
    }
    const float shift = norm.centered ? fold(sums, std::plus(), kEachLane)[0] / size : 0;
    const float along = fold(products, std::plus(), kEachLane)[0] / size * factor * factor;
    for (int64_t k = 0; k < size; k += kLanes) {
      const Floats result = (weighted(k) - shift - centered(k) * along) * factor;
      narrow(Vec::loadu(&result), out + k, std::min<int64_t>(kLanes, size - k));
    }
  }
};

}  // namespace fxweld

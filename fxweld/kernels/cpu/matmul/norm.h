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
};

}  // namespace fxweld

// Runs the kernels without torch, against plain loops in double, so that an emulator can run them.
#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdio>
#include <random>

#include "attention/attention.h"
#include "matmul/quant.h"
#include "training/training.h"

using namespace fxweld;
using Exact = std::function<double(int64_t, int64_t)>;

void fxweld::parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  for (int64_t i = 0; i < count; ++i) body(i, i + 1);
}
int64_t fxweld::thread_count() { return 2; }

std::mt19937 generator;
std::vector<float> scratch(2 * kProductWorkspace, NAN);
int cases = 0, failures = 0;

template <typename T>
struct Owned : Matrix {
  std::vector<T> values;

  Owned(int64_t height, int64_t width, float scale = 1, bool transposed = false) {
    std::normal_distribution<float> normal(0, 1);
    for (int64_t i = 0; i < height * width; ++i) values.push_back(T(scale * normal(generator)));
    static_cast<Matrix&>(*this) = {values.data(), height, width, transposed ? 1 : width,
                                   transposed ? height : 1};
  }
  double operator()(int64_t row, int64_t column) const { return float(*at<T>(row, column)); }
  Array as_array() const { return {data, {1, 1, rows, columns}, {0, 0, row_stride, 1}}; }
};

double sum_over(int64_t count, const std::function<double(int64_t)>& term) {
  double sum = 0;
  for (int64_t k = 0; k < count; ++k) sum += term(k);
  return sum;
}

template <typename T>
void expect(const char* name, const Owned<T>& out, const Exact& exact, double slack = 0) {
  const double bound = slack + (sizeof(T) == 4 ? 1e-5 : 2 * float(std::numeric_limits<T>::epsilon()));
  ++cases;
  for (int64_t m = 0; m < out.rows; ++m) {
    for (int64_t n = 0; n < out.columns; ++n) {
      if (std::abs(out(m, n) - exact(m, n)) <= bound * (1 + std::abs(exact(m, n)))) continue;
      std::printf("%s, %ld rows: %g, and not %g\n", name, out.rows, out(m, n), exact(m, n));
      return void(++failures);
    }
  }
}

template <typename T>
void check_dense(Dtype dtype, int64_t rows, int64_t in_features, bool transposed) {
  const Owned<T> x(rows, in_features), gate(37, in_features, 0.1, transposed);
  const Owned<T> up(37, in_features, 0.1, transposed);
  const Owned<T> bias(1, 37), residual(rows, 37), first(rows, 37), second(rows, 37);
  const auto times = [&](const Owned<T>& w, int64_t m, int64_t n) {
    return sum_over(in_features, [&](int64_t k) { return x(m, k) * w(n, k); });
  };
  const Layer layers[] = {{gate, bias}, {up}};
  const Destination outs[] = {{first}, {second, {0.5, 3, residual}}};
  project(dtype, x, layers, nullptr, scratch.data(), outs);
  expect("shared input", first, [&](auto m, auto n) { return times(gate, m, n) + bias(0, n); });
  expect("epilogue", second, [&](auto m, auto n) { return residual(m, n) + 3 * tanh(times(up, m, n) / 2); });

  const AffineClamp none{1, 0, -INFINITY, INFINITY};
  const Gating gating{find_activation("silu"), none, none};
  project(dtype, x, layers, &gating, scratch.data(), outs);
  expect("gated", first, [&](auto m, auto n) {
    const double v = times(gate, m, n) + bias(0, n);
    return v / (1 + exp(-v)) * times(up, m, n);
  });
  if (dtype == Dtype::Float32) return;
  multiply(dtype, x, {up.data, in_features, 37, up.column_stride, up.row_stride}, {}, {first}, scratch);
  expect("multiply", first, [&](auto m, auto n) { return times(up, m, n); });
}

template <typename T>
void check_quantized(Dtype dtype, int64_t rows, std::string_view encoding, bool int8_x) {
  constexpr int64_t kColumns = 200, kFeatures = 35;
  const bool nibbles = encoding == "uint4";
  const Owned<T> x(rows, kColumns), out(rows, kFeatures);
  const Owned<float> scales(kFeatures, 7, nibbles ? 0.01 : 0.0005);
  Owned<uint8_t> codes(kFeatures, nibbles ? kColumns / 2 : kColumns, 0);
  for (uint8_t& code : codes.values) code = generator() % 127 | (generator() & 128);
  const auto weight = [&](int64_t n, int64_t k) {
    const uint8_t byte = codes(n, nibbles ? k / 2 : k);
    const double code = nibbles                      ? (byte >> 4 * (k % 2) & 15) - 8
                        : encoding == "int8"         ? int8_t(byte)
                                                     : float(std::bit_cast<c10::Float8_e4m3fn>(byte));
    return code * scales(n, k / 32);
  };
  const QuantLayer layer{codes, scales, {}, {}, nullptr, find_encoding(encoding),
                         Dtype::Float32, 5, kColumns, int8_x};
  const Destination destination{out};
  project_quantized(dtype, x, {&layer, 1}, nullptr, scratch.data(), &destination);
  const auto exact = [&](int64_t m, int64_t n) {
    return sum_over(kColumns, [&](int64_t k) { return x(m, k) * weight(n, k); });
  };
  expect("quantized", out, exact, int8_x ? 0.02 : 0);
}

// The panels' integers and floats, each against their own dequantized weight.
void check_panels(int64_t rows, std::string_view name, bool int8_x) {
  constexpr int64_t kColumns = 600, kFeatures = 19;
  const Encoding* encoding = find_encoding(name);
  const Owned<float> x(rows, kColumns), out(rows, kFeatures), weight(kFeatures, kColumns);
  const float scale = encoding->levels ? 2e-6 : 1e-5;
  const Owned<float> scales(kFeatures, 3, scale), minimums(kFeatures, 3, scale);
  Owned<uint8_t> codes(kFeatures, Planes(*encoding, kColumns).minimums, 0);
  for (uint8_t& code : codes.values) code = generator();
  const QuantLayer layer{codes, scales, encoding->has_minimums ? Matrix(minimums) : Matrix{}, {}, nullptr,
                         encoding, Dtype::Float32, 8, kColumns, int8_x};
  const Destination destination{out};
  project_quantized(Dtype::Float32, x, {&layer, 1}, nullptr, scratch.data(), &destination);
  dequantize(Dtype::Float32, layer, 0, weight);
  const auto exact = [&](int64_t m, int64_t n) {
    return sum_over(kColumns, [&](int64_t k) { return x(m, k) * weight(n, k); });
  };
  expect("panels", out, exact, int8_x ? 0.02 : 0);
}

template <typename T>
void check_attention(Dtype dtype, int64_t tokens, int64_t keys) {
  constexpr int64_t kHeadDim = 24;
  const Owned<T> q(tokens, kHeadDim), k(keys, kHeadDim), v(keys, kHeadDim), out(tokens, kHeadDim);
  const Attention a{dtype, tokens > 1, false, q.as_array(), k.as_array(), v.as_array(),
                    out.as_array(), {}, {}, 0.2, -INFINITY};
  const std::span<float> floats(scratch);
  attend(a, floats.first(kProductWorkspace), floats.last(kProductWorkspace));
  expect("attention", out, [&](int64_t m, int64_t n) {
    const auto weight = [&](int64_t j) {
      return exp(0.2 * sum_over(kHeadDim, [&](int64_t d) { return q(m, d) * k(j, d); }));
    };
    const int64_t seen = a.causal ? m + 1 : keys;
    return sum_over(seen, [&](int64_t j) { return weight(j) * v(j, n); }) / sum_over(seen, weight);
  });

  const Owned<T> scale(1, kHeadDim, 0.5);
  const Norm norm{scale, {}, 0.1, 0, false};
  const auto normed = [&](int64_t m, int64_t n) {
    const double squares = sum_over(kHeadDim, [&](int64_t d) { return q(m, d) * q(m, d); });
    return q(m, n) / sqrt(squares / kHeadDim + 0.1) * scale(0, n);
  };
  normalize(dtype, q, norm, out);
  expect("norm", out, normed);
  rotate(dtype, {k.as_array(), v.as_array(), false, false}, q.as_array(), nullptr, out.as_array());
  expect("rotary", out, [&](int64_t m, int64_t n) {
    return q(m, n) * k(m, n) + (n < 12 ? -q(m, n + 12) : q(m, n - 12)) * v(m, n);
  });
}

template <typename T>
void check(Dtype dtype) {
  for (const int64_t rows : {1, 3, 8, 35}) {
    for (const bool transposed : {false, true}) check_dense<T>(dtype, rows, 75, transposed);
    for (const std::string_view encoding : {"uint4", "int8", "fp8"}) {
      check_quantized<T>(dtype, rows, encoding, false);
      if (encoding != "fp8") check_quantized<T>(dtype, rows, encoding, true);
    }
    check_attention<T>(dtype, rows, rows == 1 ? 300 : rows);
  }
}

int main() {
  check<float>(Dtype::Float32);
  check<c10::Half>(Dtype::Float16);
  check<c10::BFloat16>(Dtype::BFloat16);
  for (const std::string_view encoding : {"q5_k", "q6_k", "iq4_xs"}) {
    for (const int64_t rows : {1, 3}) check_panels(rows, encoding, false), check_panels(rows, encoding, true);
  }
  std::printf("%d cases, %d failed\n", cases, failures);
  return failures > 0;
}

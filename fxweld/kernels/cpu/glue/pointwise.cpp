// Interprets a program over a block of one row at a time, so that its values stay in L1.
#include "glue/glue.h"
#include "matmul/activations.h"

namespace fxweld {

struct Function {
  std::string_view name;
  void (*compute)(const Vec* first, const Vec* second, Vec* result, int64_t count);
};

namespace {

constexpr int64_t kVectors = 8, kBlock = kVectors * kLanes;
// Fewer blocks than this do not repay waking a thread.
constexpr int64_t kGrain = 16;

// A call for each vector would cost more than most of these functions.
template <typename Binary>
constexpr Function row(std::string_view name, Binary) {
  return {name, [](const Vec* first, const Vec* second, Vec* result, int64_t count) {
            for (int64_t v = 0; v < count; ++v) result[v] = Binary{}(first[v], second[v]);
          }};
}

template <Vec (*kUnary)(Vec)>
constexpr auto unary = [](Vec v, Vec) { return kUnary(v); };

template <typename T>
Vec rounded(Vec v) {
  T values[kLanes];
  narrow(v, values, kLanes);
  return widen(values);
}

constexpr Function kTable[] = {
    row("add", [](Vec a, Vec b) { return a + b; }),
    row("sub", [](Vec a, Vec b) { return a - b; }),
    row("mul", [](Vec a, Vec b) { return a * b; }),
    row("div", [](Vec a, Vec b) { return a / b; }),
    row("maximum", [](Vec a, Vec b) { return at::vec::maximum(a, b); }),
    row("minimum", [](Vec a, Vec b) { return at::vec::minimum(a, b); }),
    row("neg", [](Vec v, Vec) { return v.neg(); }),
    row("exp", [](Vec v, Vec) { return v.exp(); }),
    row("erf", [](Vec v, Vec) { return v.erf(); }),
    row("tanh", [](Vec v, Vec) { return v.tanh(); }),
    row("sigmoid", [](Vec v, Vec) { return Vec(1.f) / (Vec(1.f) + v.neg().exp()); }),
    row("softplus", [](Vec v, Vec) { return Vec::blendv(v.exp().log1p(), v, v > Vec(20.f)); }),
    row("silu", unary<activations::silu>),
    row("gelu", unary<activations::gelu>),
    row("gelu_tanh", unary<activations::gelu_tanh>),
    row("float32", unary<rounded<float>>),
    row("float16", unary<rounded<Half>>),
    row("bfloat16", unary<rounded<BFloat16>>),
};

// Calls body(the block's address, its stride) with the tensor's own type.
template <typename Body>
void at_block(const Strided& s, const Strided& out, int64_t row, int64_t column, Body body) {
  int64_t offset = column * s.stride.back();
  for (int axis = Strided::kMostAxes - 1; row && axis--; row /= out.size[axis]) {
    offset += row % out.size[axis] * s.stride[axis];
  }
  with_type(s.dtype, [&]<typename T>(T) { body(static_cast<T*>(s.data) + offset, s.stride.back()); });
}

void run_block(const Pointwise& p, int64_t row, int64_t column) {
  const int64_t count = std::min(kBlock, p.out.size.back() - column), vectors = ceil_div(count, kLanes);
  const auto lanes = [&](int64_t v) { return std::min<int64_t>(kLanes, count - v * kLanes); };
  Vec values[kMostOperands + kMostSteps][kVectors];
  for (int64_t i = 0; i < kMostOperands; ++i) {
    if (!p.operands[i].data) continue;
    at_block(p.operands[i], p.out, row, column, [&](auto* from, int64_t stride) {
      for (int64_t v = 0; v < vectors; ++v) values[i][v] = widen(from + v * kLanes * stride, lanes(v), stride);
    });
  }
  int64_t last = kMostOperands - 1;
  for (const auto& [function, first, second, constant] : p.steps) {
    Vec* const result = values[++last];
    if (function) {
      function->compute(values[first], values[second], result, vectors);
    } else {
      std::fill_n(result, vectors, Vec(constant));
    }
  }
  at_block(p.out, p.out, row, column, [&](auto* to, int64_t) {
    for (int64_t v = 0; v < vectors; ++v) narrow(values[last][v], to + v * kLanes, lanes(v));
  });
}

}  // namespace

const Function* find_function(std::string_view name) {
  const auto found = std::ranges::find(kTable, name, &Function::name);
  return found == std::end(kTable) ? nullptr : found;
}

void run(const Pointwise& p) {
  const auto& size = p.out.size;
  const int64_t across = ceil_div(size.back(), kBlock);
  parallel_for(size[0] * size[1] * size[2] * size[3] * across, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) run_block(p, i / across, i % across * kBlock);
  });
}

}  // namespace fxweld

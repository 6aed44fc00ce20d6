// Interprets a program over a block of one row at a time, so that its values stay in L1.
#include "glue/glue.h"
#include "matmul/activations.h"

namespace fxweld {

struct Function {
  std::string_view name;
  Vec (*compute)(Vec, Vec);
};

namespace {

constexpr int64_t kVectors = 8, kBlock = kVectors * kLanes;
// Fewer blocks than this do not repay waking a thread.
constexpr int64_t kGrain = 16;

template <Vec (*kUnary)(Vec)>
Vec unary(Vec v, Vec) {
  return kUnary(v);
}

template <typename T>
Vec rounded(Vec v) {
  T values[kLanes];
  narrow(v, values, kLanes);
  return widen(values);
}

constexpr Function kTable[] = {
    {"add", [](Vec a, Vec b) { return a + b; }},
    {"sub", [](Vec a, Vec b) { return a - b; }},
    {"mul", [](Vec a, Vec b) { return a * b; }},
    {"div", [](Vec a, Vec b) { return a / b; }},
    {"maximum", [](Vec a, Vec b) { return at::vec::maximum(a, b); }},
    {"minimum", [](Vec a, Vec b) { return at::vec::minimum(a, b); }},
    {"neg", [](Vec v, Vec) { return v.neg(); }},
    {"exp", [](Vec v, Vec) { return v.exp(); }},
    {"erf", [](Vec v, Vec) { return v.erf(); }},
    {"tanh", [](Vec v, Vec) { return v.tanh(); }},
    {"sigmoid", [](Vec v, Vec) { return Vec(1.f) / (Vec(1.f) + v.neg().exp()); }},
    {"softplus", [](Vec v, Vec) { return Vec::blendv(v.exp().log1p(), v, v > Vec(20.f)); }},
    {"silu", unary<activations::silu>},
    {"gelu", unary<activations::gelu>},
    {"gelu_tanh", unary<activations::gelu_tanh>},
    {"float32", unary<rounded<float>>},
    {"float16", unary<rounded<Half>>},
    {"bfloat16", unary<rounded<BFloat16>>},
};

// Calls body(the block's address, its stride) with the tensor's own type.
template <typename Body>
void at_block(const Strided& s, const Strided& out, int64_t row, int64_t column, Body body) {
  int64_t offset = column * s.stride.back();
  for (int axis = Strided::kMostAxes - 1; axis--; row /= out.size[axis]) {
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
    for (int64_t v = 0; v < vectors; ++v) {
      result[v] = function ? function->compute(values[first][v], values[second][v]) : Vec(constant);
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

// The out variants of causal_conv and gated_delta.
#include "recurrent/recurrent.h"
#include "runtime/launch.h"

namespace fxweld {
namespace {

using Sizes = std::initializer_list<int64_t>;

void require_like(const Tensor& tensor, const char* name, ScalarType type, Sizes expected) {
  require(tensor.is_cpu() && tensor.scalar_type() == type, name, "has the wrong device or dtype");
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  require(std::ranges::equal(tensor.sizes(), expected, fits), name, "has the wrong shape");
}

Strided strided(const MaybeTensor& tensor, const char* name, ScalarType type, Sizes expected) {
  if (!tensor) return {};
  require_like(*tensor, name, type, expected);
  Strided found{const_cast<void*>(tensor->const_data_ptr()), dtype_of(*tensor, name)};
  std::ranges::copy(tensor->sizes(), found.size.begin());
  std::ranges::copy(tensor->strides(), found.stride.begin());
  return found;
}

Strided written(const Tensor& tensor, const char* name, ScalarType type, Sizes expected) {
  Strided found = strided(tensor, name, type, expected);
  found.data = tensor.mutable_data_ptr();
  return found;
}

void causal_conv_out(const Tensor& x, const MaybeTensor& x_gate, const Tensor& state, const Tensor& weight,
                     const MaybeTensor& bias, bool silu, const MaybeTensor& gate, const Tensor& out) {
  const ScalarType type = x.scalar_type();
  CausalConv c{.x = strided(x, "x", type, {kAny, kAny, 1}), .silu = silu};
  const auto [batch, channels, one] = c.x.size;
  c.x_gate = strided(x_gate, "x_gate", type, {batch, channels, 1});
  c.gate = strided(gate, "gate", type, {batch, channels, 1});
  c.weight = strided(weight, "weight", type, {channels, 1, kAny});
  c.bias = strided(bias, "bias", type, {channels});
  c.state = written(state, "state", type, {batch, channels, kAny});
  c.out = written(out, "out", type, {batch, channels, 1});
  const int64_t slots = c.state.size[2], taps = c.weight.size[2];
  require(0 < slots && slots <= kMostSlots && 0 < taps && taps <= slots + 1, "state",
          "must have 1 to 16 slots, and all but one of the taps");
  require(out.is_contiguous(), "out", "must be contiguous");
  run(c);
}

void gated_delta_out(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g,
                     const Tensor& beta, const Tensor& state, double scale, std::optional<double> eps,
                     bool sigmoid, const MaybeTensor& log_rate, const MaybeTensor& g_bias, const Tensor& out) {
  const ScalarType type = query.scalar_type();
  GatedDelta d{.query = strided(query, "query", type, {kAny, kAny, kAny}), .scale = float(scale), .eps = eps,
               .sigmoid = sigmoid};
  const auto [batch, key_heads, rows] = d.query.size;
  d.key = strided(key, "key", type, {batch, key_heads, rows});
  d.value = strided(value, "value", type, {batch, kAny, kAny});
  const int64_t heads = d.value.size[1], width = d.value.size[2];
  require(key_heads && heads % key_heads == 0 && 0 < rows && std::max(rows, width) <= kMostDeltaWidth, "key",
          "must have heads that divide value's, and are at most 256 wide");
  const auto gate = [&](const MaybeTensor& tensor, const char* name, Sizes expected) {
    const bool is_wide = tensor && tensor->scalar_type() == ScalarType::Float;
    return strided(tensor, name, is_wide ? ScalarType::Float : type, expected);
  };
  d.g = gate(g, "g", {batch, heads}), d.beta = gate(beta, "beta", {batch, heads});
  require(log_rate.has_value() == g_bias.has_value(), "log_rate", "and g_bias must be given together");
  d.log_rate = gate(log_rate, "log_rate", {heads}), d.g_bias = gate(g_bias, "g_bias", {heads});
  require_like(state, "state", ScalarType::Float, {batch, heads, rows, width});
  d.out = written(out, "out", type, {batch, heads, width});
  require(state.is_contiguous() && out.is_contiguous(), "state", "and out must be contiguous");
  d.state = static_cast<float*>(state.mutable_data_ptr());
  run(d);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  register_launch<causal_conv_out>(m, "fxweld::causal_conv_out");
  register_launch<gated_delta_out>(m, "fxweld::gated_delta_out");
}

}  // namespace fxweld

// The out variants of causal_conv, gated_delta and selective_update.
#include "recurrent/recurrent.h"
#include "runtime/launch.h"

namespace fxweld {
namespace {

void causal_conv_out(const Tensor& x, const MaybeTensor& x_gate, const Tensor& state, const Tensor& weight,
                     const MaybeTensor& bias, bool silu, const MaybeTensor& gate, const Tensor& out) {
  const ScalarType type = x.scalar_type();
  CausalConv c{.x = strided(x, "x", type, {kAny, kAny, 1}), .silu = silu};
  const int64_t batch = c.x.size[0], channels = c.x.size[1];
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

GatedDelta checked_delta(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g,
                         const Tensor& beta, const Tensor& state, double scale, std::optional<double> eps,
                         bool sigmoid, const MaybeTensor& log_rate, const MaybeTensor& g_bias, const Tensor& out) {
  const ScalarType type = query.scalar_type();
  GatedDelta d{.query = strided(query, "query", type, {kAny, kAny, kAny}), .scale = float(scale), .eps = eps,
               .sigmoid = sigmoid};
  const int64_t batch = d.query.size[0], key_heads = d.query.size[1], rows = d.query.size[2];
  d.key = strided(key, "key", type, {batch, key_heads, rows});
  d.value = strided(value, "value", type, {batch, kAny, kAny});
  const int64_t heads = d.value.size[1], width = d.value.size[2];
  require(key_heads && heads % key_heads == 0 && 0 < rows && std::max(rows, width) <= kMostStateWidth, "key",
          "must have heads that divide value's, and are at most 256 wide");
  const auto gate = [&](const MaybeTensor& tensor, const char* name, Sizes expected) {
    return strided(tensor, name, or_float(tensor, type), expected);
  };
  d.g = gate(g, "g", {batch, heads}), d.beta = gate(beta, "beta", {batch, heads});
  require(log_rate.has_value() == g_bias.has_value(), "log_rate", "and g_bias must be given together");
  d.log_rate = gate(log_rate, "log_rate", {heads}), d.g_bias = gate(g_bias, "g_bias", {heads});
  require_like(state, "state", ScalarType::Float, {batch, heads, rows, width});
  d.out = written(out, "out", type, {batch, heads, width});
  require(state.is_contiguous() && (width < 2 || out.stride(2) == 1), "state", "and out's rows must be contiguous");
  d.state = static_cast<float*>(state.mutable_data_ptr());
  return d;
}

void gated_delta_out(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g,
                     const Tensor& beta, const Tensor& state, double scale, std::optional<double> eps,
                     bool sigmoid, const MaybeTensor& log_rate, const MaybeTensor& g_bias, const Tensor& out) {
  run(checked_delta(query, key, value, g, beta, state, scale, eps, sigmoid, log_rate, g_bias, out));
}

void gated_delta_scan_out(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& g,
                          const Tensor& beta, const Tensor& state, double scale, std::optional<double> eps,
                          const Tensor& out) {
  std::vector<Tensor> first;
  std::array<int64_t, 6> bytes;
  for (const Tensor* each : {&query, &key, &value, &g, &beta, &out}) {
    require(each->dim() > 1 && each->size(1) > 0 && each->size(1) == query.size(1), "query",
            "and the other operands must have the same tokens, and at least one");
    const auto all_sizes = each->sizes(), all_strides = each->strides();
    std::vector<int64_t> sizes(all_sizes.begin(), all_sizes.end()), strides(all_strides.begin(), all_strides.end());
    bytes[first.size()] = strides[1] * each->element_size();
    sizes.erase(sizes.begin() + 1), strides.erase(strides.begin() + 1);
    first.push_back(view_of(*each, 0, sizes, strides));
  }
  scan(checked_delta(first[0], first[1], first[2], first[3], first[4], state, scale, eps, false, {}, {}, first[5]),
       query.size(1), bytes);
}

void selective_update_out(const Tensor& x, const Tensor& dt, const Tensor& rate, const Tensor& b, const Tensor& c,
                          const Tensor& state, const Tensor& out) {
  const ScalarType type = x.scalar_type();
  SelectiveUpdate s{.x = strided(x, "x", type, {kAny, kAny, kAny})};
  const int64_t batch = s.x.size[0], heads = s.x.size[1], rows = s.x.size[2];
  s.dt = strided(dt, "dt", or_float(dt, type), {batch, heads, rows});
  s.rate = strided(rate, "rate", or_float(rate, type), {heads});
  s.b = strided(b, "b", type, {batch, kAny, kAny});
  const int64_t groups = s.b.size[1], width = s.b.size[2];
  require(groups && heads % groups == 0 && 0 < width && width <= kMostStateWidth, "b",
          "must have groups that divide x's heads, and are at most 256 wide");
  s.c = strided(c, "c", type, {batch, groups, width});
  require_like(state, "state", ScalarType::Float, {batch, heads, rows, width});
  s.out = written(out, "out", type, {batch, heads, rows});
  require(state.is_contiguous() && out.is_contiguous(), "state", "and out must be contiguous");
  s.state = static_cast<float*>(state.mutable_data_ptr());
  run(s);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  register_launch<causal_conv_out>(m, "fxweld::causal_conv_out");
  register_launch<gated_delta_out>(m, "fxweld::gated_delta_out");
  m.impl("gated_delta_scan_out", boxed<gated_delta_scan_out>);
  register_launch<selective_update_out>(m, "fxweld::selective_update_out");
}

}  // namespace fxweld

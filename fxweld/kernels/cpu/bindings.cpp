// The CPU implementations of the out-variant ops. They are registered through torch's stable ABI,
// whose headers compile in a third of the time of ATen's, and they check every argument before a
// kernel sees a pointer.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention.h"
#include "operands.h"
#include "quant_bindings.h"
#include "training_bindings.h"

namespace fxweld {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

int64_t thread_count() { return torch::stable::get_num_threads(); }

namespace {

float* staging_in(const Tensor& scratch, int64_t rows, int64_t depth) {
  const Operand staging = output(scratch, "scratch", ScalarType::Float, 1, kAny, 1);
  require(staging.columns >= staging_size(rows, depth), "scratch", "is too small");
  return static_cast<float*>(staging.data);
}

struct Projection : Layer {
  const Tensor& weight_tensor;
  const MaybeTensor& bias_tensor;

  Projection(const Tensor& w, const char* w_name, const MaybeTensor& b, const char* b_name,
             ScalarType type, int64_t features, int64_t depth)
      : weight_tensor(w), bias_tensor(b) {
    weight = Operand(w, w_name, type, features, depth);
    if (b) bias = Operand(*b, b_name, type, 1, weight.rows, 1);
  }

  void by_library(const Operand& x, const Operand& out) const {
    library_linear(x.tensor, weight_tensor, bias_tensor, out.tensor);
  }

  void run(Dtype dtype, const Operand& x, float* staging, const Operand& out, int64_t band) const {
    if (x.rows <= band && (weight.row_major() || weight.column_major())) {
      project(dtype, x, *this, staging, out);
    } else {
      by_library(x, out);
    }
  }
};

void linear_out(const Tensor& x_tensor, const Tensor& weight, const MaybeTensor& bias,
                const Tensor& scratch, const Tensor& out, int64_t band) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x(x_tensor, "x", type, kAny, kAny);
  const Projection layer(weight, "weight", bias, "bias", type, kAny, x.columns);
  layer.run(dtype, x, staging_in(scratch, x.rows, x.columns),
            output(out, "out", type, x.rows, layer.weight.rows), band);
}

// Whether `packed` has the type and the shape of this weight's twin.
bool is_twin(const Tensor& packed, const Tensor& weight, Dtype dtype) {
  int32_t type;  // the stable ABI has no name for it
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(packed.get(), &type));
  const int64_t lanes = vector_lanes(), pair = dtype == Dtype::BFloat16 ? 2 : 1;
  const int64_t shape[] = {(weight.size(0) + lanes - 1) / lanes, padded_depth(weight.size(1)) / pair,
                           lanes, dtype == Dtype::Float16 ? 1 : 2};
  return type == int32_t(ScalarType::Bits16) && packed.is_cpu() && packed.is_contiguous() &&
         std::ranges::equal(packed.sizes(), shape);
}

void packed_linear_out(const Tensor& x_tensor, const Tensor& packed, const Tensor& weight,
                       const MaybeTensor& bias, const Tensor& shuffled, const Tensor& /*partials*/,
                       const Tensor& out_tensor, int64_t band) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x(x_tensor, "x", type, kAny, kAny);
  const Projection layer(weight, "weight", bias, "bias", type, kAny, x.columns);
  require(is_twin(packed, weight, dtype), "packed", "must be the weight's twin");
  const Operand staging =
      output(shuffled, "shuffled", ScalarType::Float, kBand, padded_depth(x.columns));
  const Operand out = output(out_tensor, "out", type, x.rows, layer.weight.rows);
  if (x.rows > band) return layer.by_library(x, out);
  const Layer twin{Matrix{const_cast<void*>(packed.const_data_ptr())}, layer.bias};
  project_packed(dtype, x, twin, static_cast<float*>(staging.data), out);
}

void gated_mlp_out(const Tensor& x_tensor, const Tensor& gate_weight, const Tensor& up_weight,
                   const Tensor& down_weight, const MaybeTensor& gate_bias,
                   const MaybeTensor& up_bias, const MaybeTensor& down_bias,
                   const std::string& activation, const MaybeRamp& gate_ramp,
                   const MaybeRamp& up_ramp, const Tensor& scratch, const Tensor& hidden_tensor,
                   const Tensor& spare_tensor, const Tensor& out_tensor, int64_t band) {
  const Dtype dtype = dtype_of(x_tensor);
  const ScalarType type = x_tensor.scalar_type();
  const Operand x(x_tensor, "x", type, kAny, kAny);
  const Projection gate(gate_weight, "gate_weight", gate_bias, "gate_bias", type, kAny, x.columns);
  const int64_t width = gate.weight.rows;
  const Projection up(up_weight, "up_weight", up_bias, "up_bias", type, width, x.columns);
  const Projection down(down_weight, "down_weight", down_bias, "down_bias", type, kAny, width);
  const Gating gating = gating_of(activation, gate_ramp, up_ramp);
  float* staging = staging_in(scratch, x.rows, std::max(x.columns, width));
  const Operand hidden = output(hidden_tensor, "hidden", type, x.rows, width);
  const Operand spare = output(spare_tensor, "spare", type, x.rows, width);
  const Operand out = output(out_tensor, "out", type, x.rows, down.weight.rows);

  const bool alike = (gate.weight.row_major() && up.weight.row_major()) ||
                     (gate.weight.column_major() && up.weight.column_major());
  if (x.rows <= band && alike) {
    project_gated(dtype, x, gate, up, gating, staging, hidden);
  } else {
    gate.run(dtype, x, staging, hidden, band);
    up.run(dtype, x, staging, spare, band);
    apply_gating(dtype, gating, hidden.data, spare.data, hidden.data, x.rows * width);
  }
  down.run(dtype, hidden, staging, out, band);
}

using Shape = std::array<int64_t, 4>;

// With `broadcasts`, an axis of length 1 stands for one of any length.
Array array_of(const Tensor& tensor, const char* name, ScalarType type, Shape expected,
               bool broadcasts = false) {
  require(tensor.is_cpu() && tensor.scalar_type() == type, name, "has the wrong device or dtype");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  require(sizes.size() == 4, name, "must have four dimensions");
  Array array{const_cast<void*>(tensor.const_data_ptr())};
  for (int axis = 0; axis < 4; ++axis) {
    const bool repeats = broadcasts && sizes[axis] == 1;
    require(repeats || expected[axis] == kAny || expected[axis] == sizes[axis], name,
            "has the wrong shape");
    array.size[axis] = sizes[axis];
    array.stride[axis] = repeats ? 0 : strides[axis];
  }
  return array;
}

// `Out` is the result, or for attention_forward a list of the result and its logsumexp.
template <typename Out>
void attention_out(const Tensor& query, const Tensor& key, const Tensor& value,
                   const MaybeTensor& mask, const MaybeTensor& sinks, std::optional<double> scale,
                   std::optional<double> cap, std::optional<double> fill, bool causal,
                   bool empty_is_nan, bool tokens_first, const Tensor& workspace,
                   const Tensor& partials, const Out& results) {
  const ScalarType type = query.scalar_type();
  Attention a{.dtype = dtype_of(query, "query"), .causal = causal, .empty_is_nan = empty_is_nan};
  a.query = array_of(query, "query", type, {kAny, kAny, kAny, kAny});
  const auto [batch, heads, tokens, depth] = a.query.size;
  a.key = array_of(key, "key", type, {batch, kAny, kAny, depth});
  const int64_t kv_heads = a.key.size[1], keys = a.key.size[2];
  require(kv_heads > 0 && heads % kv_heads == 0, "key", "has heads that do not divide query's");
  a.value = array_of(value, "value", type, {batch, kv_heads, keys, kAny});
  const int64_t width = a.value.size[3];

  const auto scores = [&](const Tensor& tensor, const char* name, int64_t columns, bool may_select) {
    const ScalarType own = tensor.scalar_type();
    const bool selects = may_select && own == ScalarType::Bool, wide = own == ScalarType::Float;
    const Shape shape{batch, heads, tokens, columns};
    return Scores{array_of(tensor, name, selects || wide ? own : type, shape, true),
                  selects ? Scores::Boolean : wide ? Scores::Float32 : Scores::LikeQuery};
  };
  if (mask) a.mask = scores(*mask, "mask", keys, true);
  if (sinks) a.sinks = scores(*sinks, "sinks", 1, false);
  a.scale = scale.value_or(1 / std::sqrt(std::max<double>(depth, 1)));
  a.cap = cap;
  a.fill = fill.value_or(-std::numeric_limits<double>::infinity());
  require(!fill || *fill < 0, "fill", "must be negative");

  const Tensor* first;
  if constexpr (std::is_same_v<Out, Tensor>) {
    first = &results;
  } else {
    require(results.size() == 2, "out", "must have two tensors");
    first = &results[0];
    const Tensor& rows = results[1];
    require(rows.is_cpu() && rows.scalar_type() == ScalarType::Float && rows.is_contiguous() &&
                rows.numel() == batch * tokens * heads,
            "out", "must end with a float32 for each row");
    a.logsumexp = static_cast<float*>(rows.mutable_data_ptr());
  }
  const Tensor& out = *first;
  a.out = array_of(out, "out", type, tokens_first ? Shape{batch, tokens, heads, width}
                                                  : Shape{batch, heads, tokens, width});
  require(out.is_contiguous(), "out", "must be contiguous");
  a.out.data = out.mutable_data_ptr();
  if (tokens_first) std::swap(a.out.stride[1], a.out.stride[2]);
  const std::span<float> spaces = floats_in(workspace, "workspace");
  require(std::ssize(spaces) >= workspace_size(depth, width), "workspace", "is too small");
  attend(a, spaces, floats_in(partials, "partials"));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) {
  m.impl("linear_out", TORCH_BOX(&linear_out));
  m.impl("packed_linear_out", TORCH_BOX(&packed_linear_out));
  m.impl("gated_mlp_out", TORCH_BOX(&gated_mlp_out));
  m.impl("quant_linear_out", TORCH_BOX(&quant_linear_out));
  m.impl("quant_gated_mlp_out", TORCH_BOX(&quant_gated_mlp_out));
  m.impl("attention_out", TORCH_BOX(&attention_out<Tensor>));
  m.impl("attention_forward_out", TORCH_BOX(&attention_out<std::vector<Tensor>>));
  m.impl("multiply_step", TORCH_BOX(&multiply_step));
  m.impl("gate_step", TORCH_BOX(&gate_step));
  m.impl("gate_backward_step", TORCH_BOX(&gate_backward_step));
  m.impl("loss_step", TORCH_BOX(&loss_step));
  m.impl("loss_backward_step", TORCH_BOX(&loss_backward_step));
}

}  // namespace fxweld

// The out variants of attention and of rotary.
#pragma once

#include <cmath>
#include <numeric>

#include "attention/attention.h"
#include "runtime/operands.h"

namespace fxweld {

using Shape = std::array<int64_t, 4>;

// With `broadcasts`, an axis of length 1 stands for one of any length.
inline Array array_of(const Tensor& tensor, const char* name, ScalarType type, Shape expected,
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

inline Scores scores_of(const Tensor& tensor, const char* name, ScalarType type, Shape shape, bool may_select) {
  const ScalarType own = tensor.scalar_type();
  const bool selects = may_select && own == ScalarType::Bool, wide = own == ScalarType::Float;
  return {array_of(tensor, name, selects || wide ? own : type, shape, true),
          selects ? Scores::Boolean : wide ? Scores::Float32 : Scores::LikeQuery};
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
  const auto [batch, heads, tokens, head_dim] = a.query.size;
  a.key = array_of(key, "key", type, {batch, kAny, kAny, head_dim});
  const int64_t kv_heads = a.key.size[1], keys = a.key.size[2];
  require(kv_heads > 0 && heads % kv_heads == 0, "key", "has heads that do not divide query's");
  a.value = array_of(value, "value", type, {batch, kv_heads, keys, kAny});
  const int64_t value_dim = a.value.size[3];

  if (mask) a.mask = scores_of(*mask, "mask", type, {batch, heads, tokens, keys}, true);
  if (sinks) a.sinks = scores_of(*sinks, "sinks", type, {batch, heads, tokens, 1}, false);
  a.scale = scale.value_or(1 / std::sqrt(std::max<double>(head_dim, 1)));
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
  a.out = array_of(out, "out", type, tokens_first ? Shape{batch, tokens, heads, value_dim}
                                                  : Shape{batch, heads, tokens, value_dim});
  require(out.is_contiguous(), "out", "must be contiguous");
  a.out.data = out.mutable_data_ptr();
  if (tokens_first) std::swap(a.out.stride[1], a.out.stride[2]);
  const std::span<float> spaces = floats_in(workspace, "workspace");
  require(std::ssize(spaces) >= workspace_size(head_dim, value_dim), "workspace", "is too small");
  attend(a, spaces, floats_in(partials, "partials"));
}

inline double number_in(const Tensor& tensor, const char* name) {
  require(tensor.is_cpu() && tensor.scalar_type() == ScalarType::Float && tensor.numel() == 1, name,
          "must be one float32");
  return *static_cast<const float*>(tensor.const_data_ptr());
}

inline void attention_tensor_out(const Tensor& query, const Tensor& key, const Tensor& value,
                                 const MaybeTensor& mask, const MaybeTensor& sinks, const Tensor& scale,
                                 const MaybeTensor& cap, std::optional<double> fill, bool causal,
                                 bool empty_is_nan, bool tokens_first, const Tensor& workspace,
                                 const Tensor& partials, const Tensor& out) {
  attention_out(query, key, value, mask, sinks, number_in(scale, "scale"),
                cap ? std::optional(number_in(*cap, "cap")) : std::nullopt, fill, causal, empty_is_nan,
                tokens_first, workspace, partials, out);
}

// Returns the slot of each token, which must lie in the caches. Advances `length`.
inline std::vector<int64_t> slots_of(const MaybeTensor& positions, const MaybeTensor& length,
                                     int64_t tokens, int64_t capacity) {
  require(positions.has_value() != length.has_value(), "positions", "or length must be given");
  std::vector<int64_t> slots(tokens);
  int64_t* counter = nullptr;
  if (length) {
    require(length->is_cpu() && length->scalar_type() == ScalarType::Long && length->numel() == 1,
            "length", "must be one int64");
    counter = static_cast<int64_t*>(length->mutable_data_ptr());
    std::iota(slots.begin(), slots.end(), *counter);
  } else {
    const Operand given(*positions, "positions", ScalarType::Long, 1, tokens, 1);
    for (int64_t token = 0; token < tokens; ++token) slots[token] = *given.at<int64_t>(0, token);
  }
  for (const int64_t slot : slots) {
    if (slot < 0 || slot >= capacity) {
      throw std::out_of_range("fxweld: position " + std::to_string(slot) +
                              " is out of bounds for a cache of " + std::to_string(capacity) + " slots");
    }
  }
  if (counter) *counter += tokens;
  return slots;
}

inline void rotary_out(const Tensor& query, const Tensor& key, const Tensor& cos, const Tensor& sin,
                       bool interleaved, bool tokens_first, const MaybeTensor& query_norm,
                       const MaybeTensor& key_norm, double eps, double offset, const MaybeTensor& value,
                       const MaybeTensor& keys, const MaybeTensor& values, const MaybeTensor& positions,
                       const MaybeTensor& length, const std::vector<Tensor>& results) {
  const Dtype dtype = dtype_of(query, "query");
  const ScalarType type = query.scalar_type();
  const bool wide = cos.scalar_type() == ScalarType::Float;
  require(results.size() == 2, "out", "must have two tensors");
  const auto rotated = [&](const Tensor& tensor, const MaybeTensor& weight, const Tensor& result) {
    const Array x = array_of(tensor, "query or key", type, {kAny, kAny, kAny, kAny});
    const auto [batch, heads, tokens, head_dim] = x.size;
    const int64_t width = cos.dim() ? cos.size(cos.dim() - 1) : 0;
    require(width % 2 == 0 && width <= head_dim, "cos", "must have an even width, at most the heads'");
    const auto table = [&](const Tensor& t, const char* name) {
      return array_of(t, name, wide ? ScalarType::Float : type, {batch, heads, tokens, width}, true);
    };
    Array out = array_of(result, "out", type, tokens_first ? Shape{batch, tokens, heads, head_dim} : x.size);
    require(result.is_contiguous(), "out", "must be contiguous");
    out.data = result.mutable_data_ptr(), out.size = x.size, out.stride[3] = 1;
    if (tokens_first) std::swap(out.stride[1], out.stride[2]);
    Norm norm{.eps = float(eps), .offset = float(offset)};
    if (weight) norm.weight = Operand(*weight, "norm", type, 1, head_dim, 1);
    rotate(dtype, {table(cos, "cos"), table(sin, "sin"), wide, interleaved}, x, weight ? &norm : nullptr, out);
    return out;
  };
  rotated(query, query_norm, results[0]);
  const Array new_keys = rotated(key, key_norm, results[1]);
  if (!keys) return;

  require(value && values, "value", "and values must be given with keys");
  const auto [batch, heads, tokens, head_dim] = new_keys.size;
  const Array new_values = array_of(*value, "value", type, {batch, heads, tokens, kAny});
  Array key_cache = array_of(*keys, "keys", type, {batch, heads, kAny, head_dim});
  Array value_cache = array_of(*values, "values", type, {batch, heads, key_cache.size[2], new_values.size[3]});
  key_cache.data = keys->mutable_data_ptr(), value_cache.data = values->mutable_data_ptr();
  const std::vector<int64_t> slots = slots_of(positions, length, tokens, key_cache.size[2]);
  store_rows(dtype, new_keys, slots.data(), key_cache);
  store_rows(dtype, new_values, slots.data(), value_cache);
}

}  // namespace fxweld

// The out variant of attention_backward.
#include "attention/backward.h"
#include "attention/bindings.h"
#include "runtime/launch.h"

namespace fxweld {
namespace {

Array rows_of(const Tensor& tensor, const char* name, ScalarType type, Shape expected) {
  const Array array = array_of(tensor, name, type, expected);
  require(array.stride[3] == 1 || array.size[3] <= 1, name, "must have contiguous rows");
  return array;
}

// The gradient is stored tokens first.
Array gradient_in(const Tensor& tensor, ScalarType type, const Array& query, int64_t length) {
  Array array = array_of(tensor, "out", type, {query.size[0], length, query.size[1], query.size[3]});
  require(tensor.is_contiguous(), "out", "must be contiguous");
  array.data = tensor.mutable_data_ptr();
  std::swap(array.stride[1], array.stride[2]);
  return array;
}

void attention_backward_out(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                            const Tensor& result, const Tensor& logsumexp, const MaybeTensor& mask, double scale,
                            bool causal, const Tensor& workspace, const std::vector<Tensor>& results) {
  const ScalarType type = query.scalar_type();
  AttentionBackward a{dtype_of(query, "query"), causal, float(scale)};
  a.query = rows_of(query, "query", type, {kAny, kAny, kAny, kAny});
  const auto [batch, heads, tokens, head_dim] = a.query.size;
  a.grad = rows_of(grad, "grad", type, a.query.size), a.result = rows_of(result, "result", type, a.query.size);
  a.key = rows_of(key, "key", type, {batch, kAny, kAny, head_dim});
  require(a.key.size[1] > 0 && heads % a.key.size[1] == 0, "key", "has heads that do not divide query's");
  a.value = rows_of(value, "value", type, a.key.size);
  a.logsumexp = array_of(logsumexp, "logsumexp", ScalarType::Float, {batch, heads, tokens, 1});
  const int64_t keys = a.key.size[2];
  if (mask) a.mask = scores_of(*mask, "mask", type, {batch, heads, tokens, keys}, true);
  require(results.size() == 3, "out", "must have three tensors");
  a.d_query = gradient_in(results[0], type, a.query, tokens);
  a.d_key = gradient_in(results[1], ScalarType::Float, a.query, keys);
  a.d_value = gradient_in(results[2], ScalarType::Float, a.query, keys);
  const std::span<float> spaces = floats_in(workspace, "workspace");
  require(std::ssize(spaces) >= backward_workspace_size(tokens, head_dim), "workspace", "is too small");
  attend_backward(a, spaces);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fxweld, CPU, m) { m.impl("attention_backward_out", boxed<attention_backward_out>); }

}  // namespace fxweld

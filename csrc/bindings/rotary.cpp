#include <cstring>

#include "../cpu/kernels.h"
#include "heads.h"
#include "ops.h"

namespace tk {

TensorPair rotary_forward(Mode mode, Tensor query_tensor, MaybeTensor key_tensor, Tensor cos,
                          Tensor sin, MaybeTensor query_weight, MaybeTensor key_weight, double eps,
                          double weight_offset, bool round_first, bool interleaved,
                          StringHandle out_dtype_name) {
  const std::string dtype_name = take_string(out_dtype_name);
  const Operand query("query", query_tensor), key("key", key_tensor, &query);
  query.is_float().has_rank(4).is_within_limits();
  like_heads(key.has_dtype(query.dtype()), query);
  const DType dtype = dtype_name.empty() ? query.dtype() : float_named("out_dtype", dtype_name);
  RotaryArgs args = {};
  args.rotation = rotation_of(query, bool(key), cos, sin, query_weight, key_weight, eps,
                              weight_offset, round_first, interleaved);
  if (mode == Mode::Check) return {};

  const Operand query_out = query.allocate(query.shape(), dtype);
  const Operand key_out = key ? query.allocate(key.shape(), dtype) : query.nothing(dtype);
  args.query = query.view(), args.query_out = query_out.view();
  args.key = key.view(), args.key_out = key_out.view();
  if (!query_out.is_empty() || !key_out.is_empty()) cpu::kernels().rotary(args);
  return {query_out.tensor(), key_out.tensor()};
}

Tensor rotary_into_cache(Mode mode, Tensor query_tensor, Tensor key_tensor, Tensor value_tensor,
                         Tensor cos, Tensor sin, MaybeTensor query_weight, MaybeTensor key_weight,
                         Tensor keys_tensor, Tensor values_tensor, Tensor start_tensor, double eps,
                         double weight_offset, bool round_first, bool interleaved) {
  const Operand query("query", query_tensor), key("key", key_tensor, &query);
  const Operand value("value", value_tensor, &query), start("start", start_tensor, &query);
  const Operand keys("cached_keys", keys_tensor, &query);
  const Operand values("cached_values", values_tensor, &query);
  const DType dtype = query.is_float().has_rank(4).is_within_limits().dtype();
  like_heads(key.has_dtype(dtype), query);
  value.has_dtype(dtype).has_shape(key.shape());
  const int64_t length = query.size(1), capacity = keys.has_dtype(dtype).has_rank(4).size(2);
  for (const Operand* cache : {&keys, &values}) {
    cache->has_dtype(dtype).has_shape({key.size(0), key.size(2), capacity, key.size(3)});
    cache->is_within_limits().is_writable();
    for (const Operand* read : {&query, &key, &value}) read->is_apart_from(*cache);
  }
  values.is_apart_from(keys);
  start.has_dtype(DType::Int64).has_rank(0);
  RotaryArgs args = {};
  args.rotation = rotation_of(query, true, cos, sin, query_weight, key_weight, eps, weight_offset,
                              round_first, interleaved);
  if (mode == Mode::Check) return {};

  int64_t first;
  std::memcpy(&first, start.view().data, sizeof first);
  require(first >= 0 && first <= capacity - length, "start is ", first, ", and ", length,
          " more tokens do not fit a cache of ", capacity);
  const Operand query_out = query.allocate(query.shape(), dtype);
  args.query = query.view(), args.query_out = query_out.view();
  args.key = key.view(), args.key_out = slots_of(keys.view(), first, length);
  args.value = value.view(), args.value_out = slots_of(values.view(), first, length);
  if (!query.is_empty() || !key.is_empty()) cpu::kernels().rotary(args);
  return query_out.tensor();
}

TensorPair rotary_backward(Mode mode, Tensor grad_query_tensor, MaybeTensor grad_key_tensor,
                           MaybeTensor grad_value_tensor, MaybeTensor query_tensor,
                           MaybeTensor key_tensor, Tensor cos, Tensor sin, MaybeTensor query_weight,
                           MaybeTensor key_weight, double eps, double weight_offset,
                           bool interleaved, StringHandle input_dtype_name) {
  const DType dtype = float_named("input_dtype", take_string(input_dtype_name));
  const Operand grad_query("grad_query", grad_query_tensor);
  const Operand grad_key("grad_key", grad_key_tensor, &grad_query);
  const Operand grad_value("grad_value", grad_value_tensor, &grad_query);
  const Operand query("query", query_tensor, &grad_query), key("key", key_tensor, &grad_query);
  Shape shape = grad_query.is_float().has_rank(4).is_within_limits().shape();
  for (const Operand* grad : {&grad_key, &grad_value}) {
    if (like_heads(*grad, grad_query)) shape[2] += grad->size(2);
  }
  require(bool(query) == bool(query_weight), "query and query_weight must be given together");
  require(bool(key) == bool(key_weight), "key and key_weight must be given together");
  RotaryBackwardArgs args = {};
  args.rotation = rotation_of(grad_query, bool(grad_key), cos, sin, query_weight, key_weight, eps,
                              weight_offset, false, interleaved);
  args.query = query.is_float().has_shape(grad_query.shape()).view();
  args.key = key.is_float().has_shape(grad_key.shape()).view();
  if (mode == Mode::Check) return {};

  const Operand grad_heads = grad_query.allocate(shape, dtype);
  const int64_t tokens = grad_heads.is_empty() ? 0 : shape[0] * shape[1];
  const PartialSums partials(grad_query, query || key, least(ceil_div(tokens, 16), 256), 2,
                             shape[3]);
  args.grad_query = grad_query.view(), args.grad_key = grad_key.view();
  args.grad_value = grad_value.view(), args.grad_heads = grad_heads.view();
  args.partials = partials.view();
  if (tokens > 0) cpu::kernels().rotary_backward(args);
  return {grad_heads.tensor(), partials.total()};
}

}  // namespace tk

#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {

TensorPair rotary_forward(Tensor query_tensor, MaybeTensor key_tensor, Tensor cos_tensor,
                          Tensor sin_tensor, bool interleaved, bool transposed) {
  const Operand query("query", query_tensor), key("key", key_tensor, &query);
  const Operand cos("cos", cos_tensor, &query), sin("sin", sin_tensor, &query);
  const DType dtype = query.is_float().has_rank(4).is_within_limits().dtype();
  const int64_t batch = query.size(0), length = query.size(1), dim = query.size(3);
  if (key.has_dtype(dtype).has_rank(4)) {
    key.has_shape({batch, length, key.size(2), dim}).is_within_limits();
  }
  const int64_t width = cos.is_float().has_rank(3).size(2);
  require(width % 2 == 0 && width <= dim, "cos must have an even width of at most ", dim, ", not ",
          width);
  sin.has_dtype(cos.dtype()).has_shape(cos.shape());

  RotaryArgs args = {};
  args.cos = cos.broadcast_view({batch, length, width});
  args.sin = sin.broadcast_view({batch, length, width});
  const Operand query_out = query.allocate(query.shape(), dtype);
  const Operand key_out = key ? query.allocate(key.shape(), dtype) : query.nothing(dtype);
  args.query = query.view(), args.query_out = query_out.view();
  args.key = key.view(), args.key_out = key_out.view();
  args.interleaved = interleaved, args.transposed = transposed;
  if (!query_out.is_empty() || !key_out.is_empty()) cpu::kernels().rotary(args);
  return {query_out.tensor(), key_out.tensor()};
}

}  // namespace tk

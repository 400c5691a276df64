// The operands that the ops with a rotation share. Heads are [batch, token, head, dim], except in a
// cache, where the heads come before the tokens.
#pragma once

#include "tensors.h"

namespace tk {

constexpr int64_t kMaxHeadSize = 256;
constexpr int64_t kLengthLimit = 1 << 28;  // as on a GPU

// Any count of heads, for the same tokens as `first`.
inline const Operand& like_heads(const Operand& heads, const Operand& first) {
  if (!heads.is_float().has_rank(4)) return heads;
  return heads.has_shape({first.size(0), first.size(1), heads.size(2), first.size(3)})
      .is_within_limits();
}

inline Rotation rotation_of(const Operand& first, bool has_key, const Tensor& cos_tensor,
                            const Tensor& sin_tensor, const MaybeTensor& query_weight,
                            const MaybeTensor& key_weight, double eps, double weight_offset,
                            bool round_first, bool interleaved) {
  const Operand cos("cos", cos_tensor, &first), sin("sin", sin_tensor, &first);
  const int64_t dim = first.size(3), width = cos.is_float().has_rank(3).size(2);
  require(width % 2 == 0 && width <= dim, "cos must have an even width of at most ", dim, ", not ",
          width);
  sin.has_dtype(cos.dtype()).has_shape(cos.shape());
  require(has_key || !key_weight, "key_weight was given without a key");
  const Shape table = {first.size(0), first.size(1), width};
  return {cos.broadcast_view(table),
          sin.broadcast_view(table),
          Operand("query_weight", query_weight, &first).is_float().has_shape({dim}).view(),
          Operand("key_weight", key_weight, &first).is_float().has_shape({dim}).view(),
          float(eps),
          float(weight_offset),
          round_first,
          interleaved};
}

// The `count` tokens of a cache from `start` on, laid out as the other heads are.
inline View slots_of(View view, int64_t start, int64_t count) {
  view.data = view.at(start, 0);
  view.rows = count;
  return with_heads_and_rows_swapped(view);
}

}  // namespace tk

#include <cstring>

#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {
namespace {

constexpr int64_t kMaxHeadSize = 256;
constexpr int64_t kLengthLimit = 1 << 28;  // as on a GPU

// Dense operands are [batch, heads, length, dim] and packed ones [tokens, heads, dim].
struct Inputs {
  Inputs(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& s, bool is_packed)
      : query("query", q),
        key("key", k, &query),
        value("value", v, &query),
        seed("seed", s, &query),
        packed(is_packed) {
    const int64_t rank = packed ? 3 : 4;
    query.is_float().has_rank(rank);
    key.has_dtype(query.dtype()).has_rank(rank);
    value.has_dtype(query.dtype()).has_rank(rank);
    Shape key_shape = with_last(key.shape(), query.size(-1));
    if (!packed) key_shape[0] = query.size(0);
    key.has_shape(key_shape);
    const int64_t heads = query.size(1), key_heads = key.size(1);
    require(key_heads > 0 ? heads % key_heads == 0 : heads == 0, "key has ", key_heads,
            " heads and query has ", heads, ": query heads must be a multiple of key heads");
    value.has_shape(with_last(key_shape, value.size(-1)));
    for (const auto& [name, size] :
         {std::pair{"query", query.size(-1)}, {"value", value.size(-1)}}) {
      require(size >= 1 && size <= kMaxHeadSize, name, " has head size ", size,
              ", and the kernels take 1 to ", kMaxHeadSize);
    }
    const int64_t along = packed ? 0 : 2;
    for (const auto& [name, length] :
         {std::pair{"query", query.size(along)}, {"key", key.size(along)}}) {
      require(length < kLengthLimit, name, " has ", length, " tokens, and the limit is ",
              kLengthLimit - 1);
    }
    query.is_within_limits();
  }

  View view(const Operand& operand) const {
    return packed ? operand.packed_view() : operand.view();
  }

  // A tensor with `like`'s layout: token-major input gives token-major output, which the next
  // projection reads without a copy.
  Operand allocate_like(const Operand& like, int64_t dim) const {
    const bool token_major = !packed && like.stride(1) < like.stride(2);
    return like.allocate(with_last(like.shape(), dim), like.dtype(),
                         token_major ? Shape{0, 2, 1, 3} : Shape{});
  }

  Shape stats_shape() const {
    return packed ? Shape{query.size(1), 2, query.size(0)}
                  : Shape{query.size(0), query.size(1), 2, query.size(2)};
  }

  AttentionArgs args(double scale, Band band, double dropout_p, double softcap) const {
    AttentionArgs args = {};
    args.query = view(query);
    args.key = view(key);
    args.value = view(value);
    args.seed = seed.view();
    args.longest_query = args.query.rows;
    args.scale = scale;
    args.softcap = checked_softcap(softcap);
    args.band = band;
    args.dropout = dropout_rate(dropout_p, seed);
    return args;
  }

  const Operand query, key, value, seed;
  const bool packed;
};

void add_masks(AttentionArgs& args, const Operand& lead, const MaybeTensor& bias,
               const MaybeTensor& mask, const MaybeTensor& key_mask) {
  Shape shape = with_last(lead.shape(), args.key.rows);
  args.bias = Operand("bias", bias, &lead).is_float().broadcast_view(shape);
  args.mask = Operand("attn_mask", mask, &lead).has_dtype(DType::Bool).broadcast_view(shape);
  shape[2] = 1;
  args.key_mask = Operand("key_mask", key_mask, &lead).has_dtype(DType::Bool).broadcast_view(shape);
}

// Returns the longest sequence's length.
int64_t check_offsets(const char* name, const View& starts, int64_t tokens, const char* limit_name,
                      int64_t limit) {
  int64_t previous = 0, longest = 0;
  for (int64_t i = 0; i < starts.cols; ++i) {
    int32_t offset;
    std::memcpy(&offset, starts.at(0, i), sizeof offset);
    require(i > 0 || offset == 0, name, " must start at 0, not ", int64_t(offset));
    require(offset >= previous, name, " must not decrease, but does at index ", i);
    longest = most(longest, offset - previous);
    previous = offset;
  }
  require(previous == tokens, name, " must end at the token count ", tokens, ", not ", previous);
  require(longest <= limit, limit_name, " is ", limit, ", but a sequence has length ", longest);
  return longest;
}

void add_offsets(AttentionArgs& args, const Operand& lead, const Tensor& cu_seqlens_q,
                 const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k) {
  const Operand q_starts("cu_seqlens_q", cu_seqlens_q, &lead);
  const Operand k_starts("cu_seqlens_k", cu_seqlens_k, &lead);
  args.q_starts = q_starts.has_dtype(DType::Int32).has_rank(1).view();
  require(q_starts.size(0) > 0, "cu_seqlens_q must hold at least its leading 0");
  const int64_t sequences = q_starts.size(0) - 1, heads = most(args.query.heads, 1);
  require(sequences <= (kSizeLimit - 1) / heads, "cu_seqlens_q has ", sequences,
          " sequences, and the limit for these heads is ", (kSizeLimit - 1) / heads);
  args.k_starts = k_starts.has_dtype(DType::Int32).has_shape(q_starts.shape()).view();
  args.longest_query =
      check_offsets("cu_seqlens_q", args.q_starts, args.query.rows, "max_seqlen_q", max_seqlen_q);
  check_offsets("cu_seqlens_k", args.k_starts, args.key.rows, "max_seqlen_k", max_seqlen_k);
}

TensorPair forward(const Inputs& inputs, AttentionArgs args) {
  const Operand out = inputs.allocate_like(inputs.query, inputs.value.size(-1));
  const Operand stats = inputs.query.allocate(inputs.stats_shape(), DType::Float32);
  args.out = inputs.view(out);
  args.stats = stats.view();
  if (!out.is_empty()) cpu::kernels().attention(args);
  return {out.tensor(), stats.tensor()};
}

TensorTriple backward(const Inputs& inputs, AttentionBackwardArgs args, const Tensor& grad_out,
                      const Tensor& out, const Tensor& stats, int64_t needs) {
  const Operand& query = inputs.query;
  const auto like_out = [&](const char* name, const Tensor& tensor) {
    const Shape shape = with_last(query.shape(), inputs.value.size(-1));
    return inputs.view(Operand(name, tensor, &query).has_dtype(query.dtype()).has_shape(shape));
  };
  args.grad_out = like_out("grad_out", grad_out);
  args.forward.out = like_out("out", out);
  args.forward.stats = Operand("stats", stats, &query)
                           .has_dtype(DType::Float32)
                           .has_shape(inputs.stats_shape())
                           .view();
  const auto gradient = [&](const Operand& like, int index, View& view) {
    if (!is_needed(needs, index)) return like.nothing(like.dtype()).tensor();
    Tensor tensor = inputs.allocate_like(like, like.size(-1)).tensor();
    view = inputs.view(Operand("gradient", tensor));
    return query.tensor().numel() > 0 ? tensor : torch::stable::zero_(tensor);
  };
  const TensorTriple grads = {gradient(query, 0, args.grad_query),
                              gradient(inputs.key, 1, args.grad_key),
                              gradient(inputs.value, 2, args.grad_value)};
  if (query.tensor().numel() > 0) cpu::kernels().attention_backward(args);
  return grads;
}

}  // namespace

TensorPair attention_forward(Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                             MaybeTensor mask, MaybeTensor key_mask, MaybeTensor seed, double scale,
                             int64_t left, int64_t right, bool bottom_right, double dropout_p,
                             double softcap) {
  const Inputs inputs(query, key, value, seed, false);
  AttentionArgs args = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  add_masks(args, inputs.query, bias, mask, key_mask);
  return forward(inputs, args);
}

TensorPair packed_attention_forward(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q,
                                    Tensor cu_seqlens_k, MaybeTensor seed, int64_t max_seqlen_q,
                                    int64_t max_seqlen_k, double scale, int64_t left, int64_t right,
                                    bool bottom_right, double dropout_p, double softcap) {
  const Inputs inputs(query, key, value, seed, true);
  AttentionArgs args = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  add_offsets(args, inputs.query, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
  return forward(inputs, args);
}

TensorQuad attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query, Tensor key,
                              Tensor value, MaybeTensor bias, MaybeTensor mask,
                              MaybeTensor key_mask, MaybeTensor seed, double scale, int64_t left,
                              int64_t right, bool bottom_right, double dropout_p, double softcap,
                              int64_t needs) {
  const Inputs inputs(query, key, value, seed, false);
  AttentionBackwardArgs args = {};
  args.forward = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  add_masks(args.forward, inputs.query, bias, mask, key_mask);
  const bool for_bias = bias && is_needed(needs, 3);
  Tensor grad_bias =
      inputs.query.allocate(for_bias ? Operand("bias", bias).shape() : Shape{0}, DType::Float32)
          .tensor();
  torch::stable::zero_(grad_bias);
  // A bias that is the same for every key moves no weight, so its gradient stays zero.
  if (for_bias && bias->size(3) > 1) {
    args.grad_bias = Operand("grad_bias", grad_bias)
                         .broadcast_view(with_last(inputs.query.shape(), args.forward.key.rows));
  }
  return std::tuple_cat(backward(inputs, args, grad_out, out, stats, needs), std::tuple(grad_bias));
}

TensorTriple packed_attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query,
                                       Tensor key, Tensor value, Tensor cu_seqlens_q,
                                       Tensor cu_seqlens_k, MaybeTensor seed, int64_t max_seqlen_q,
                                       int64_t max_seqlen_k, double scale, int64_t left,
                                       int64_t right, bool bottom_right, double dropout_p,
                                       double softcap, int64_t needs) {
  const Inputs inputs(query, key, value, seed, true);
  AttentionBackwardArgs args = {};
  args.forward = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  add_offsets(args.forward, inputs.query, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
  return backward(inputs, args, grad_out, out, stats, needs);
}

}  // namespace tk

#include <cstring>

#include "../cpu/kernels.h"
#include "heads.h"
#include "ops.h"

namespace tk {
namespace {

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
      require((size >= 1 && size <= kMaxHeadSize) || query.is_stand_in(), name, " has head size ",
              size, ", and the kernels take 1 to ", kMaxHeadSize);
    }
    const int64_t along = packed ? 0 : 2;
    for (const auto& [name, length] :
         {std::pair{"query", query.size(along)}, {"key", key.size(along)}}) {
      require(length < kLengthLimit || query.is_stand_in(), name, " has ", length,
              " tokens, and the limit is ", kLengthLimit - 1);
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

// `scores` is [sequences, heads, queries, keys].
void add_biases(AttentionArgs& args, const Operand& query, const Shape& scores,
                const MaybeTensor& bias, const MaybeTensor& alibi_slopes,
                const MaybeTensor& sinks) {
  args.bias = Operand("bias", bias, &query).is_float().broadcast_view(scores);
  args.alibi_slopes = Operand("alibi_slopes", alibi_slopes, &query)
                          .has_dtype(DType::Float32)
                          .broadcast_view({scores[0], scores[1]});
  args.sinks = Operand("sinks", sinks, &query).is_float().has_shape({scores[1]}).view();
}

// A row of blocks is padded, so that Triton compiles for the same strides at any length.
Shape blocks_shape(Shape mask) {
  mask[2] = ceil_div(mask[2], kMaskBlock);
  mask[3] = round_up(ceil_div(mask[3], kMaskBlock), 16);
  return mask;
}

void add_masks(AttentionArgs& args, const Operand& query, Shape scores, const MaybeTensor& mask,
               const MaybeTensor& mask_blocks, const MaybeTensor& key_mask) {
  args.mask = Operand("attn_mask", mask, &query).has_dtype(DType::Bool).broadcast_view(scores);
  if (const Operand blocks("mask_blocks", mask_blocks, &query); blocks) {
    require(bool(mask), "mask_blocks was given without attn_mask");
    const Shape shape = blocks_shape(scores);
    blocks.has_dtype(DType::Int32).has_rank(4);
    blocks.has_shape({blocks.size(0), blocks.size(1), shape[2], shape[3]});
    args.mask_blocks = blocks.broadcast_view(shape);
  }
  scores[2] = 1;
  args.key_mask =
      Operand("key_mask", key_mask, &query).has_dtype(DType::Bool).broadcast_view(scores);
}

// Returns the longest sequence's length.
int64_t read_offsets(const std::string& side, const View& starts, int64_t tokens, int64_t limit) {
  int64_t previous = 0, longest = 0;
  for (int64_t i = 0; i < starts.cols; ++i) {
    int32_t offset;
    std::memcpy(&offset, starts.at(0, i), sizeof offset);
    require(i > 0 || offset == 0, "cu_seqlens_", side, " must start at 0, not ", int64_t(offset));
    require(offset >= previous, "cu_seqlens_", side, " must not decrease, but does at index ", i);
    longest = most(longest, offset - previous);
    previous = offset;
  }
  require(previous == tokens, "cu_seqlens_", side, " must end at the token count ", tokens,
          ", not ", previous);
  require(longest <= limit, "max_seqlen_", side, " is ", limit, ", but a sequence has length ",
          longest);
  return longest;
}

// Returns the shape that a bias broadcasts to. The CPU reads the offsets even if they are trusted.
Shape add_offsets(Mode mode, AttentionArgs& args, const Operand& query, const Tensor& cu_seqlens_q,
                  const Tensor& cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k) {
  const Operand q_starts("cu_seqlens_q", cu_seqlens_q, &query);
  const Operand k_starts("cu_seqlens_k", cu_seqlens_k, &query);
  args.q_starts = q_starts.has_dtype(DType::Int32).has_rank(1).view();
  require(q_starts.size(0) > 0, "cu_seqlens_q must hold at least its leading 0");
  const int64_t sequences = q_starts.size(0) - 1, heads = most(args.query.heads, 1);
  require(sequences <= (kSizeLimit - 1) / heads || query.is_stand_in(), "cu_seqlens_q has ",
          sequences, " sequences, and the limit for these heads is ", (kSizeLimit - 1) / heads);
  args.k_starts = k_starts.has_dtype(DType::Int32).has_shape(q_starts.shape()).view();
  for (const auto& [side, limit, tokens] :
       {std::tuple{"q", max_seqlen_q, args.query.rows}, {"k", max_seqlen_k, args.key.rows}}) {
    const bool fits = sequences > 0 ? limit >= ceil_div(tokens, sequences) : tokens == 0;
    require(limit >= 0 && fits, "max_seqlen_", side, " is ", limit, " and cu_seqlens_", side,
            " has ", sequences, " sequences, which cannot hold ", tokens, " tokens");
  }
  if (mode == Mode::Run) {
    args.longest_query = read_offsets("q", args.q_starts, args.query.rows, max_seqlen_q);
    read_offsets("k", args.k_starts, args.key.rows, max_seqlen_k);
  }
  return {sequences, args.query.heads, max_seqlen_q, max_seqlen_k};
}

TensorPair forward(Mode mode, const Inputs& inputs, AttentionArgs args) {
  if (mode == Mode::Check) return {};
  const Operand out = inputs.allocate_like(inputs.query, inputs.value.size(-1));
  const Operand stats = inputs.query.allocate(inputs.stats_shape(), DType::Float32);
  args.out = inputs.view(out);
  args.stats = stats.view();
  if (!out.is_empty()) cpu::kernels().attention(args);
  return {out.tensor(), stats.tensor()};
}

// The gradients of query, key and value, each on its own.
TensorTriple apart_gradients(const Inputs& inputs, AttentionBackwardArgs& args, int64_t needs) {
  const auto gradient = [&](const Operand& like, int index, View& view) {
    if (!is_needed(needs, index)) return like.nothing(like.dtype()).tensor();
    const Operand grad = inputs.allocate_like(like, like.size(-1));
    view = inputs.view(grad);
    return grad.tensor();
  };
  return {gradient(inputs.query, 0, args.grad_query), gradient(inputs.key, 1, args.grad_key),
          gradient(inputs.value, 2, args.grad_value)};
}

// The same in one tensor, as the gradient of one projection that makes all three would lie.
TensorTriple joined_gradients(const Inputs& inputs, AttentionBackwardArgs& args) {
  const Operand& query = inputs.query;
  const int64_t heads = query.size(1) + 2 * inputs.key.size(1);
  const Operand all =
      query.allocate(inputs.packed ? Shape{query.size(0), heads, query.size(2)}
                                   : Shape{query.size(0), query.size(2), heads, query.size(3)},
                     query.dtype());
  View rest = all.packed_view();
  for (const auto& [view, like] : {std::pair{&args.grad_query, &query},
                                   {&args.grad_key, &inputs.key},
                                   {&args.grad_value, &inputs.value}}) {
    *view = rest;
    view->heads = like->size(1);
    rest.data = rest.matrix(0, view->heads).data;
  }
  return {all.tensor(), query.nothing(query.dtype()).tensor(),
          query.nothing(query.dtype()).tensor()};
}

TensorQuad backward(Mode mode, const Inputs& inputs, AttentionBackwardArgs args,
                    const Tensor& grad_out, const Tensor& out, const Tensor& stats,
                    const MaybeTensor& bias, const Shape& scores, int64_t needs, bool joined) {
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
  const View &queries = args.forward.query, &values = args.forward.value;
  require(!joined || (queries.rows == values.rows && queries.cols == values.cols),
          "joined needs the same tokens and head size in query and value");
  if (mode == Mode::Check) return {};

  const bool for_bias = bias && is_needed(needs, 3);
  Tensor grad_bias =
      query.allocate(for_bias ? Operand("bias", bias).shape() : Shape{0}, DType::Float32).tensor();
  if (for_bias) torch::stable::zero_(grad_bias);
  // A bias that is the same for every key moves no weight, so its gradient stays zero.
  // Against a sink it does, and functional/attention_gradients.py then makes that gradient.
  if (for_bias && bias->size(3) > 1) {
    args.grad_bias = Operand("grad_bias", grad_bias).broadcast_view(scores);
  }
  auto [grad_query, grad_key, grad_value] =
      joined ? joined_gradients(inputs, args) : apart_gradients(inputs, args, needs);
  if (query.is_empty()) {
    for (Tensor* grad : {&grad_query, &grad_key, &grad_value}) torch::stable::zero_(*grad);
  } else {
    cpu::kernels().attention_backward(args);
  }
  return {grad_query, grad_key, grad_value, grad_bias};
}

}  // namespace

TensorPair attention_forward(Mode mode, Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                             MaybeTensor alibi_slopes, MaybeTensor sinks, MaybeTensor attn_mask,
                             MaybeTensor mask_blocks, MaybeTensor key_mask, MaybeTensor seed,
                             double scale, int64_t left, int64_t right, bool bottom_right,
                             double dropout_p, double softcap) {
  const Inputs inputs(query, key, value, seed, false);
  AttentionArgs args = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  const Shape scores = with_last(inputs.query.shape(), args.key.rows);
  add_biases(args, inputs.query, scores, bias, alibi_slopes, sinks);
  add_masks(args, inputs.query, scores, attn_mask, mask_blocks, key_mask);
  return forward(mode, inputs, args);
}

TensorPair packed_attention_forward(Mode mode, Tensor query, Tensor key, Tensor value,
                                    MaybeTensor bias, MaybeTensor alibi_slopes, MaybeTensor sinks,
                                    Tensor cu_seqlens_q, Tensor cu_seqlens_k, MaybeTensor seed,
                                    int64_t max_seqlen_q, int64_t max_seqlen_k, bool, double scale,
                                    int64_t left, int64_t right, bool bottom_right,
                                    double dropout_p, double softcap) {
  const Inputs inputs(query, key, value, seed, true);
  AttentionArgs args = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  const Shape scores =
      add_offsets(mode, args, inputs.query, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
  add_biases(args, inputs.query, scores, bias, alibi_slopes, sinks);
  return forward(mode, inputs, args);
}

TensorQuad attention_backward(Mode mode, Tensor grad_out, Tensor out, Tensor stats, Tensor query,
                              Tensor key, Tensor value, MaybeTensor bias, MaybeTensor alibi_slopes,
                              MaybeTensor sinks, MaybeTensor attn_mask, MaybeTensor mask_blocks,
                              MaybeTensor key_mask, MaybeTensor seed, double scale, int64_t left,
                              int64_t right, bool bottom_right, double dropout_p, double softcap,
                              int64_t needs, bool joined) {
  const Inputs inputs(query, key, value, seed, false);
  AttentionBackwardArgs args = {};
  args.forward = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  const Shape scores = with_last(inputs.query.shape(), args.forward.key.rows);
  add_biases(args.forward, inputs.query, scores, bias, alibi_slopes, sinks);
  add_masks(args.forward, inputs.query, scores, attn_mask, mask_blocks, key_mask);
  return backward(mode, inputs, args, grad_out, out, stats, bias, scores, needs, joined);
}

TensorQuad packed_attention_backward(Mode mode, Tensor grad_out, Tensor out, Tensor stats,
                                     Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                                     MaybeTensor alibi_slopes, MaybeTensor sinks,
                                     Tensor cu_seqlens_q, Tensor cu_seqlens_k, MaybeTensor seed,
                                     int64_t max_seqlen_q, int64_t max_seqlen_k, bool, double scale,
                                     int64_t left, int64_t right, bool bottom_right,
                                     double dropout_p, double softcap, int64_t needs, bool joined) {
  const Inputs inputs(query, key, value, seed, true);
  AttentionBackwardArgs args = {};
  args.forward = inputs.args(scale, {left, right, bottom_right}, dropout_p, softcap);
  const Shape scores = add_offsets(mode, args.forward, inputs.query, cu_seqlens_q, cu_seqlens_k,
                                   max_seqlen_q, max_seqlen_k);
  add_biases(args.forward, inputs.query, scores, bias, alibi_slopes, sinks);
  return backward(mode, inputs, args, grad_out, out, stats, bias, scores, needs, joined);
}

TensorPair summarise_mask(Mode mode, Tensor attn_mask) {
  const Operand mask("attn_mask", attn_mask);
  mask.has_dtype(DType::Bool).has_rank(4).is_within_limits();
  if (mode == Mode::Check) return {};

  const Operand blocks = mask.allocate(blocks_shape(mask.shape()), DType::Int32);
  const Operand seen = mask.allocate({mask.size(0), mask.size(1), 1, mask.size(3)}, DType::Bool);
  if (!seen.is_empty()) cpu::kernels().summarise_mask({mask.view(), blocks.view(), seen.view()});
  return {blocks.tensor(), seen.tensor()};
}

void check_offsets(StringHandle side_name, Tensor cu_seqlens, int64_t tokens, int64_t max_seqlen) {
  const std::string side = take_string(side_name);
  const Operand starts("cu_seqlens", cu_seqlens);
  require(cu_seqlens.is_cpu(), "cu_seqlens must be on the CPU");
  read_offsets(side, starts.has_dtype(DType::Int32).has_rank(1).view(), tokens, max_seqlen);
}

}  // namespace tk

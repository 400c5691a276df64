// The ops as the dispatcher calls them: check the arguments, allocate, run the kernel.
// An op owns its StringHandle, and takes it before anything can throw.
#pragma once

#include "tensors.h"

namespace tk {

// These are the only checks of the ops' operands. The Triton launchers, the fakes and the routes
// through torch's ops call them with Mode::Check, which stops before anything is allocated.
enum class Mode { Run, Check };

using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;
using TensorQuad = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using TensorSextet = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

TensorPair attention_forward(Mode mode, Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                             MaybeTensor alibi_slopes, MaybeTensor sinks, MaybeTensor attn_mask,
                             MaybeTensor mask_blocks, MaybeTensor key_mask, MaybeTensor seed,
                             double scale, int64_t left, int64_t right, bool bottom_right,
                             double dropout_p, double softcap);

TensorPair packed_attention_forward(Mode mode, Tensor query, Tensor key, Tensor value,
                                    MaybeTensor bias, MaybeTensor alibi_slopes, MaybeTensor sinks,
                                    Tensor cu_seqlens_q, Tensor cu_seqlens_k, MaybeTensor seed,
                                    int64_t max_seqlen_q, int64_t max_seqlen_k, bool trusts_offsets,
                                    double scale, int64_t left, int64_t right, bool bottom_right,
                                    double dropout_p, double softcap);

TensorQuad attention_backward(Mode mode, Tensor grad_out, Tensor out, Tensor stats, Tensor query,
                              Tensor key, Tensor value, MaybeTensor bias, MaybeTensor alibi_slopes,
                              MaybeTensor sinks, MaybeTensor attn_mask, MaybeTensor mask_blocks,
                              MaybeTensor key_mask, MaybeTensor seed, double scale, int64_t left,
                              int64_t right, bool bottom_right, double dropout_p, double softcap,
                              int64_t needs, bool joined);

TensorQuad packed_attention_backward(Mode mode, Tensor grad_out, Tensor out, Tensor stats,
                                     Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                                     MaybeTensor alibi_slopes, MaybeTensor sinks,
                                     Tensor cu_seqlens_q, Tensor cu_seqlens_k, MaybeTensor seed,
                                     int64_t max_seqlen_q, int64_t max_seqlen_k,
                                     bool trusts_offsets, double scale, int64_t left, int64_t right,
                                     bool bottom_right, double dropout_p, double softcap,
                                     int64_t needs, bool joined);

TensorPair summarise_mask(Mode mode, Tensor attn_mask);

TensorPair add_norm_forward(Mode mode, Tensor input, MaybeTensor residual, MaybeTensor weight,
                            MaybeTensor bias, MaybeTensor input_scale, MaybeTensor seed, double eps,
                            bool rms, double dropout_p, double input_factor, double weight_offset,
                            bool round_first, bool keep_sum, StringHandle out_dtype);

TensorTriple add_norm_backward(Mode mode, Tensor grad_out, MaybeTensor grad_sum, Tensor sum,
                               MaybeTensor weight, MaybeTensor input, MaybeTensor input_scale,
                               MaybeTensor seed, double eps, bool rms, double dropout_p,
                               double input_factor, double weight_offset, StringHandle input_dtype,
                               int64_t needs);

Tensor linear_forward(Mode mode, Tensor input, Tensor weight, MaybeTensor bias,
                      MaybeTensor residual);

TensorTriple qkv_forward(Mode mode, Tensor input, Tensor w_query, MaybeTensor b_query, Tensor w_key,
                         MaybeTensor b_key, Tensor w_value, MaybeTensor b_value);

void product_into(Mode mode, Tensor out, Tensor left, Tensor right, MaybeTensor start);

TensorPair feed_forward_forward(Mode mode, Tensor input, Tensor w_in, MaybeTensor b_in,
                                MaybeTensor w_gate, MaybeTensor b_gate, Tensor w_out,
                                MaybeTensor b_out, MaybeTensor residual, MaybeTensor seed,
                                StringHandle activation, double dropout_p, bool keep_products);

TensorTriple feed_forward_backward(Mode mode, Tensor grad_out, Tensor w_out, Tensor products,
                                   MaybeTensor seed, StringHandle activation, double dropout_p,
                                   int64_t needs);

TensorPair moe_forward(Mode mode, Tensor input, Tensor expert_indices, Tensor expert_weights,
                       Tensor w_in, MaybeTensor b_in, Tensor w_out, MaybeTensor b_out,
                       MaybeTensor residual, StringHandle activation, StringHandle gate,
                       double limit, double alpha, double up_offset, bool weight_inputs,
                       bool keep_products);

TensorSextet moe_backward(Mode mode, Tensor grad_out, Tensor products, MaybeTensor input,
                          Tensor expert_indices, Tensor expert_weights, Tensor w_in, Tensor w_out,
                          MaybeTensor b_out, StringHandle activation, StringHandle gate,
                          double limit, double alpha, double up_offset, bool weight_inputs,
                          int64_t needs);

TensorPair rotary_forward(Mode mode, Tensor query, MaybeTensor key, Tensor cos, Tensor sin,
                          MaybeTensor query_weight, MaybeTensor key_weight, double eps,
                          double weight_offset, bool round_first, bool interleaved,
                          StringHandle out_dtype);

TensorPair rotary_backward(Mode mode, Tensor grad_query, MaybeTensor grad_key,
                           MaybeTensor grad_value, MaybeTensor query, MaybeTensor key, Tensor cos,
                           Tensor sin, MaybeTensor query_weight, MaybeTensor key_weight, double eps,
                           double weight_offset, bool interleaved, StringHandle input_dtype);

Tensor rotary_into_cache(Mode mode, Tensor query, Tensor key, Tensor value, Tensor cos, Tensor sin,
                         MaybeTensor query_weight, MaybeTensor key_weight, Tensor cached_keys,
                         Tensor cached_values, Tensor start, double eps, double weight_offset,
                         bool round_first, bool interleaved);

TensorPair quantised_linear(
    Mode mode, Tensor input, MaybeTensor norm_weight, MaybeTensor norm_bias, Tensor w_first,
    MaybeTensor b_first, MaybeTensor w_second, MaybeTensor b_second, MaybeTensor w_third,
    MaybeTensor b_third, MaybeTensor residual, MaybeTensor branch_weight,
    MaybeTensor branch_residual, MaybeTensor scales_first, MaybeTensor levels_first,
    MaybeTensor scale_levels_first, MaybeTensor scale_groups_first, MaybeTensor scale_offset_first,
    MaybeTensor scales_second, MaybeTensor levels_second, MaybeTensor scale_levels_second,
    MaybeTensor scale_groups_second, MaybeTensor scale_offset_second, MaybeTensor scales_third,
    MaybeTensor levels_third, MaybeTensor scale_levels_third, MaybeTensor scale_groups_third,
    MaybeTensor scale_offset_third, StringHandle norm, double eps, double weight_offset,
    bool round_first, bool keep_stream, StringHandle activation, bool starts_early);
Tensor quantised_linear_backward(Mode mode, Tensor grad_out, Tensor weight, Tensor scales,
                                 MaybeTensor levels, MaybeTensor scale_levels,
                                 MaybeTensor scale_groups, MaybeTensor scale_offset,
                                 MaybeTensor residual);
Tensor widen_weight(Mode mode, Tensor weight, Tensor scales, MaybeTensor levels,
                    MaybeTensor scale_levels, MaybeTensor scale_groups, MaybeTensor scale_offset,
                    StringHandle dtype);
TensorPair decode_linear(Mode mode, Tensor input, MaybeTensor norm_weight, MaybeTensor norm_bias,
                         Tensor w_first, MaybeTensor b_first, MaybeTensor w_second,
                         MaybeTensor b_second, MaybeTensor w_third, MaybeTensor b_third,
                         MaybeTensor residual, MaybeTensor branch_weight,
                         MaybeTensor branch_residual, StringHandle norm, double eps,
                         double weight_offset, bool round_first, bool keep_stream,
                         StringHandle activation, bool starts_early);

Tensor decode_attention(Mode mode, Tensor query, MaybeTensor key, MaybeTensor value,
                        MaybeTensor cos, MaybeTensor sin, MaybeTensor query_weight,
                        MaybeTensor key_weight, Tensor cached_keys, Tensor cached_values,
                        MaybeTensor position, MaybeTensor bias, MaybeTensor key_mask,
                        MaybeTensor sinks, double scale, double softcap, double eps,
                        double weight_offset, bool round_first, bool interleaved,
                        int64_t rotary_start, bool starts_early);

Tensor dropout_forward(Mode mode, Tensor input, Tensor seed, double dropout_p);

TensorPair cross_entropy_rows(Mode mode, Tensor logits, Tensor target, MaybeTensor factors,
                              MaybeTensor entropy_factors, double label_smoothing,
                              double logit_scale, double softcap, bool with_statistics);

void check_linear_cross_entropy(Tensor input, Tensor weight, MaybeTensor bias, Tensor target,
                                double label_smoothing, double logit_scale, double softcap);

// Reads the values, so they must be on the CPU. `side` is "q" or "k".
void check_offsets(StringHandle side, Tensor cu_seqlens, int64_t tokens, int64_t max_seqlen);

}  // namespace tk

// The ops as the dispatcher calls them: check the arguments, allocate, run the kernel.
// An op owns its StringHandle, and takes it before anything can throw.
#pragma once

#include "tensors.h"

namespace tk {

using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;
using TensorQuad = std::tuple<Tensor, Tensor, Tensor, Tensor>;

TensorPair attention_forward(Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                             MaybeTensor mask, MaybeTensor key_mask, MaybeTensor seed, double scale,
                             int64_t left, int64_t right, bool bottom_right, double dropout_p,
                             double softcap);

TensorPair packed_attention_forward(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q,
                                    Tensor cu_seqlens_k, MaybeTensor seed, int64_t max_seqlen_q,
                                    int64_t max_seqlen_k, double scale, int64_t left, int64_t right,
                                    bool bottom_right, double dropout_p, double softcap);

TensorPair add_norm_forward(Tensor input, MaybeTensor residual, MaybeTensor weight,
                            MaybeTensor bias, MaybeTensor seed, double eps, bool rms,
                            double dropout_p, double weight_offset, bool round_first, bool keep_sum,
                            bool float_out);

Tensor linear_forward(Tensor input, Tensor weight, MaybeTensor bias);

TensorPair feed_forward_forward(Tensor input, Tensor w_in, MaybeTensor b_in, MaybeTensor w_gate,
                                MaybeTensor b_gate, Tensor w_out, MaybeTensor b_out,
                                MaybeTensor seed, StringHandle activation, double dropout_p,
                                bool keep_products);

TensorQuad attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query, Tensor key,
                              Tensor value, MaybeTensor bias, MaybeTensor mask,
                              MaybeTensor key_mask, MaybeTensor seed, double scale, int64_t left,
                              int64_t right, bool bottom_right, double dropout_p, double softcap,
                              int64_t needs);

TensorTriple packed_attention_backward(Tensor grad_out, Tensor out, Tensor stats, Tensor query,
                                       Tensor key, Tensor value, Tensor cu_seqlens_q,
                                       Tensor cu_seqlens_k, MaybeTensor seed, int64_t max_seqlen_q,
                                       int64_t max_seqlen_k, double scale, int64_t left,
                                       int64_t right, bool bottom_right, double dropout_p,
                                       double softcap, int64_t needs);

TensorTriple add_norm_backward(Tensor grad_out, MaybeTensor grad_sum, Tensor sum,
                               MaybeTensor weight, MaybeTensor seed, double eps, bool rms,
                               double dropout_p, double weight_offset, StringHandle input_dtype,
                               int64_t needs);

TensorTriple feed_forward_backward(Tensor grad_out, Tensor w_out, Tensor products, MaybeTensor seed,
                                   StringHandle activation, double dropout_p, int64_t needs);

void product_into(Tensor out, Tensor left, Tensor right, MaybeTensor start);

Tensor dropout_forward(Tensor input, Tensor seed, double dropout_p);

TensorPair rotary_forward(Tensor query, MaybeTensor key, Tensor cos, Tensor sin, bool interleaved,
                          bool transposed);

Tensor cross_entropy_rows(Tensor logits, Tensor target, MaybeTensor factors, double label_smoothing,
                          double logit_scale, double softcap);

}  // namespace tk

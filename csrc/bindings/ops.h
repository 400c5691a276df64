// The ops as the dispatcher calls them: check the arguments, allocate, run the kernel.
#pragma once

#include "tensors.h"

namespace tk {

using TensorPair = std::tuple<Tensor, Tensor>;

TensorPair attention_forward(Tensor query, Tensor key, Tensor value, MaybeTensor bias,
                             MaybeTensor mask, MaybeTensor key_mask, MaybeTensor seed, double scale,
                             int64_t left, int64_t right, bool bottom_right, double dropout_p);

TensorPair packed_attention_forward(Tensor query, Tensor key, Tensor value, Tensor cu_seqlens_q,
                                    Tensor cu_seqlens_k, MaybeTensor seed, int64_t max_seqlen_q,
                                    int64_t max_seqlen_k, double scale, int64_t left, int64_t right,
                                    bool bottom_right, double dropout_p);

TensorPair add_norm_forward(Tensor input, MaybeTensor residual, MaybeTensor weight,
                            MaybeTensor bias, MaybeTensor seed, double eps, bool rms,
                            double dropout_p, bool keep_sum, bool float_out);

Tensor linear_forward(Tensor input, Tensor weight, MaybeTensor bias);

TensorPair feed_forward_forward(Tensor input, Tensor w_in, MaybeTensor b_in, MaybeTensor w_gate,
                                MaybeTensor b_gate, Tensor w_out, MaybeTensor b_out,
                                MaybeTensor seed, std::string activation, double dropout_p,
                                bool keep_products);

}  // namespace tk

// This instruction set's entries in the kernel table.
#pragma once

#include "../kernels.h"

namespace tk::cpu::TK_ISA {

void attention(const AttentionArgs& args);
void summarise_mask(const MaskSummaryArgs& args);
void norm(const NormArgs& args);
void product(const ProductArgs& args);
void qkv(const QkvArgs& args);
void feed_forward(const FeedForwardArgs& args);
void moe(const MoeArgs& args);
void decode_linear(const DecodeLinearArgs& args);
void dropout(const DropoutArgs& args);
void rotary(const RotaryArgs& args);
void cross_entropy(const CrossEntropyArgs& args);
void attention_backward(const AttentionBackwardArgs& args);
void norm_backward(const NormBackwardArgs& args);
void feed_forward_backward(const FeedForwardBackwardArgs& args);
void moe_backward(const MoeBackwardArgs& args);
void rotary_backward(const RotaryBackwardArgs& args);
void quantised_linear_backward(const QuantisedBackwardArgs& args);
void widen_weight(const WidenArgs& args);
double burn(DType dtype, int64_t steps);

}  // namespace tk::cpu::TK_ISA

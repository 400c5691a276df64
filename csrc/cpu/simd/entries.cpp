#include "entries.h"

namespace tk::cpu::TK_ISA {

extern const Kernels table;
const Kernels table = {attention,
                       summarise_mask,
                       norm,
                       product,
                       qkv,
                       feed_forward,
                       moe,
                       decode_linear,
                       dropout,
                       rotary,
                       cross_entropy,
                       attention_backward,
                       norm_backward,
                       feed_forward_backward,
                       moe_backward,
                       rotary_backward,
                       quantised_linear_backward,
                       widen_weight,
                       burn};

}  // namespace tk::cpu::TK_ISA

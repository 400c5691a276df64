#include "entries.h"

namespace tk::cpu::TK_ISA {

extern const Kernels table;
const Kernels table = {attention,     norm,
                       product,       feed_forward,
                       dropout,       rotary,
                       cross_entropy, attention_backward,
                       norm_backward, feed_forward_backward,
                       burn};

}  // namespace tk::cpu::TK_ISA

#include "entries.h"

namespace tk::cpu::TK_ISA {

extern const Kernels table;
const Kernels table = {attention, norm, linear, feed_forward, burn};

}  // namespace tk::cpu::TK_ISA

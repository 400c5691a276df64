// This instruction set's entries in the kernel table.
#pragma once

#include "../kernels.h"

namespace tk::cpu::TK_ISA {

void attention(const AttentionArgs& args);
void norm(const NormArgs& args);
void linear(const LinearArgs& args);
void feed_forward(const FeedForwardArgs& args);
double burn(DType dtype, int64_t steps);

}  // namespace tk::cpu::TK_ISA

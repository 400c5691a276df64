// Products for a handful of tokens. Their cost is reading the weights, so the weights run along the
// vector lanes, straight from memory, and the threads split them.
#pragma once

#include "partition.h"

namespace tk::cpu::TK_ISA {

TK_INLINE bool is_thin(const Matrix& input, const Matrix& weight) {
  // Where gemm.h's product draws level. It has to copy a transposed weight, and gains from pairs.
  const int64_t limit = (weight.rows_are_dense() ? 12 : 24) >> uses_pairs(weight.dtype);
  return input.rows <= limit && (weight.rows_are_dense() || weight.transposed().rows_are_dense());
}

// Cuts the outputs, each part of which is shared by `repeats` tasks.
TK_INLINE Partition output_blocks(int64_t outputs, int64_t tokens, int64_t repeats) {
  constexpr int64_t kUnit = 32;
  constexpr int64_t kMaxSums = 1 << 16;  // per task, so that they stay in L2
  return balanced(outputs, kUnit, ceil_div(outputs * tokens, kMaxSums), repeats);
}

// out = start + input * weight^T + residual, on all threads. The dtypes may differ.
void thin_linear(const Matrix& input, const Matrix& weight, const Matrix& start, const Matrix& out,
                 const Matrix& residual = {});

}  // namespace tk::cpu::TK_ISA

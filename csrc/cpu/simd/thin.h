// Products for a handful of tokens. Their cost is reading the weights, so the weights run along the
// vector lanes, straight from memory, and the threads split them.
#pragma once

#include "tile.h"

namespace tk::cpu::TK_ISA {

constexpr int kThinTokens = 4;

TK_INLINE bool is_thin(const Matrix& input, const Matrix& weight) {
  return input.rows <= kThinTokens &&
         (weight.rows_are_dense() || weight.transposed().rows_are_dense());
}

// out = start + input * weight^T, on all threads. The dtypes may differ.
void thin_linear(const Matrix& input, const Matrix& weight, const Matrix& start, const Matrix& out);

}  // namespace tk::cpu::TK_ISA

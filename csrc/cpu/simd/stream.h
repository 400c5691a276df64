// Products of a few tokens with a matrix that is read once, straight from memory: a weight, or a
// cache of keys or values. The matrix runs along the vector lanes, and must have dense rows.
#pragma once

#include "functions.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {

// Calls `pass(first token, count as a Constant)` on groups of Size tokens, then on the rest.
template <int Size, class Pass>
TK_INLINE void each_group(int64_t tokens, const Pass& pass, int64_t first = 0) {
  // Two middling groups keep the arithmetic units busier than a full one and a lone token.
  for (; tokens - first >= Size && (Size < 3 || tokens - first != Size + 1); first += Size) {
    pass(first, Constant<Size>{});
  }
  if constexpr (Size > 1) each_group<Size - 1>(tokens, pass, first);
}

// out[token, row] = input[token, :] . matrix[row, :]. The input's padding must be zeros.
void dot_rows(const Tile& input, const Matrix& matrix, const Tile& out);
// out[token, :] += input[token, row] * matrix[row, :], for every row.
void add_rows(const Tile& input, const Matrix& matrix, const Tile& out);

// add_rows keeps one running sum, whose error would pass torch's over many more rows than this.
constexpr int64_t kMaxAddedRows = 512;

}  // namespace tk::cpu::TK_ISA

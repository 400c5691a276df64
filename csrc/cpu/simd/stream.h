// Products of a few tokens with a matrix that is read once, straight from memory: a weight, or a
// cache of keys or values. The matrix runs along the vector lanes, and must have dense rows.
#pragma once

#include "tile.h"

namespace tk::cpu::TK_ISA {

// out[token, row] = input[token, :] . matrix[row, :]. The input's padding must be zeros.
void dot_rows(const Tile& input, const Matrix& matrix, const Tile& out);
// out[token, :] += input[token, row] * matrix[row, :], for every row.
void add_rows(const Tile& input, const Matrix& matrix, const Tile& out);

// add_rows keeps one running sum, whose error would pass torch's over many more rows than this.
constexpr int64_t kMaxAddedRows = 512;

}  // namespace tk::cpu::TK_ISA

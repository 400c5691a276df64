// Products of whole tensors, built on gemm.h.
#pragma once

#include "partition.h"

namespace tk::cpu::TK_ISA {

// A panel of this many rows and a result tile of as many share the L2 cache.
constexpr int64_t kBlockRows = 1024;
// Row blocks start on whole strips and on whole vectors.
constexpr int64_t kRowUnit = 48;

// Multiplies by one narrow [depth, cols] matrix again and again. The
// matrix is packed once if it fits a block.
class RightOperand {
 public:
  RightOperand(Scratch& scratch, const Matrix& right, bool paired, int64_t block_rows = kBlockRows);
  // out = start + left * right. `start` may be absent.
  void multiply(const Matrix& left, const Matrix& start, const Tile& out);

 private:
  Matrix right_;
  Partition blocks_;
  Tile room_;
  Panel panel_;
  int64_t packed_block_ = -1;
};

}  // namespace tk::cpu::TK_ISA

// Dropout on tiles, from the stream that philox.h defines.
#pragma once

#include "../../args.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {

class Dropout {
 public:
  TK_INLINE Dropout(const DropoutRate& rate, const Matrix& seed, int64_t plane = 0)
      : rate_(rate), seed_(seed ? load_as<uint64_t>(seed.data) : 0), plane_(plane) {}

  TK_INLINE explicit operator bool() const { return rate_.threshold != 0; }

  // The tile holds a block of the plane. `first_col` is a multiple of 32.
  void apply_to_rows(const Tile& tile, int64_t first_row, int64_t first_col = 0) const;
  // The tile holds a block of the plane, transposed.
  void apply_to_transposed(const Tile& tile, int64_t first_row, int64_t first_col) const;

 private:
  DropoutRate rate_;
  uint64_t seed_;
  uint32_t plane_;
};

}  // namespace tk::cpu::TK_ISA

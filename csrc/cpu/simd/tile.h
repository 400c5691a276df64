// Tiles are the kernels' own float32 blocks. Tensors of any dtype and strides enter and leave the
// kernels only through `read` and `write`.
#pragma once

#include "../scratch.h"
#include "vec.h"

namespace tk::cpu::TK_ISA {

// Row-major, with rows padded to whole vectors.
struct Tile {
  float* data;
  int64_t rows, cols, pitch;

  static TK_INLINE Tile allocate(Scratch& scratch, int64_t rows, int64_t cols) {
    const int64_t pitch = round_up(cols, kLanes);
    return {scratch.floats(rows * pitch), rows, cols, pitch};
  }
  TK_INLINE float* row(int64_t r) const { return data + r * pitch; }
  // The same memory as a tile of another shape, which must be no larger.
  TK_INLINE Tile shaped(int64_t new_rows, int64_t new_cols) const {
    return {data, new_rows, new_cols, round_up(new_cols, kLanes)};
  }
  TK_INLINE Tile slice_rows(int64_t first, int64_t count) const {
    return {row(first), least(count, rows - first), cols, pitch};
  }
  TK_INLINE Tile slice_cols(int64_t first, int64_t count) const {
    return {data + first, rows, least(count, cols - first), pitch};
  }
  TK_INLINE Matrix matrix() const {
    return {reinterpret_cast<char*>(data), DType::Float32, rows, cols, pitch * 4, 4};
  }
};

void fill(const Tile& tile, float value);
void scale(const Tile& tile, float factor);
// Pads each row with zeros. An absent matrix reads as zeros, and a Bool one as zero or not.
void read(const Matrix& from, const Tile& to);
float read_one(const Matrix& from, int64_t row, int64_t col);
// Writing to an absent matrix does nothing.
void write(const Tile& from, const Matrix& to);
// Writes the tile plus `addend`, which may be absent or be `to`.
void write_sum(const Tile& from, const Matrix& addend, const Matrix& to);

}  // namespace tk::cpu::TK_ISA

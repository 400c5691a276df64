// Strided windows on memory. Torch-free, so that kernels also build for emulators.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TK_INLINE __host__ __device__ __forceinline__
#else
// Never emitted as a symbol: the linker could hand an AVX-512 copy to a processor without it.
#define TK_INLINE inline __attribute__((always_inline))
#endif

namespace tk {

enum class DType : int32_t { Float32, BFloat16, Float16, Bool, Int32, Int64, Float64, Int8, UInt8 };

TK_INLINE constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Bool:
    case DType::Int8:
    case DType::UInt8:
      return 1;
    case DType::BFloat16:
    case DType::Float16:
      return 2;
    case DType::Int64:
    case DType::Float64:
      return 8;
    default:
      return 4;
  }
}

TK_INLINE constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
TK_INLINE constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
TK_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TK_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Strides are in bytes and `data` may have any alignment: checkpoints are mapped where they lie.
// A null `data` is an absent operand, and stays null through every slice.
struct Matrix {
  char* data;
  DType dtype;
  int64_t rows, cols, row_stride, col_stride;

  TK_INLINE explicit operator bool() const { return data != nullptr; }
  TK_INLINE char* at(int64_t row, int64_t col) const {
    return data ? data + row * row_stride + col * col_stride : nullptr;
  }
  TK_INLINE bool rows_are_dense() const { return col_stride == size_of(dtype); }
  TK_INLINE Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
  // Slices stop at the edge, so callers need no separate case for the last block.
  TK_INLINE Matrix slice_rows(int64_t first, int64_t count) const {
    return {at(first, 0), dtype, least(count, rows - first), cols, row_stride, col_stride};
  }
  TK_INLINE Matrix slice_cols(int64_t first, int64_t count) const {
    return {at(0, first), dtype, rows, least(count, cols - first), row_stride, col_stride};
  }
  TK_INLINE Matrix repeat_row(int64_t count) const {
    return {data, dtype, count, cols, 0, col_stride};
  }
};

// A [batch, head] grid of matrices. Operands of lower rank are a grid of one.
struct View : Matrix {
  int64_t batches, heads, batch_stride, head_stride;

  TK_INLINE Matrix matrix(int64_t batch, int64_t head) const {
    Matrix m = *this;
    if (data) m.data += batch * batch_stride + head * head_stride;
    return m;
  }
};

}  // namespace tk

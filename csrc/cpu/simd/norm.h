// Rows and their statistics, shared by the norm's forward and backward passes.
#pragma once

#include "element.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {

// A matrix's rows as float32, one at a time: where they lie if they already are, or else in a
// buffer.
class RowBuffer {
 public:
  TK_INLINE RowBuffer(Scratch& scratch, const Matrix& m, int64_t width, bool may_alias = true)
      : m_(m),
        is_float_(may_alias && m && m.dtype == DType::Float32 && m.rows_are_dense() &&
                  reinterpret_cast<uintptr_t>(m.data) % 4 == 0),
        in_place_(is_float_ && width % kLanes == 0),
        rows_read_in_place_(in_place_ ? m.rows
                            : is_float_ && m.row_stride > 0
                                ? m.rows - ceil_div(sizeof(Vec), m.row_stride)
                                : 0),
        buffer_(Tile::allocate(scratch, 1, width)) {}

  TK_INLINE Tile target(int64_t row) const { return in_place_ ? in_memory(row) : buffer_; }
  // The lanes past the row's end may hold anything, since a later row can follow it in memory.
  TK_INLINE Tile read(int64_t row) const {
    if (row < rows_read_in_place_) return in_memory(row);
    TK_ISA::read(m_.slice_rows(row, 1), buffer_);
    return buffer_;
  }
  // Makes a row from its vectors, in place of `target` and `commit` if no later pass changes it.
  template <class Term>
  TK_INLINE void assign(int64_t row, const Term& term) const {
    float* to = is_float_ ? in_memory(row).data : buffer_.data;
    const int64_t width = buffer_.cols, whole = is_float_ ? width / kLanes * kLanes : width;
    for (int64_t c = 0; c < whole; c += kLanes) store(to + c, term(c));
    if (whole < width) {
      Element<DType::Float32>::scatter(m_.at(row, whole), sizeof(float), width - whole,
                                       term(whole));
    }
    if (!is_float_) write(buffer_, m_.slice_rows(row, 1));
  }
  // Call it once the row's target is filled.
  TK_INLINE void commit(int64_t row) const {
    if (!in_place_) write(buffer_, m_.slice_rows(row, 1));
  }

 private:
  TK_INLINE Tile in_memory(int64_t row) const {
    return {reinterpret_cast<float*>(m_.at(row, 0)), 1, buffer_.cols, buffer_.pitch};
  }

  Matrix m_;
  bool is_float_, in_place_;
  int64_t rows_read_in_place_;
  Tile buffer_;
};

// A row to fetch from memory while another is worked on in L1.
struct Upcoming {
  const char* first;
  int64_t stride;

  TK_INLINE Upcoming(const Matrix& m, int64_t row)
      : first(m ? m.at(least(row, m.rows - 1), 0) : reinterpret_cast<const char*>(this)),
        stride(m ? m.col_stride : 0) {}
  TK_INLINE void fetch(int64_t col) const { __builtin_prefetch(first + col * stride); }
};

// Two sums that share one pass over a row.
struct TwoTerms {
  Vec first, second;

  TK_INLINE TwoTerms operator+(TwoTerms other) const {
    return {first + other.first, second + other.second};
  }
};
struct TwoSums {
  float first, second;
};

TK_INLINE TwoSums sum(TwoTerms v) { return {sum(v.first), sum(v.second)}; }
TK_INLINE Vec first_lanes(Vec v, int32_t count) { return lane_numbers() < count ? v : Vec{}; }
TK_INLINE TwoTerms first_lanes(TwoTerms v, int32_t count) {
  return {first_lanes(v.first, count), first_lanes(v.second, count)};
}

// Adds up term(c) over a row's vectors. Sums are nested, which hides their latency and keeps their
// error small at any width.
template <class Term>
TK_INLINE auto sum_over_row(int64_t width, const Term& term) {
  constexpr int64_t kGroup = 4 * kLanes, kBlock = 16 * kGroup;
  decltype(term(0)) total = {};
  int64_t c = 0;
  while (c + kGroup <= width) {
    decltype(total) block = {};
    for (const int64_t end = least(c + kBlock, width); c + kGroup <= end; c += kGroup) {
      block =
          block + ((term(c) + term(c + kLanes)) + (term(c + 2 * kLanes) + term(c + 3 * kLanes)));
    }
    total = total + block;
  }
  for (; c < width; c += kLanes) total = total + first_lanes(term(c), width - c);
  return sum(total);
}

template <class E>
TK_INLINE Vec rounded(Vec x) {
  char bytes[sizeof(Vec)];
  E::store(bytes, x);
  return E::load(bytes);
}

struct Moments {
  float mean, inverse_deviation;
};

// The variance is taken about the mean: E[x^2] - E[x]^2 cancels when the mean is large.
// `ahead` is fetched meanwhile: memory stays busy only if every pass over a row asks for some.
template <class... Ahead>
TK_INLINE Moments moments(const float* row, int64_t width, float eps, bool rms, Ahead... ahead) {
  const float mean =
      rms ? 0 : sum_over_row(width, [&](int64_t c) { return load(row + c); }) / width;
  const float squares = sum_over_row(width, [&](int64_t c) {
    (ahead.fetch(c), ...);
    const Vec centred = load(row + c) - mean;
    return centred * centred;
  });
  return {mean, 1 / __builtin_sqrtf(squares / width + eps)};
}

// A norm's weight as a row of float32. An absent weight is all ones.
TK_INLINE Tile read_weight(Scratch& scratch, const Matrix& weight, float offset, int64_t width) {
  const Tile tile = Tile::allocate(scratch, 1, width);
  weight ? read(weight, tile) : fill(tile, 1);
  for (int64_t c = 0; weight && offset && c < width; c += kLanes)
    store(tile.data + c, load(tile.data + c) + offset);
  return tile;
}

// What the input is multiplied by, as a row. Null if that is 1.
TK_INLINE const float* read_input_scale(Scratch& scratch, const Matrix& vector, float factor,
                                        int64_t width) {
  if (!vector && factor == 1) return nullptr;
  const Tile tile = read_weight(scratch, vector, 0, width);
  scale(tile, factor);
  return tile.data;
}

TK_INLINE void multiply_row(const Tile row, const float* factors) {
  for (int64_t c = 0; factors && c < row.cols; c += kLanes) {
    store(row.data + c, load(row.data + c) * load(factors + c));
  }
}

}  // namespace tk::cpu::TK_ISA

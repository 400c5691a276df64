#include "tile.h"

#include "element.h"

namespace tk::cpu::TK_ISA {
namespace {

template <class E>
void read_rows(const Matrix from, const Tile to) {
  const int64_t whole = from.col_stride == E::kSize ? from.cols / kLanes * kLanes : 0;
  for (int64_t r = 0; r < from.rows; ++r) {
    const char* source = from.at(r, 0);
    int64_t c = 0;
    for (; c < whole; c += kLanes) store(to.row(r) + c, E::load(source + c * E::kSize));
    for (; c < from.cols; c += kLanes) {
      store(to.row(r) + c, E::gather(from.at(r, c), from.col_stride, least(kLanes, from.cols - c)));
    }
  }
}

// Each row is one repeated value.
template <class E>
void read_repeats(const Matrix from, const Tile to) {
  for (int64_t r = 0; r < from.rows; r += kLanes) {
    const int64_t count = least(kLanes, from.rows - r);
    const Vec values = count == kLanes && from.row_stride == E::kSize
                           ? E::load(from.at(r, 0))
                           : E::gather(from.at(r, 0), from.row_stride, count);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t c = 0; c < from.cols; c += kLanes) {
        const int32_t left = least(from.cols - c, kLanes);
        store(to.row(r + i) + c, lane_numbers() < left ? splat(values[i]) : Vec{});
      }
    }
  }
}

// The columns are dense in memory: transpose one square block at a time, in registers.
template <class E>
void read_columns(const Matrix from, const Tile to) {
  const int64_t whole = from.rows / kLanes * kLanes;
  for (int64_t c = 0; c < from.cols; c += kLanes) {
    const int64_t count = least(kLanes, from.cols - c);
    for (int64_t r = 0; r < whole; r += kLanes) {
      const char* source = from.at(r, c);
      Vec block[kLanes];
      TK_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = i < count ? E::load(source + i * from.col_stride) : Vec{};
      }
      interleave(block);
      TK_UNROLL for (int i = 0; i < kLanes; ++i) store(to.row(r + i) + c, block[i]);
    }
  }
  read_rows<E>(from.slice_rows(whole, kLanes), to.slice_rows(whole, kLanes));
}

template <class E>
void write_rows(const Tile from, const Matrix to) {
  const int64_t whole = to.col_stride == E::kSize ? to.cols / kLanes * kLanes : 0;
  for (int64_t r = 0; r < to.rows; ++r) {
    char* target = to.at(r, 0);
    int64_t c = 0;
    for (; c < whole; c += kLanes) E::store(target + c * E::kSize, load(from.row(r) + c));
    for (; c < to.cols; c += kLanes) {
      E::scatter(to.at(r, c), to.col_stride, least(kLanes, to.cols - c), load(from.row(r) + c));
    }
  }
}

template <class E>
void write_columns(const Tile from, const Matrix to) {
  const int64_t whole = to.rows / kLanes * kLanes;
  for (int64_t c = 0; c < to.cols; c += kLanes) {
    const int64_t count = least(kLanes, to.cols - c);
    for (int64_t r = 0; r < whole; r += kLanes) {
      char* target = to.at(r, c);
      Vec block[kLanes];
      TK_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(from.row(r + i) + c);
      interleave(block);
      TK_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < count) E::store(target + i * to.col_stride, block[i]);
      }
    }
  }
  write_rows<E>(from.slice_rows(whole, kLanes), to.slice_rows(whole, kLanes));
}

bool only_columns_are_dense(const Matrix& m) {
  return !m.rows_are_dense() && m.transposed().rows_are_dense();
}

}  // namespace

void fill(const Tile& target, float value) {
  const Tile tile = target;  // a copy, which the stores cannot be taken to change
  for (int64_t r = 0; r < tile.rows; ++r) {
    for (int64_t c = 0; c < tile.cols; c += kLanes) store(tile.row(r) + c, splat(value));
  }
}

void scale(const Tile& target, float factor) {
  const Tile tile = target;
  for (int64_t r = 0; r < tile.rows; ++r) {
    for (int64_t c = 0; c < tile.cols; c += kLanes)
      store(tile.row(r) + c, load(tile.row(r) + c) * factor);
  }
}

void read(const Matrix& from, const Tile& to) {
  if (!from) return fill(to, 0);
  const auto read_as = [&](auto element) {
    using E = decltype(element);
    if (from.col_stride == 0) return read_repeats<E>(from, to);
    return only_columns_are_dense(from) ? read_columns<E>(from, to) : read_rows<E>(from, to);
  };
  if (from.dtype == DType::Bool) return read_as(Element<DType::Bool>{});
  with_float_element(from.dtype, read_as);
}

float read_one(const Matrix& from, int64_t row, int64_t col) {
  float value;
  with_float_element(from.dtype, [&](auto element) {
    value = decltype(element)::gather(from.at(row, col), element.kSize, 1)[0];
  });
  return value;
}

void write(const Tile& from, const Matrix& to) {
  if (!to) return;
  with_float_element(to.dtype, [&](auto element) {
    using E = decltype(element);
    only_columns_are_dense(to) ? write_columns<E>(from, to) : write_rows<E>(from, to);
  });
}

void write_sum(const Tile& from, const Matrix& addend, const Matrix& to) {
  if (!addend) return write(from, to);
  constexpr int64_t kRows = 64;  // which stay in L1 between the three passes
  Scratch scratch;
  const Tile room = Tile::allocate(scratch, least(kRows, from.rows), from.cols);
  for (int64_t first = 0; first < from.rows; first += kRows) {
    const Tile part = from.slice_rows(first, kRows), sum = room.slice_rows(0, part.rows);
    read(addend.slice_rows(first, kRows), sum);
    for (int64_t r = 0; r < part.rows; ++r) {
      for (int64_t c = 0; c < part.cols; c += kLanes) {
        store(sum.row(r) + c, load(sum.row(r) + c) + load(part.row(r) + c));
      }
    }
    write(sum, to.slice_rows(first, kRows));
  }
}

}  // namespace tk::cpu::TK_ISA

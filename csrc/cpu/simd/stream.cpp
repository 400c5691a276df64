// A core reads memory fastest along several long streams at once. So the rows that share a pass
// are not neighbours: the matrix is cut into equal stretches, and a pass takes one row of each.
#include "stream.h"

#include "element.h"

namespace tk::cpu::TK_ISA {
namespace {

// The sums of one pass and its operands fill the registers.
constexpr int kDotRows = kRegisters == 32 ? 4 : 3, kDotTokens = 4;
constexpr int kAddRows = 8, kAddTokens = 6;
constexpr int64_t kStepCols = 2 * kLanes;
constexpr int64_t kLine = 64, kFetchDistance = 320;

// A lone pass fetches just ahead of itself. Tokens that do not fit the registers make several, and
// each fetches its share of the next rows, so that memory is busy during all of them.
struct Lookahead {
  int64_t offset, step;  // in bytes: from the start of a row, and for each kStepCols columns

  TK_INLINE Lookahead(const Matrix& m, int64_t passes)
      : step(ceil_div(kStepCols * m.col_stride, passes)) {
    const int64_t bytes = most(m.cols * m.col_stride, 1);
    const bool within_row = passes == 1 && bytes > kFetchDistance;
    offset = within_row ? kFetchDistance : ceil_div(kFetchDistance, bytes) * m.row_stride;
  }

  template <class E, int Count>
  TK_INLINE void fetch(const char* const (&rows)[Count]) {
    TK_UNROLL for (const char* row : rows) {
      TK_UNROLL for (int64_t at = 0; at < kStepCols * E::kSize; at += kLine) {
        __builtin_prefetch(row + offset + at);
      }
    }
    offset += step;
  }
};

// The rows of one pass: first, first + gap, and so on. Past the last row, it repeats that one.
template <class E, int Count>
class Rows {
 public:
  TK_INLINE Rows(const Matrix& m, int64_t first, int64_t gap) : cols_(m.cols) {
    TK_UNROLL for (int r = 0; r < Count; ++r) {
      index[r] = least(first + r * gap, m.rows - 1);
      starts_[r] = m.data + index[r] * m.row_stride;
    }
    for (int r = 0; cols_ % kLanes != 0 && r < Count; ++r) {
      const int64_t whole = cols_ / kLanes * kLanes;
      tails_[r] = E::gather(starts_[r] + whole * E::kSize, E::kSize, cols_ - whole);
    }
  }

  // Calls `step(column, vectors as a Constant, load)` along the rows. `load(r, column)` gives one
  // vector of row r, padded with zeros.
  template <class Step>
  TK_INLINE void walk(Lookahead& ahead, const Step& step) const {
    const auto in_place = [&](int r, int64_t c)
                              TK_INLINE_LAMBDA { return E::load(starts_[r] + c * E::kSize); };
    int64_t c = 0;
    for (; c + kStepCols <= cols_; c += kStepCols) {
      ahead.fetch<E>(starts_);
      step(c, Constant<2>{}, in_place);
    }
    for (; c < cols_; c += kLanes) {
      const bool whole = c + kLanes <= cols_;
      Vec last[Count];
      TK_UNROLL for (int r = 0; r < Count; ++r) last[r] = whole ? in_place(r, c) : tails_[r];
      step(c, Constant<1>{}, [&](int r, int64_t) TK_INLINE_LAMBDA { return last[r]; });
    }
  }

  int64_t index[Count];

 private:
  int64_t cols_;
  const char* starts_[Count];
  Vec tails_[Count];
};

template <int Tokens, class E>
TK_INLINE void dot_pass(const Tile input, const Rows<E, kDotRows>& rows, const Tile out,
                        Lookahead& ahead) {
  Vec sums[Tokens][4] = {};
  rows.walk(ahead, [&]<int Vectors>(int64_t c, Constant<Vectors>, auto load_row) TK_INLINE_LAMBDA {
    TK_UNROLL for (int v = 0; v < Vectors; ++v, c += kLanes) {
      Vec w[kDotRows];
      TK_UNROLL for (int r = 0; r < kDotRows; ++r) w[r] = load_row(r, c);
      TK_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Vec x = load(input.row(t) + c);
        TK_UNROLL for (int r = 0; r < kDotRows; ++r) add_product(sums[t][r], w[r], x);
      }
    }
  });
  TK_UNROLL for (int t = 0; t < Tokens; ++t) {
    const Vec totals = sum_each(sums[t]);
    TK_UNROLL for (int r = 0; r < kDotRows; ++r) out.row(t)[rows.index[r]] = totals[r];
  }
}

template <int Tokens, class E, int Count>
TK_INLINE void add_pass(const Tile input, const Rows<E, Count>& rows, const Tile out,
                        Lookahead& ahead) {
  float x[Count][Tokens];
  TK_UNROLL for (int r = 0; r < Count; ++r) {
    TK_UNROLL for (int t = 0; t < Tokens; ++t) x[r][t] = input.row(t)[rows.index[r]];
  }
  rows.walk(ahead, [&]<int Vectors>(int64_t c, Constant<Vectors>, auto load_row) TK_INLINE_LAMBDA {
    asm("" : "+m"(x));  // broadcast from memory: hoisted out of the loop, they would spill
    Vec sums[Tokens][Vectors] = {};
    TK_UNROLL for (int r = 0; r < Count; ++r) {
      Vec w[Vectors];
      TK_UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load_row(r, c + v * kLanes);
      TK_UNROLL for (int t = 0; t < Tokens; ++t) {
        TK_UNROLL for (int v = 0; v < Vectors; ++v) add_product(sums[t][v], w[v], splat(x[r][t]));
      }
    }
    TK_UNROLL for (int t = 0; t < Tokens; ++t) {
      float* at = out.row(t) + c;
      TK_UNROLL for (int v = 0; v < Vectors; ++v, at += kLanes) store(at, load(at) + sums[t][v]);
    }
  });
}

template <class E>
void dot_rows_as(const Tile input, const Matrix matrix, const Tile out) {
  const int64_t gap = ceil_div(matrix.rows, kDotRows);
  const Lookahead start(matrix, ceil_div(input.rows, kDotTokens));
  for (int64_t first = 0; first < gap; ++first) {
    const Rows<E, kDotRows> rows(matrix, first, gap);
    Lookahead ahead = start;
    const auto pass = [&]<int Tokens>(int64_t t, Constant<Tokens>) TK_INLINE_LAMBDA {
      dot_pass<Tokens>(input.slice_rows(t, Tokens), rows, out.slice_rows(t, Tokens), ahead);
    };
    each_group<kDotTokens>(input.rows, pass);
  }
}

// The matrix has a multiple of Count rows.
template <class E, int Count>
void add_rows_as(const Tile input, const Matrix matrix, const Tile out) {
  const int64_t gap = matrix.rows / Count;
  const Lookahead start(matrix, ceil_div(input.rows, kAddTokens));
  for (int64_t first = 0; first < gap; ++first) {
    const Rows<E, Count> rows(matrix, first, gap);
    Lookahead ahead = start;
    const auto pass = [&]<int Tokens>(int64_t t, Constant<Tokens>) TK_INLINE_LAMBDA {
      add_pass<Tokens>(input.slice_rows(t, Tokens), rows, out.slice_rows(t, Tokens), ahead);
    };
    each_group<kAddTokens>(input.rows, pass);
  }
}

}  // namespace

void dot_rows(const Tile& input, const Matrix& matrix, const Tile& out) {
  if (matrix.dtype == DType::Int8) return dot_rows_as<Element<DType::Int8>>(input, matrix, out);
  with_float_element(matrix.dtype,
                     [&](auto element) { dot_rows_as<decltype(element)>(input, matrix, out); });
}

void add_rows(const Tile& input, const Matrix& matrix, const Tile& out) {
  with_float_element(matrix.dtype, [&](auto element) {
    using E = decltype(element);
    for (int64_t done = 0; done < matrix.rows;) {
      const int64_t left = matrix.rows - done;
      const Tile factors = input.slice_cols(done, left);
      if (left < kAddRows) return add_rows_as<E, 1>(factors, matrix.slice_rows(done, left), out);
      // With an odd gap, fewer of the streams compete for one set of the cache.
      const int64_t count = ((left / kAddRows - 1) | 1) * kAddRows;
      add_rows_as<E, kAddRows>(factors, matrix.slice_rows(done, count), out);
      done += count;
    }
  });
}

}  // namespace tk::cpu::TK_ISA

// A core reads memory fastest along several long streams at once. So the rows that share a pass
// are not neighbours: the matrix is cut into equal stretches, and a pass takes one row of each.
#include "stream.h"

#include "element.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int kDotRows = 4, kDotTokens = kRegisters == 32 ? 4 : 3;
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

  template <class E, int Rows>
  TK_INLINE void fetch(const char* const (&rows)[Rows]) {
    TK_UNROLL for (const char* row : rows) {
      TK_UNROLL for (int64_t at = 0; at < kStepCols * E::kSize; at += kLine) {
        __builtin_prefetch(row + offset + at);
      }
    }
    offset += step;
  }
};

template <int>
struct Count {};

// Calls `pass(first token, count as a constant)` on groups of Size tokens, then on the rest.
template <int Size, class Pass>
TK_INLINE void each_group(int64_t tokens, const Pass& pass, int64_t first = 0) {
  // Two middling groups keep the arithmetic units busier than a full one and a lone token.
  for (; tokens - first >= Size && (Size < 3 || tokens - first != Size + 1); first += Size) {
    pass(first, Count<Size>{});
  }
  if constexpr (Size > 1) each_group<Size - 1>(tokens, pass, first);
}

// The last `count` columns of some rows, padded with zeros so that a whole step can read them.
template <class E, int Rows>
struct Tails {
  char bytes[Rows][kStepCols * E::kSize];
  const char* rows[Rows];

  TK_INLINE void copy(const char* const (&from)[Rows], int64_t first, int64_t count) {
    __builtin_memset(bytes, 0, sizeof bytes);
    for (int r = 0; r < Rows; ++r) {
      __builtin_memcpy(bytes[r], from[r] + first * E::kSize, count * E::kSize);
      rows[r] = bytes[r];
    }
  }
};

template <class E>
void dot_rows_as(const Tile input, const Matrix matrix, const Tile out) {
  const int64_t gap = ceil_div(matrix.rows, kDotRows);
  const int64_t whole = matrix.cols / kStepCols * kStepCols;
  const Lookahead start(matrix, ceil_div(input.rows, kDotTokens));
  for (int64_t i = 0; i < gap; ++i) {
    // Past the last row, a pass repeats it.
    int64_t index[kDotRows];
    const char* rows[kDotRows];
    TK_UNROLL for (int r = 0; r < kDotRows; ++r) {
      index[r] = least(i + r * gap, matrix.rows - 1);
      rows[r] = matrix.data + index[r] * matrix.row_stride;
    }
    Tails<E, kDotRows> tails;
    if (whole < matrix.cols) tails.copy(rows, whole, matrix.cols - whole);
    Lookahead ahead = start;
    each_group<kDotTokens>(
        input.rows, [&]<int Tokens>(int64_t first, Count<Tokens>) TK_INLINE_LAMBDA {
          Vec sums[Tokens][kDotRows] = {};
          const auto step = [&](int64_t c, const auto& from, int64_t from_col) TK_INLINE_LAMBDA {
            Vec x[Tokens];
            TK_UNROLL for (int t = 0; t < Tokens; ++t) x[t] =
                in_register(load(input.row(first + t) + c));
            TK_UNROLL for (int r = 0; r < kDotRows; ++r) {
              const Vec w = in_register(E::load(from[r] + from_col * E::kSize));
              TK_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = fma(w, x[t], sums[t][r]);
            }
          };
          for (int64_t c = 0; c < whole; c += kStepCols) {
            ahead.fetch<E>(rows);
            // Unrolled, this loop spills its sums.
            _Pragma("GCC unroll 1") for (int64_t at = c; at < c + kStepCols; at += kLanes)
                step(at, rows, at);
          }
          for (int64_t c = whole; c < matrix.cols; c += kLanes) step(c, tails.rows, c - whole);
          TK_UNROLL for (int t = 0; t < Tokens; ++t) {
            const Vec totals = sum_each(sums[t]);
            TK_UNROLL for (int r = 0; r < kDotRows; ++r) out.row(first + t)[index[r]] = totals[r];
          }
        });
  }
}

// The count of rows is a multiple of Rows.
template <class E, int Rows>
void add_rows_as(const Tile input, const Matrix matrix, const Tile out) {
  const int64_t gap = matrix.rows / Rows;
  const int64_t whole = matrix.cols / kStepCols * kStepCols;
  const Lookahead start(matrix, ceil_div(input.rows, kAddTokens));
  for (int64_t i = 0; i < gap; ++i) {
    const char* rows[Rows];
    TK_UNROLL for (int r = 0; r < Rows; ++r) {
      rows[r] = matrix.data + (i + r * gap) * matrix.row_stride;
    }
    Tails<E, Rows> tails;
    if (whole < matrix.cols) tails.copy(rows, whole, matrix.cols - whole);
    Lookahead ahead = start;
    each_group<kAddTokens>(
        input.rows, [&]<int Tokens>(int64_t first, Count<Tokens>) TK_INLINE_LAMBDA {
          float x[Rows][Tokens];
          TK_UNROLL for (int r = 0; r < Rows; ++r) {
            TK_UNROLL for (int t = 0; t < Tokens; ++t) x[r][t] = input.row(first + t)[i + r * gap];
          }
          const auto step = [&]<int Vectors>(int64_t c, const auto& from, int64_t from_col,
                                             Count<Vectors>) TK_INLINE_LAMBDA {
            Vec sums[Tokens][Vectors] = {};
            asm("" : "+m"(x));  // broadcast from memory: hoisted out of the loop, they would spill
            TK_UNROLL for (int r = 0; r < Rows; ++r) {
              Vec w[Vectors];
              TK_UNROLL for (int v = 0; v < Vectors; ++v) {
                w[v] = in_register(E::load(from[r] + (from_col + v * kLanes) * E::kSize));
              }
              TK_UNROLL for (int t = 0; t < Tokens; ++t) {
                TK_UNROLL for (int v = 0; v < Vectors; ++v) {
                  sums[t][v] = fma(w[v], splat(x[r][t]), sums[t][v]);
                }
              }
            }
            TK_UNROLL for (int t = 0; t < Tokens; ++t) {
              TK_UNROLL for (int v = 0; v < Vectors; ++v) {
                float* at = out.row(first + t) + c + v * kLanes;
                store(at, load(at) + sums[t][v]);
              }
            }
          };
          for (int64_t c = 0; c < whole; c += kStepCols) {
            ahead.fetch<E>(rows);
            step(c, rows, c, Count<2>{});
          }
          for (int64_t c = whole; c < matrix.cols; c += kLanes) {
            step(c, tails.rows, c - whole, Count<1>{});
          }
        });
  }
}

}  // namespace

void dot_rows(const Tile& input, const Matrix& matrix, const Tile& out) {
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

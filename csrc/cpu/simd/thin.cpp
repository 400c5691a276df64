#include "thin.h"

#include "element.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kBytesPerTask = 1 << 16;  // below this, waking a thread costs more
constexpr int64_t kMaxOutputs = 2048;       // per task, so that its sums stay in L1

template <class E>
TK_INLINE Vec load_part(const char* from, int64_t count) {
  return count >= kLanes ? E::load(from) : E::gather(from, E::kSize, count);
}

// nn.Linear's layout: each output is the dot product of a weight row with a token.
template <class E, int Tokens>
void dot_rows(const Tile input, const Matrix weight, const Tile out) {
  constexpr int kRows = kRegisters == 32 ? 4 : 2;
  const int64_t whole = weight.cols / kLanes * kLanes, ahead = kRows * weight.row_stride;
  for (int64_t first = 0; first < weight.rows; first += kRows) {
    const char* rows[kRows];
    TK_UNROLL for (int r = 0; r < kRows; ++r) {
      rows[r] = weight.at(least(first + r, weight.rows - 1), 0);
    }
    Vec sums[kRows][Tokens] = {};
    const auto step = [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      TK_UNROLL for (int r = 0; r < kRows; ++r) {
        __builtin_prefetch(rows[r] + c * E::kSize + ahead);
        const Vec w = load_part<E>(rows[r] + c * E::kSize, count);
        TK_UNROLL for (int t = 0; t < Tokens; ++t) {
          sums[r][t] = fma(w, load(input.row(t) + c), sums[r][t]);
        }
      }
    };
    if (whole < weight.cols) step(whole, weight.cols - whole);
    for (int64_t c = 0; c < whole; c += kLanes) step(c, kLanes);
    TK_UNROLL for (int r = 0; r < kRows; ++r) {
      if (first + r >= weight.rows) break;
      TK_UNROLL for (int t = 0; t < Tokens; ++t) out.row(t)[first + r] += sum(sums[r][t]);
    }
  }
}

// Conv1D's layout, [feature, output]: each feature adds a multiple of its row to the outputs.
template <class E, int Tokens>
void add_rows(const Tile input, const Matrix weight, const Tile out) {
  constexpr int kRows = Tokens > 2 ? 4 : 8;
  constexpr int64_t kSumRows = 64;  // sums restart this often, to keep their error small
  const int64_t ahead = kRows * weight.row_stride;
  Scratch scratch;
  const Tile partial = Tile::allocate(scratch, Tokens, out.cols);
  for (int64_t first = 0; first < weight.rows; first += kRows) {
    const int64_t count = least(kRows, weight.rows - first);
    const bool starts = first % kSumRows == 0;
    const bool ends = (first + kRows) % kSumRows == 0 || first + kRows >= weight.rows;
    Vec x[kRows][Tokens];
    TK_UNROLL for (int r = 0; r < kRows; ++r) {
      TK_UNROLL for (int t = 0; t < Tokens; ++t) {
        x[r][t] = r < count ? splat(input.row(t)[first + r]) : Vec{};
      }
    }
    const auto step = [&](int64_t c, int64_t rows, int64_t cols) __attribute__((always_inline)) {
      Vec sums[Tokens] = {};
      const char* at = weight.data + first * weight.row_stride + c * E::kSize;
      TK_UNROLL for (int r = 0; r < kRows; ++r, at += weight.row_stride) {
        if (r >= rows) break;
        __builtin_prefetch(at + ahead);
        const Vec w = load_part<E>(at, cols);
        TK_UNROLL for (int t = 0; t < Tokens; ++t) sums[t] = fma(w, x[r][t], sums[t]);
      }
      TK_UNROLL for (int t = 0; t < Tokens; ++t) {
        if (!starts) sums[t] += load(partial.row(t) + c);
        if (ends) sums[t] += load(out.row(t) + c);
        store((ends ? out : partial).row(t) + c, sums[t]);
      }
    };
    int64_t c = 0;
    for (; count == kRows && c + kLanes <= out.cols; c += kLanes) step(c, kRows, kLanes);
    for (; c < out.cols; c += kLanes) step(c, count, out.cols - c);
  }
}

template <class E, int Tokens = 1>
void accumulate(const Tile& input, const Matrix& weight, const Tile& out) {
  if constexpr (Tokens < kThinTokens) {
    if (input.rows > Tokens) return accumulate<E, Tokens + 1>(input, weight, out);
  }
  weight.rows_are_dense() ? dot_rows<E, Tokens>(input, weight, out)
                          : add_rows<E, Tokens>(input, weight.transposed(), out);
}

}  // namespace

void thin_linear(const Matrix& input, const Matrix& weight, const Matrix& start,
                 const Matrix& out) {
  if (out.rows == 0) return;
  const int64_t bytes = weight.rows * weight.cols * size_of(weight.dtype);
  const int64_t at_least = ceil_div(out.cols, kMaxOutputs);
  const Partition blocks = bytes < 2 * kBytesPerTask ? Partition(out.cols, 32, at_least)
                                                     : balanced(out.cols, 32, at_least, 1);
  parallel(blocks.parts(), [&](int64_t task) {
    const Span outputs = blocks[task];
    Scratch scratch;
    const Tile tokens = Tile::allocate(scratch, input.rows, input.cols);
    const Tile sums = Tile::allocate(scratch, input.rows, outputs.count);
    read(input, tokens);
    read(start.slice_cols(outputs.first, outputs.count), sums);
    with_float_element(weight.dtype, [&](auto element) {
      accumulate<decltype(element)>(tokens, weight.slice_rows(outputs.first, outputs.count), sums);
    });
    write(sums, out.slice_cols(outputs.first, outputs.count));
  });
}

}  // namespace tk::cpu::TK_ISA

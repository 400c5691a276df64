#include "thin.h"

#include "stream.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kFeaturesPerTask = 384;
static_assert(kFeaturesPerTask <= kMaxAddedRows);
// Added to the pitch of the sums. A load waits for any store that is a multiple of 4 KB away.
constexpr int64_t kSkew = 80;

// out = start + the sum of the tiles that are stacked in `parts` + residual.
void finish(const Tile parts, const Matrix& start, const Matrix& out, const Matrix& residual) {
  Scratch scratch;
  const Tile total = Tile::allocate(scratch, out.rows, out.cols);
  read(start, total);
  for (int64_t r = 0; r < parts.rows; ++r) {
    float* to = total.row(r % total.rows);
    for (int64_t c = 0; c < total.cols; c += kLanes) {
      store(to + c, load(to + c) + load(parts.row(r) + c));
    }
  }
  write_sum(total, residual, out);
}

// nn.Linear's layout: each output is the dot product of a weight row with a token.
void split_outputs(const Matrix& input, const Matrix& weight, const Matrix& start,
                   const Matrix& out, const Matrix& residual) {
  const Partition blocks = output_blocks(weight.rows, input.rows, 1);
  parallel_if(is_worth_threads(weight), blocks.parts(), [&](int64_t task) {
    const auto [first, count] = blocks[task];
    Scratch scratch;
    const Tile tokens = Tile::allocate(scratch, input.rows, input.cols);
    const Tile sums = Tile::allocate(scratch, input.rows, count);
    read(input, tokens);
    dot_rows(tokens, weight.slice_rows(first, count), sums);
    finish(sums, start.slice_cols(first, count), out.slice_cols(first, count),
           residual.slice_cols(first, count));
  });
}

// Conv1D's layout: each feature adds a multiple of its row to the outputs. Tasks split the
// features, since whole rows are one stretch of memory and parts of rows are not.
void split_features(const Matrix& input, const Matrix& weight, const Matrix& start,
                    const Matrix& out, const Matrix& residual) {
  const Partition features(input.cols, 8, ceil_div(input.cols, kFeaturesPerTask));
  const Partition blocks = output_blocks(weight.rows, input.rows, features.parts());
  Scratch shared;
  const Tile parts =
      Tile::allocate(shared, features.parts() * out.rows, out.cols + kSkew).slice_cols(0, out.cols);
  parallel_if(is_worth_threads(weight), features.parts() * blocks.parts(), [&](int64_t task) {
    const int64_t part = task / blocks.parts();
    const Span depth = features[part], outputs = blocks[task % blocks.parts()];
    Scratch scratch;
    const Tile tokens = Tile::allocate(scratch, input.rows, depth.count);
    const Tile sums =
        parts.slice_rows(part * out.rows, out.rows).slice_cols(outputs.first, outputs.count);
    read(input.slice_cols(depth.first, depth.count), tokens);
    fill(sums, 0);
    const Matrix rows = weight.transposed().slice_rows(depth.first, depth.count);
    add_rows(tokens, rows.slice_cols(outputs.first, outputs.count), sums);
  });
  parallel_if(is_worth_threads(parts.matrix()), blocks.parts(), [&](int64_t task) {
    const auto [first, count] = blocks[task];
    finish(parts.slice_cols(first, count), start.slice_cols(first, count),
           out.slice_cols(first, count), residual.slice_cols(first, count));
  });
}

}  // namespace

void thin_linear(const Matrix& input, const Matrix& weight, const Matrix& start, const Matrix& out,
                 const Matrix& residual) {
  if (out.rows == 0) return;
  weight.rows_are_dense() || weight.cols == 0 ? split_outputs(input, weight, start, out, residual)
                                              : split_features(input, weight, start, out, residual);
}

}  // namespace tk::cpu::TK_ISA

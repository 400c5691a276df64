#include "product.h"

#include "entries.h"
#include "thin.h"

namespace tk::cpu::TK_ISA {

RightOperand::RightOperand(Scratch& scratch, const Matrix& right, bool paired, int64_t block_rows)
    : right_(right),
      blocks_(right.rows, 2 * kLanes, ceil_div(right.rows, block_rows)),
      room_(room_for_groups(scratch, least(right.rows, block_rows), right.cols)),
      panel_{room_, paired} {}

void RightOperand::multiply(const Matrix& left, const Matrix& start, const Tile& out) {
  if (start || right_.rows == 0) read(start, out);
  for (int64_t i = 0; i < blocks_.parts(); ++i) {
    const Span depth = blocks_[i];
    if (packed_block_ != i) {
      panel_ = pack_in_groups(right_.slice_rows(depth.first, depth.count), panel_.paired, room_);
      packed_block_ = i;
    }
    TK_ISA::multiply(left.slice_cols(depth.first, depth.count), panel_, out,
                     start || i > 0 ? Into::Add : Into::Replace);
  }
}

namespace {

void run_product(Matrix left, Matrix right, Matrix start, Matrix residual, Matrix out) {
  // A left operand that lies the wrong way is copied block by block. A wider panel spreads that
  // cost, and shorter blocks keep the whole in L2.
  const int64_t stretch = left.rows_are_dense() ? 1 : 4;
  const Partition panels(out.cols, stretch > 1 ? kPanelCols : kColUnit,
                         ceil_div(out.cols, stretch * kPanelCols));
  const int64_t block_rows = stretch > 1 ? 8 * kRowUnit : kBlockRows;
  const Partition blocks =
      balanced(out.rows, kRowUnit, ceil_div(out.rows, block_rows), panels.parts());
  parallel_if(is_worth_threads(left, out.cols), blocks.parts() * panels.parts(), [&](int64_t task) {
    // Neighbouring tasks share a block of the left operand while it is in the last-level cache.
    const Span rows = blocks[task / panels.parts()], cols = panels[task % panels.parts()];
    const auto part_of = [&](const Matrix& m) {
      return m.slice_rows(rows.first, rows.count).slice_cols(cols.first, cols.count);
    };
    Scratch scratch;
    const Tile tile = Tile::allocate(scratch, rows.count, cols.count);
    RightOperand(scratch, right.slice_cols(cols.first, cols.count), uses_pairs(left.dtype),
                 kBlockRows / stretch)
        .multiply(left.slice_rows(rows.first, rows.count), part_of(start), tile);
    write_sum(tile, part_of(residual), part_of(out));
  });
}

}  // namespace

void product(const ProductArgs& args) {
  const auto& [left, right, bias, residual, out] = args;
  if (out.rows == 0 || out.cols == 0) return;
  const Matrix start = bias.repeat_row(out.rows);
  if (is_thin(left, right.transposed())) {
    return thin_linear(left, right.transposed(), start, out, residual);
  }
  // The operand that is dense along the depth is read in place. If both are, that is the right one:
  // a layer's weight. So it is for a few tokens too, which could not pay for packing it.
  if (right.transposed().rows_are_dense() || out.rows <= kPanelCols) {
    return run_product(right.transposed(), left.transposed(), start.transposed(),
                       residual.transposed(), out.transposed());
  }
  run_product(left, right, start, residual, out);
}

// A task packs a panel of tokens once, and takes it past its share of each weight.
void qkv(const QkvArgs& args) {
  const View& input = args.input;
  int64_t widest = 0;
  bool shares_panels = true;
  for (const View& weight : args.weights) {
    widest = most(widest, weight.rows);
    shares_panels &= weight.rows_are_dense() && !is_thin(input, weight);
  }
  if (!shares_panels) {
    for (int i = 0; i < 3; ++i) {
      ProductArgs one = {input, args.weights[i], args.biases[i], {}, args.outs[i]};
      static_cast<Matrix&>(one.right) = one.right.transposed();
      product(one);
    }
    return;
  }
  const Partition panels = panels_of(input.rows);
  const int64_t shares =
      balanced(widest, kRowUnit, ceil_div(widest, kBlockRows), panels.parts()).parts();
  parallel_if(is_worth_threads(input, 3 * widest), shares * panels.parts(), [&](int64_t task) {
    const int64_t share = task / panels.parts();
    const Span tokens = panels[task % panels.parts()];
    Scratch scratch;
    RightOperand panel(scratch, input.slice_rows(tokens.first, tokens.count).transposed(),
                       uses_pairs(input.dtype));
    const Tile room = Tile::allocate(scratch, widest / shares + 2 * kRowUnit, tokens.count);
    for (int i = 0; i < 3; ++i) {
      const Partition blocks(args.weights[i].rows, kRowUnit, shares);
      if (share >= blocks.parts()) continue;
      const auto [first, count] = blocks[share];
      const Tile tile = room.slice_rows(0, count);
      const Matrix bias = args.biases[i].repeat_row(tokens.count).slice_cols(first, count);
      const Matrix out = args.outs[i].slice_rows(tokens.first, tokens.count);
      panel.multiply(args.weights[i].slice_rows(first, count), bias.transposed(), tile);
      write(tile, out.slice_cols(first, count).transposed());
    }
  });
}

}  // namespace tk::cpu::TK_ISA

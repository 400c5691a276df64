#include "product.h"

#include "entries.h"
#include "thin.h"

namespace tk::cpu::TK_ISA {

RightOperand::RightOperand(Scratch& scratch, const Matrix& right, bool paired)
    : right_(right),
      blocks_(right.rows, 2 * kLanes, ceil_div(right.rows, kBlockRows)),
      room_(Tile::allocate(scratch, least(right.rows, kBlockRows), right.cols)),
      panel_{room_, paired} {}

void RightOperand::multiply(const Matrix& left, const Matrix& start, const Tile& out) {
  if (start || right_.rows == 0) read(start, out);
  for (int64_t i = 0; i < blocks_.parts(); ++i) {
    const Span depth = blocks_[i];
    if (packed_block_ != i) {
      panel_ = pack(right_.slice_rows(depth.first, depth.count), panel_.paired, room_);
      packed_block_ = i;
    }
    TK_ISA::multiply(left.slice_cols(depth.first, depth.count), panel_, out,
                     start || i > 0 ? Into::Add : Into::Replace);
  }
}

void product(Matrix left, Matrix right, Matrix start, Matrix out) {
  if (out.rows == 0 || out.cols == 0) return;
  const Partition panels = panels_of(out.cols);
  const Partition blocks =
      balanced(out.rows, kRowUnit, ceil_div(out.rows, kBlockRows), panels.parts());
  parallel(blocks.parts() * panels.parts(), [&](int64_t task) {
    // Neighbouring tasks share a block of the left operand while it is in the last-level cache.
    const Span rows = blocks[task / panels.parts()], cols = panels[task % panels.parts()];
    const auto part_of = [&](const Matrix& m) {
      return m.slice_rows(rows.first, rows.count).slice_cols(cols.first, cols.count);
    };
    Scratch scratch;
    const Tile tile = Tile::allocate(scratch, rows.count, cols.count);
    RightOperand(scratch, right.slice_cols(cols.first, cols.count), uses_pairs(left.dtype))
        .multiply(left.slice_rows(rows.first, rows.count), part_of(start), tile);
    write(tile, part_of(out));
  });
}

void linear(const LinearArgs& args) {
  if (is_thin(args.input, args.weight)) {
    return thin_linear(args.input, args.weight, args.bias, args.out);
  }
  const Matrix bias = args.bias.repeat_row(args.out.rows);
  product(args.weight, args.input.transposed(), bias.transposed(), args.out.transposed());
}

}  // namespace tk::cpu::TK_ISA

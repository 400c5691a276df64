// Both products of a feed-forward block, with tokens along the vector lanes. A block of hidden
// units comes out of the first product already packed for the second.
#include "activation.h"
#include "dropout.h"
#include "entries.h"
#include "product.h"
#include "thin.h"

namespace tk::cpu::TK_ISA {
namespace {

// Hidden units per round of the fused path: they share L2 with the input and the output tile.
constexpr int64_t kHiddenRows = 8 * kRowUnit;

// The [unit, token] block of a [token, unit] matrix.
Matrix block_of(const Matrix& m, Span units, Span tokens) {
  return m.slice_rows(tokens.first, tokens.count).slice_cols(units.first, units.count).transposed();
}

Matrix bias_block(const Matrix& bias, Span units, Span tokens) {
  return block_of(bias.repeat_row(tokens.count), units, {0, tokens.count});
}

// The first product for one panel of tokens.
class HiddenLayer {
 public:
  HiddenLayer(Scratch& scratch, const FeedForwardArgs& args, Span tokens)
      : args_(args),
        tokens_(tokens),
        input_(scratch, args.input.slice_rows(tokens.first, tokens.count).transposed(),
               uses_pairs(args.input.dtype)) {}

  Panel compute(Span units, const Tile& hidden) {
    Scratch scratch;
    const Tile gate = args_.w_gate ? Tile::allocate(scratch, hidden.rows, hidden.cols) : Tile{};
    project(args_.w_in, args_.b_in, args_.pre_in, units, hidden);
    if (args_.w_gate) project(args_.w_gate, args_.b_gate, args_.pre_gate, units, gate);
    activate_tile(args_.activation, hidden, gate.data);
    Dropout(args_.dropout, args_.seed).apply_to_transposed(hidden, tokens_.first, units.first);
    return as_panel(hidden, uses_pairs(args_.input.dtype));
  }

 private:
  void project(const Matrix& weight, const Matrix& bias, const Matrix& keep, Span units,
               const Tile& out) {
    input_.multiply(weight.slice_rows(units.first, units.count), bias_block(bias, units, tokens_),
                    out);
    write(out, block_of(keep, units, tokens_));
  }

  const FeedForwardArgs& args_;
  Span tokens_;
  RightOperand input_;
};

// Each task takes a panel of tokens through both products.
void run_fused(const FeedForwardArgs& args) {
  const int64_t token_count = args.input.rows, unit_count = args.w_in.rows;
  const Partition panels = balanced(token_count, kColUnit, ceil_div(token_count, kPanelCols), 1);
  const Partition rounds(unit_count, kRowUnit, ceil_div(unit_count, kHiddenRows));
  const Span outputs = {0, args.out.cols};
  parallel(panels.parts(), [&](int64_t task) {
    const Span tokens = panels[task];
    Scratch scratch;
    HiddenLayer layer(scratch, args, tokens);
    const Tile hidden = Tile::allocate(scratch, kHiddenRows, tokens.count);
    const Tile out = Tile::allocate(scratch, outputs.count, tokens.count);
    read(bias_block(args.b_out, outputs, tokens), out);
    for (int64_t i = 0; i < rounds.parts(); ++i) {
      const Span units = rounds[i];
      multiply(args.w_out.slice_cols(units.first, units.count),
               layer.compute(units, hidden.slice_rows(0, units.count)), out, Into::Add);
    }
    write_sum(out, block_of(args.residual, outputs, tokens), block_of(args.out, outputs, tokens));
  });
}

// For few tokens or wide layers: the threads split the weights, one product after the other.
void run_split(const FeedForwardArgs& args, Span slab) {
  const int64_t unit_count = args.w_in.rows, output_count = args.out.cols;
  const Partition panels = panels_of(slab.count);
  const Partition unit_blocks =
      balanced(unit_count, kRowUnit, ceil_div(unit_count, kBlockRows), panels.parts());
  const Partition output_blocks =
      balanced(output_count, kRowUnit, ceil_div(output_count, kBlockRows), panels.parts());

  Scratch shared;
  const Tile hidden = Tile::allocate(shared, panels.parts() * unit_count, kPanelCols);
  const auto tokens_of = [&](int64_t panel) {
    return Span{slab.first + panels[panel].first, panels[panel].count};
  };
  const auto hidden_of = [&](int64_t panel, Span units) {
    return hidden.slice_rows(panel * unit_count, unit_count)
        .shaped(unit_count, panels[panel].count)
        .slice_rows(units.first, units.count);
  };

  const bool threaded = is_worth_threads(args.w_in, slab.count);
  parallel_if(threaded, unit_blocks.parts() * panels.parts(), [&](int64_t task) {
    const int64_t panel = task % panels.parts();
    const Span units = unit_blocks[task / panels.parts()];
    Scratch scratch;
    HiddenLayer(scratch, args, tokens_of(panel)).compute(units, hidden_of(panel, units));
  });
  parallel_if(is_worth_threads(args.w_out, slab.count), output_blocks.parts() * panels.parts(),
              [&](int64_t task) {
                const int64_t panel = task % panels.parts();
                const Span outputs = output_blocks[task / panels.parts()],
                           tokens = tokens_of(panel);
                const Matrix weight = args.w_out.slice_rows(outputs.first, outputs.count);
                Scratch scratch;
                const Tile out = Tile::allocate(scratch, outputs.count, tokens.count);
                read(bias_block(args.b_out, outputs, tokens), out);
                for (int64_t i = 0; i < unit_blocks.parts(); ++i) {
                  const Span units = unit_blocks[i];
                  const Panel room = {hidden_of(panel, units), uses_pairs(args.input.dtype)};
                  multiply(weight.slice_cols(units.first, units.count),
                           room.slice_depth(0, units.count), out, Into::Add);
                }
                write_sum(out, block_of(args.residual, outputs, tokens),
                          block_of(args.out, outputs, tokens));
              });
}

void run_thin(const FeedForwardArgs& args) {
  Scratch scratch;
  const auto project = [&](const Matrix& weight, const Matrix& bias, const Matrix& keep) {
    const Tile tile = Tile::allocate(scratch, args.input.rows, weight.rows);
    fill(tile, 0);  // the padding too
    thin_linear(args.input, weight, bias.repeat_row(tile.rows), tile.matrix());
    write(tile, keep);
    return tile;
  };
  const Tile hidden = project(args.w_in, args.b_in, args.pre_in);
  const Tile gate = args.w_gate ? project(args.w_gate, args.b_gate, args.pre_gate) : Tile{};
  activate_tile(args.activation, hidden, gate.data);
  Dropout(args.dropout, args.seed).apply_to_rows(hidden, 0);
  thin_linear(hidden.matrix(), args.w_out, args.b_out.repeat_row(hidden.rows), args.out,
              args.residual);
}

}  // namespace

void feed_forward(const FeedForwardArgs& args) {
  if (is_thin(args.input, args.w_in) && is_thin(args.input, args.w_out) &&
      (!args.w_gate || is_thin(args.input, args.w_gate))) {
    return run_thin(args);
  }
  const int64_t tokens = args.input.rows, slab = 4 * kPanelCols * thread_count();
  const bool fits_cache = most(args.input.cols, args.out.cols) <= kBlockRows;
  if (fits_cache && 2 * tokens >= slab) return run_fused(args);
  for (int64_t first = 0; first < tokens; first += slab) {
    run_split(args, {first, least(slab, tokens - first)});
  }
}

}  // namespace tk::cpu::TK_ISA

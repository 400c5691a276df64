// The hidden layer's gradient. The activation's derivative, dropout and the bias gradient are all
// taken while the product's tile is in cache, and the activation is rebuilt there too.
#include "dropout.h"
#include "entries.h"
#include "functions.h"
#include "product.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kRowsAtOnce = 16;  // the epilogue's five tiles stay in L1

// On entry `grad` is the hidden layer's gradient, and `keep` holds dropout's factors. On return
// `pre` and `gate` hold their own gradients, and `keep` the hidden layer.
template <Activation A>
void differentiate(const Tile grad, const Tile keep, const Tile pre, const Tile gate) {
  for (int64_t i = 0; i < grad.rows * grad.pitch; i += kLanes) {
    const Vec factor = load(keep.data + i), g = load(grad.data + i) * factor,
              x = load(pre.data + i);
    const Tangent a = activate_with_slope<A>(gate.data ? load(gate.data + i) : x);
    if (gate.data) {
      store(gate.data + i, times_slope<A>(g * x, a.slope));
      store(pre.data + i, g * a.value);
      store(keep.data + i, a.value * x * factor);
    } else {
      store(pre.data + i, times_slope<A>(g, a.slope));
      store(keep.data + i, a.value * factor);
    }
  }
}

void add_rows_to(const Tile tile, float* totals) {
  for (int64_t c = 0; c < tile.cols; c += kLanes) {
    Vec total = {};
    for (int64_t r = 0; r < tile.rows; ++r) total += load(tile.row(r) + c);
    store(totals + c, load(totals + c) + total);
  }
}

void run_block(const FeedForwardBackwardArgs& args, Span tokens, Span units,
               const Matrix& partials) {
  const int64_t count = args.products.heads;  // two if gated
  const Dropout dropout(args.dropout, args.seed);
  Scratch scratch;
  const Tile grad = Tile::allocate(scratch, tokens.count, units.count);
  if (args.grad_products) {
    RightOperand(scratch, args.w_out.slice_cols(units.first, units.count),
                 uses_pairs(args.w_out.dtype))
        .multiply(args.grad_out.slice_rows(tokens.first, tokens.count), {}, grad);
  } else {
    fill(grad, 0);
  }
  const Tile rooms = Tile::allocate(scratch, 3 * kRowsAtOnce, units.count);
  const Tile totals = Tile::allocate(scratch, count, units.count);
  fill(totals, 0);

  for (int64_t r = 0; r < tokens.count; r += kRowsAtOnce) {
    const Tile part = grad.slice_rows(r, kRowsAtOnce);
    const auto block_of = [&](const View& view, int64_t index, int64_t ahead = 0) {
      const int64_t first = least(tokens.first + r + ahead, tokens.end() - part.rows);
      return view.matrix(0, index)
          .slice_rows(first, part.rows)
          .slice_cols(units.first, units.count);
    };
    Prefetcher next;
    for (int64_t i = 0; i < count; ++i) next.add(block_of(args.products, i, kRowsAtOnce));
    next.add(block_of(args.grad_products, 0, kRowsAtOnce));
    next.add(block_of(args.hidden, 0, kRowsAtOnce));
    next.finish();

    const Tile keep = rooms.slice_rows(0, part.rows);
    Tile products[2] = {};
    for (int64_t i = 0; i < count; ++i) {
      products[i] = rooms.slice_rows((i + 1) * kRowsAtOnce, part.rows);
      read(block_of(args.products, i), products[i]);
    }
    fill(keep, 1);
    dropout.apply_to_rows(keep, tokens.first + r, units.first);
    with_activation(args.activation, [&](auto a) {
      differentiate<decltype(a)::value>(part, keep, products[0], products[1]);
    });
    write(keep, block_of(args.hidden, 0));
    for (int64_t i = 0; i < count; ++i) {
      write(products[i], block_of(args.grad_products, i));
      if (partials) add_rows_to(products[i], totals.row(i));
    }
  }
  write(totals, partials.slice_cols(units.first, units.count));
}

}  // namespace

void feed_forward_backward(const FeedForwardBackwardArgs& args) {
  const int64_t unit_count = args.products.cols;
  const Partition blocks(args.products.rows, 1, args.partials.heads);
  const Partition panels(unit_count, kPanelCols, ceil_div(unit_count, kPanelCols));
  const bool threaded = is_worth_threads(args.w_out, args.products.rows);
  parallel_if(threaded, blocks.parts() * panels.parts(), [&](int64_t task) {
    const int64_t block = task / panels.parts();
    run_block(args, blocks[block], panels[task % panels.parts()], args.partials.matrix(0, block));
  });
}

}  // namespace tk::cpu::TK_ISA

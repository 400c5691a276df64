// The norm's gradients in one pass. The statistics are recomputed while the row is in L1.
#include "dropout.h"
#include "entries.h"
#include "norm.h"

namespace tk::cpu::TK_ISA {
namespace {

void run_rows(const NormBackwardArgs& args, Span rows, const Matrix& partials) {
  const int64_t width = args.sum.cols;
  const Dropout dropout(args.dropout, args.seed);
  Scratch scratch;
  const float* weight = read_weight(scratch, args.weight, args.weight_offset, width).data;
  const RowBuffer sum(scratch, args.sum, width), grad_out(scratch, args.grad_out, width);
  const RowBuffer grad_sum(scratch, args.grad_sum, width), input(scratch, args.input, width);
  const float* factors = read_input_scale(scratch, args.input_scale, args.input_factor, width);
  const RowBuffer grad_input(scratch, args.grad_input, width);
  const Tile totals = Tile::allocate(scratch, 3, width);
  const bool third_row = partials && partials.rows == 3;
  const bool needs_rows = args.grad_input || args.grad_residual || third_row;
  fill(totals, 0);

  for (int64_t r = rows.first; r < rows.end(); ++r) {
    const float *x = sum.read(r).data, *g = grad_out.read(r).data;
    const Moments m = moments(x, width, args.eps, args.rms, Upcoming(args.sum, r + 2));
    const auto normal = [&](int64_t c) { return (load(x + c) - m.mean) * m.inverse_deviation; };
    const auto weighted = [&](int64_t c) { return load(g + c) * load(weight + c); };
    const Upcoming upcoming[] = {{args.grad_out, r + 2}, {args.grad_sum, r + 2}};
    for (int64_t c = 0; c < width; c += kLanes) {
      TK_UNROLL for (const Upcoming& next : upcoming) next.fetch(c);
      if (!partials) continue;
      store(totals.row(0) + c, fma(load(g + c), normal(c), load(totals.row(0) + c)));
      store(totals.row(1) + c, load(g + c) + load(totals.row(1) + c));
    }
    if (!needs_rows) continue;

    // What moving the mean and the deviation takes back from each element's own gradient.
    const float shift = args.rms ? 0 : sum_over_row(width, weighted) / width;
    const float stretch =
        sum_over_row(width, [&](int64_t c) { return weighted(c) * normal(c); }) / width;
    const Tile grad = grad_input.target(r);
    const float* extra = args.grad_sum ? grad_sum.read(r).data : nullptr;
    const Upcoming targets[] = {{args.grad_input, r + 2}, {args.grad_residual, r + 2}};
    for (int64_t c = 0; c < width; c += kLanes) {
      TK_UNROLL for (const Upcoming& next : targets) next.fetch(c);
      const Vec own = (weighted(c) - shift - normal(c) * stretch) * m.inverse_deviation;
      store(grad.data + c, extra ? own + load(extra + c) : own);
    }
    write(grad, args.grad_residual.slice_rows(r, 1));
    if (!args.grad_input && !third_row) continue;
    dropout.apply_to_rows(grad, r);
    const float* branch = third_row && args.input ? input.read(r).data : nullptr;
    for (int64_t c = 0; branch && c < width; c += kLanes) {
      const Vec scaled = load(branch + c) * args.input_factor;
      store(totals.row(2) + c, fma(load(grad.data + c), scaled, load(totals.row(2) + c)));
    }
    multiply_row(grad, factors);
    for (int64_t c = 0; third_row && !branch && c < width; c += kLanes) {
      store(totals.row(2) + c, load(grad.data + c) + load(totals.row(2) + c));
    }
    grad_input.commit(r);
  }
  write(totals, partials);
}

}  // namespace

void norm_backward(const NormBackwardArgs& args) {
  const Partition tasks(args.sum.rows, 1, args.partials.heads);
  parallel(tasks.parts(),
           [&](int64_t task) { run_rows(args, tasks[task], args.partials.matrix(0, task)); });
}

}  // namespace tk::cpu::TK_ISA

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
  const RowBuffer grad_residual(scratch, args.grad_residual, width);
  const Tile totals = Tile::allocate(scratch, 3, width);
  const bool third_row = partials && partials.rows == 3;
  fill(totals, 0);

  for (int64_t r = rows.first; r < rows.end(); ++r) {
    const float *x = sum.read(r).data, *g = grad_out.read(r).data;
    const auto weighted = [&](int64_t c) { return load(g + c) * load(weight + c); };
    // Each pass waits for the sums of the one before, so it gathers all that it can.
    const Upcoming next_sum(args.sum, r + 2), next_grad(args.grad_out, r + 2);
    const auto [sum_x, sum_weighted] =
        args.rms ? TwoSums{} : sum_over_row(width, [&](int64_t c) TK_INLINE_LAMBDA {
          return TwoTerms{load(x + c), weighted(c)};
        });
    const float mean = sum_x / width;
    const auto [squares, products] = sum_over_row(width, [&](int64_t c) TK_INLINE_LAMBDA {
      next_sum.fetch(c), next_grad.fetch(c);
      const Vec centred = load(x + c) - mean;
      return TwoTerms{centred * centred, weighted(c) * centred};
    });
    const float inverse_deviation = 1 / __builtin_sqrtf(squares / width + args.eps);

    // What moving the mean and the deviation takes back from each element's own gradient.
    const float shift = sum_weighted / width, stretch = products / width * inverse_deviation;
    const float* extra = args.grad_sum ? grad_sum.read(r).data : nullptr;
    const Upcoming upcoming[] = {
        {args.grad_sum, r + 2}, {args.grad_input, r + 2}, {args.grad_residual, r + 2}};
    float *for_weight = totals.row(0), *for_bias = totals.row(1);
    const auto gradient = [=](int64_t c) TK_INLINE_LAMBDA {
      TK_UNROLL for (const Upcoming& next : upcoming) next.fetch(c);
      const Vec normal = (load(x + c) - mean) * inverse_deviation, given = load(g + c);
      store(for_weight + c, fma(given, normal, load(for_weight + c)));
      store(for_bias + c, given + load(for_bias + c));
      const Vec own = (given * load(weight + c) - shift - normal * stretch) * inverse_deviation;
      return extra ? own + load(extra + c) : own;
    };
    if (!args.grad_input && !third_row) {
      grad_residual.assign(r, gradient);
      continue;
    }
    const Tile grad = grad_input.target(r);
    for (int64_t c = 0; c < width; c += kLanes) store(grad.data + c, gradient(c));
    write(grad, args.grad_residual.slice_rows(r, 1));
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

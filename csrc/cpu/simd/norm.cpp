// norm(dropout(input) * scale + residual). A row crosses memory once each way, and the other passes
// stay in L1.
#include "norm.h"

#include "dropout.h"
#include "entries.h"

namespace tk::cpu::TK_ISA {
namespace {

// The norm is of the sum as it would be stored, so that both outputs and the backward pass agree.
template <class E>
void add_and_round(const float* a, const float* b, const Tile sum) {
  for (int64_t c = 0; c < sum.cols; c += kLanes)
    store(sum.data + c, rounded<E>(load(a + c) + load(b + c)));
}

void norm_rows(const NormArgs& args, Span rows) {
  const int64_t width = args.input.cols;
  const Dropout dropout(args.dropout, args.seed);
  Scratch scratch;
  const float* weight = read_weight(scratch, args.weight, args.weight_offset, width).data;
  const float* bias = RowBuffer(scratch, args.bias, width).read(0).data;
  const float* factors = read_input_scale(scratch, args.input_scale, args.input_factor, width);
  const RowBuffer input(scratch, args.input, width, !dropout && !factors);
  const RowBuffer residual(scratch, args.residual, width);
  const RowBuffer sum(scratch, args.sum, width), out(scratch, args.out, width);

  for (int64_t r = rows.first; r < rows.end(); ++r) {
    Tile row = input.read(r);
    dropout.apply_to_rows(row, r);
    multiply_row(row, factors);
    if (args.residual || args.sum || dropout || factors) {
      with_float_element(args.sum.dtype, [&](auto element) {
        add_and_round<decltype(element)>(row.data, residual.read(r).data, sum.target(r));
      });
      sum.commit(r);
      row = sum.target(r);
    }
    const Moments m = moments(row.data, width, args.eps, args.rms, Upcoming(args.input, r + 2));
    const Upcoming upcoming[] = {{args.residual, r + 2}, {args.out, r + 2}};
    with_float_element(args.round_first ? args.sum.dtype : DType::Float32, [&](auto element) {
      out.assign(r, [&](int64_t c) TK_INLINE_LAMBDA {
        TK_UNROLL for (const Upcoming& next : upcoming) next.fetch(c);
        const Vec normal = (load(row.data + c) - m.mean) * m.inverse_deviation;
        return fma(rounded<decltype(element)>(normal), load(weight + c), load(bias + c));
      });
    });
  }
}

}  // namespace

void norm(const NormArgs& args) {
  const Partition tasks = rows_of_work(args.input);
  parallel(tasks.parts(), [&](int64_t task) { norm_rows(args, tasks[task]); });
}

}  // namespace tk::cpu::TK_ISA

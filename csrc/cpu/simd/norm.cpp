// norm(dropout(input) + residual). A row crosses memory once each way; the other passes stay in L1.
#include "norm.h"

#include "dropout.h"
#include "element.h"
#include "entries.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kElementsPerTask = 1 << 14;  // below this, waking a thread costs more

// The norm is of the sum as it would be stored, so that both outputs and the backward pass agree.
template <class E>
void add_and_round(const Tile row, const Tile addend) {
  for (int64_t c = 0; c < row.cols; c += kLanes) {
    char rounded[sizeof(Vec)];
    E::store(rounded, load(row.data + c) + load(addend.data + c));
    store(row.data + c, E::load(rounded));
  }
}

void norm_rows(const NormArgs& args, Span rows) {
  const int64_t width = args.input.cols;
  const Dropout dropout(args.dropout, args.seed);
  Scratch scratch;
  const Tile weight = read_weight(scratch, args.weight, width);
  const Tile bias = Tile::allocate(scratch, 1, width), row = Tile::allocate(scratch, 1, width);
  const Tile residual = Tile::allocate(scratch, 1, width);
  read(args.bias, bias);

  for (int64_t r = rows.first; r < rows.end(); ++r) {
    read(args.input.slice_rows(r, 1), row);
    dropout.apply_to_rows(row, r);
    if (args.residual || dropout) {
      read(args.residual.slice_rows(r, 1), residual);
      with_float_element(args.sum.dtype,
                         [&](auto element) { add_and_round<decltype(element)>(row, residual); });
    }
    write(row, args.sum.slice_rows(r, 1));
    const Moments m = moments(row.data, width, args.eps, args.rms);
    for (int64_t c = 0; c < width; c += kLanes) {
      const Vec normal = (load(row.data + c) - m.mean) * m.inverse_deviation;
      store(row.data + c, fma(normal, load(weight.data + c), load(bias.data + c)));
    }
    write(row, args.out.slice_rows(r, 1));
  }
}

}  // namespace

void norm(const NormArgs& args) {
  const int64_t worthwhile = args.input.rows * args.input.cols / kElementsPerTask;
  const Partition tasks(args.input.rows, 1, least(worthwhile, thread_count()));
  parallel(tasks.parts(), [&](int64_t task) { norm_rows(args, tasks[task]); });
}

}  // namespace tk::cpu::TK_ISA

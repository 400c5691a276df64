// The loss of each row of logits, and in their place its gradient.
#include "entries.h"
#include "functions.h"
#include "norm.h"

namespace tk::cpu::TK_ISA {
namespace {

// Returns the loss. With `factor`, leaves that multiple of its gradient in the row.
float run_row(const Tile row, int64_t target, float smoothing, const float* factor) {
  const int64_t width = row.cols;
  float* x = row.data;
  const float mean =
      smoothing ? sum_over_row(width, [&](int64_t c) { return load(x + c); }) / width : 0;
  for (int64_t c = width; c < row.pitch; ++c) x[c] = -kInfinity;
  Vec tops = splat(-kInfinity);
  for (int64_t c = 0; c < width; c += kLanes) tops = max(tops, load(x + c));
  float top = tops[0];
  for (int lane = 1; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;

  const float wanted = x[target];
  const float total = sum_over_row(width, [&](int64_t c) {
    const Vec weight = exp2((load(x + c) - top) * kLog2e);
    store(x + c, weight);
    return weight;
  });
  if (factor) {
    const float each = *factor / total, uniform = *factor * smoothing / width;
    const float at_target = *factor * (x[target] / total - (1 - smoothing)) - uniform;
    for (int64_t c = 0; c < width; c += kLanes) store(x + c, load(x + c) * each - uniform);
    x[target] = at_target;
  }
  const float spread = smoothing ? smoothing * (top - mean) : 0;
  return __builtin_logf(total) + (1 - smoothing) * (top - wanted) + spread;
}

// Turns the products into the logits that the loss is of, and notes each one's slope.
void scale_and_cap(const Tile row, const Tile slopes, float scale, float softcap) {
  for (int64_t c = 0; c < row.cols; c += kLanes) {
    const Vec x = load(row.data + c), t = softcap ? tanh(x * (scale / softcap)) : Vec{};
    store(row.data + c, softcap ? softcap * t : scale * x);
    store(slopes.data + c, scale * (1.0f - t) * (1.0f + t));
  }
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args) {
  const Partition tasks(args.logits.rows, 1, 4 * thread_count());
  parallel(tasks.parts(), [&](int64_t task) {
    Scratch scratch;
    const Tile row = Tile::allocate(scratch, 1, args.logits.cols);
    const bool is_plain = args.scale == 1 && args.softcap == 0;
    const Tile slopes = Tile::allocate(scratch, 1, is_plain ? 0 : row.cols);
    for (int64_t r = tasks[task].first; r < tasks[task].end(); ++r) {
      const int64_t target = load_as<int64_t>(args.target.at(0, r));
      const float factor = args.factors ? load_as<float>(args.factors.at(0, r)) : 0;
      float loss = 0;
      if (target >= 0 && target < row.cols) {
        read(args.logits.slice_rows(r, 1), row);
        if (!is_plain) scale_and_cap(row, slopes, args.scale, args.softcap);
        loss = run_row(row, target, args.smoothing, args.factors ? &factor : nullptr);
        for (int64_t c = 0; args.factors && c < slopes.cols; c += kLanes) {
          store(row.data + c, load(row.data + c) * load(slopes.data + c));
        }
      } else {
        fill(row, 0);
      }
      store(args.losses.at(0, r), loss);
      if (args.factors) write(row, args.logits.slice_rows(r, 1));
    }
  });
}

}  // namespace tk::cpu::TK_ISA

// The loss of each row of logits, and in their place its gradient.
#include "entries.h"
#include "functions.h"
#include "norm.h"

namespace tk::cpu::TK_ISA {
namespace {

struct RowResults {
  float loss, entropy, mean, is_top;
};

// Of x[0] to x[count - 1].
float largest(const float* x, int64_t count) {
  Vec tops = splat(-kInfinity);
  int64_t c = 0;
  for (; c + kLanes <= count; c += kLanes) tops = max(tops, load(x + c));
  float top = -kInfinity;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (; c < count; ++c) top = x[c] > top ? x[c] : top;
  return top;
}

// Below the bound a logit's weight is zero, and zero times an infinite gap would be NaN.
TK_INLINE Vec gap_to(float top, const float* x) { return max(splat(-200), load(x) - top); }

// With factors, it leaves the gradient in the row. The entropy reads each logit beside its weight,
// so it needs `room` for the weights. Without that they overwrite the logits.
RowResults run_row(const CrossEntropyArgs& args, int64_t r, int64_t target, const Tile row,
                   float* room) {
  const int64_t width = row.cols;
  const float smoothing = args.smoothing;
  float *x = row.data, *weights = room ? room : x;
  RowResults results = {};
  if (smoothing || args.statistics) {
    results.mean = sum_over_row(width, [&](int64_t c) { return load(x + c); }) / width;
  }
  for (int64_t c = width; c < row.pitch; ++c) x[c] = -kInfinity;
  const float top = largest(x, width), wanted = x[target];
  results.is_top = args.statistics && wanted == top && largest(x, target) < top;

  // The target stays out of the sum, or the loss of a near-certain one would be rounded away.
  x[target] = -kInfinity;
  const float others = sum_over_row(width, [&](int64_t c) {
    const Vec weight = exp2((load(x + c) - top) * kLog2e);
    store(weights + c, weight);
    return weight;
  });
  const float own = __builtin_expf(wanted - top), total = others + own;
  x[target] = wanted, weights[target] = own;
  const float log_total = own == 1 ? __builtin_log1pf(others) : __builtin_logf(total);
  const float spread = smoothing ? smoothing * (top - results.mean) : 0;
  results.loss = log_total + (1 - smoothing) * (top - wanted) + spread;
  const auto weighted_gap = [&](int64_t c) { return load(weights + c) * gap_to(top, x + c); };
  const float mean_gap = room ? sum_over_row(width, weighted_gap) / total : 0;
  results.entropy = log_total - mean_gap;
  if (!args.factors) return results;

  const float factor = load_as<float>(args.factors.at(0, r));
  const float each = factor / total, uniform = factor * smoothing / width;
  float at_target = factor * (smoothing - others / total) - uniform;
  if (args.entropy_factors) {
    const float slope = load_as<float>(args.entropy_factors.at(0, r)) / total;
    at_target -= own == 0 ? 0 : own * slope * (wanted - top - mean_gap);
    for (int64_t c = 0; c < width; c += kLanes) {
      store(x + c, load(weights + c) * (each - slope * (gap_to(top, x + c) - mean_gap)) - uniform);
    }
  } else {
    for (int64_t c = 0; c < width; c += kLanes) store(x + c, load(weights + c) * each - uniform);
  }
  x[target] = at_target;
  return results;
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
    const bool has_entropy = args.statistics || args.entropy_factors;
    float* room = has_entropy ? Tile::allocate(scratch, 1, row.cols).data : nullptr;
    for (int64_t r = tasks[task].first; r < tasks[task].end(); ++r) {
      const int64_t target = load_as<int64_t>(args.target.at(0, r));
      RowResults results = {};
      if (target >= 0 && target < row.cols) {
        read(args.logits.slice_rows(r, 1), row);
        if (!is_plain) scale_and_cap(row, slopes, args.scale, args.softcap);
        results = run_row(args, r, target, row, room);
        for (int64_t c = 0; args.factors && c < slopes.cols; c += kLanes) {
          store(row.data + c, load(row.data + c) * load(slopes.data + c));
        }
      } else {
        fill(row, 0);
      }
      store(args.losses.at(0, r), results.loss);
      if (args.statistics) {
        store(args.statistics.at(r, 0), results.entropy);
        store(args.statistics.at(r, 1), results.mean);
        store(args.statistics.at(r, 2), results.is_top);
      }
      if (args.factors) write(row, args.logits.slice_rows(r, 1));
    }
  });
}

}  // namespace tk::cpu::TK_ISA

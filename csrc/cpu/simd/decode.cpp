// A few queries cannot fill the vector lanes, so here score tiles are [query, key]. The queries of
// all the heads that share a key head are the rows of one tile, and read the cache once.
#include "decode.h"

#include "scores.h"
#include "stream.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kMaxRows = 64;  // their scores for a block of keys stay in L2
constexpr int64_t kMinSplitKeys = 128, kKeysPerTask = 1024;
constexpr int64_t kEarlyValues = 32;

// The softmax of some rows over some of the keys.
struct Partial {
  Tile out;    // [row, value dim], not yet divided by the sum
  Tile stats;  // [2, row]: the maximum, and the sum of weights relative to it

  static Partial allocate(Scratch& scratch, int64_t rows, int64_t value_dim) {
    return {Tile::allocate(scratch, rows, value_dim), Tile::allocate(scratch, 2, rows)};
  }
  float& maximum(int64_t row) const { return stats.row(0)[row]; }
  float& total(int64_t row) const { return stats.row(1)[row]; }
};

// A row that has seen no key has a maximum of -inf, and -inf - -inf is NaN.
float shift_for(float maximum) { return maximum == -kInfinity ? 0 : maximum; }

void scores_to_weights(const Tile scores, const Partial& partial, float exponent_scale) {
  for (int64_t r = 0; r < scores.rows; ++r) {
    float* row = scores.row(r);
    Vec top = splat(-kInfinity), total = {};
    for (int64_t c = 0; c < scores.cols; c += kLanes) top = max(top, load(row + c));
    const float shift = shift_for(partial.maximum(r) = largest(top));
    for (int64_t c = 0; c < scores.cols; c += kLanes) {
      const Vec weight = bounded_exp2((load(row + c) - shift) * exponent_scale);
      store(row + c, weight);
      total += weight;
    }
    partial.total(r) = sum(total);
  }
}

void merge(const Partial into, const Partial from, float exponent_scale) {
  for (int64_t r = 0; r < into.out.rows; ++r) {
    const float top = into.maximum(r) > from.maximum(r) ? into.maximum(r) : from.maximum(r);
    const Vec keep = exp2(splat((into.maximum(r) - shift_for(top)) * exponent_scale));
    const Vec take = exp2(splat((from.maximum(r) - shift_for(top)) * exponent_scale));
    into.maximum(r) = top;
    into.total(r) = into.total(r) * keep[0] + from.total(r) * take[0];
    for (int64_t c = 0; c < into.out.cols; c += kLanes) {
      float* at = into.out.row(r) + c;
      store(at, fma(load(at), keep, load(from.out.row(r) + c) * take));
    }
  }
}

// Neighbouring heads of one sequence, which see the same keys.
class Group {
 public:
  Group(const AttentionArgs& args, int64_t first_plane, int64_t size)
      : args_(args),
        head_(args, first_plane / args.query.heads, first_plane % args.query.heads),
        size_(size),
        queries_(head_.query_count()) {}

  int64_t rows() const { return size_ * queries_; }
  float exponent_scale() const { return head_.exponent_scale; }

  // Attends to one of `splits` equal shares of the visible keys.
  void attend(int64_t split, int64_t splits, const Partial& result) const {
    if (queries_ == 0) return;  // an empty sequence of a packed batch
    const Span all = head_.visible_keys({0, queries_}, {0, head_.key_count()});
    const int64_t first = all.first + all.count * split / splits;
    const int64_t count = all.first + all.count * (split + 1) / splits - first;
    Scratch scratch;
    const Tile query = Tile::allocate(scratch, rows(), args_.query.cols);
    for (int64_t h = 0; h < size_; ++h) {
      read(head_.of_queries(args_.query, h), query.slice_rows(h * queries_, queries_));
    }
    attend_block(query, {first, least(count, kMaxAddedRows)}, result);
    const Partial next = Partial::allocate(scratch, rows(), args_.out.cols);
    for (int64_t done = kMaxAddedRows; done < count; done += kMaxAddedRows) {
      attend_block(query, {first + done, least(count - done, kMaxAddedRows)}, next);
      merge(result, next, head_.exponent_scale);
    }
  }

  // Divides by the sum and writes the results. A query with no visible key gets zeros.
  void finish(const Partial& result) const {
    if (args_.sinks) add_sinks(result);
    for (int64_t r = 0; r < rows(); ++r) {
      const Tile row = result.out.slice_rows(r, 1);
      if (result.total(r) == 0) {
        result.maximum(r) = 0;
        fill(row, 0);
      } else {
        scale(row, result.total(r) = 1 / result.total(r));
      }
    }
    for (int64_t h = 0; h < size_; ++h) {
      write(result.out.slice_rows(h * queries_, queries_), head_.of_queries(args_.out, h));
      const Matrix stats = head_.stats(h);
      for (int64_t q = 0; q < queries_; ++q) {
        store(stats.at(0, q), result.maximum(h * queries_ + q));
        store(stats.at(1, q), result.total(h * queries_ + q));
      }
    }
  }

 private:
  void add_sinks(const Partial& result) const {
    Scratch scratch;
    const Partial sinks = Partial::allocate(scratch, rows(), args_.out.cols);
    fill(sinks.out, 0);
    for (int64_t r = 0; r < rows(); ++r) {
      sinks.maximum(r) = head_.sink(r / queries_), sinks.total(r) = 1;
    }
    merge(result, sinks, head_.exponent_scale);
  }

  void attend_block(const Tile& query, Span keys, const Partial& result) const {
    Scratch scratch;
    const Tile scores = Tile::allocate(scratch, rows(), keys.count);
    // Padding is never read: it may hold NaN, which a weight of zero would not cancel.
    const auto each_run = [&](const View& cache, const auto& body) {
      const Matrix all = head_.of_keys(cache);
      for (Span run = head_.first_run(keys); run.count > 0;
           run = head_.first_run({run.end(), keys.end() - run.end()})) {
        body(all.slice_rows(run.first, run.count),
             scores.slice_cols(run.first - keys.first, run.count));
      }
    };
    each_run(args_.key, [&](const Matrix& run, const Tile& part) { dot_rows(query, run, part); });
    // The first values arrive during the softmax.
    Prefetcher values;
    values.add(head_.of_keys(args_.value).slice_rows(keys.first, least(keys.count, kEarlyValues)));
    values.finish();
    head_.finish_score_rows(scores, keys);
    scores_to_weights(scores, result, head_.exponent_scale);
    fill(result.out, 0);
    each_run(args_.value,
             [&](const Matrix& run, const Tile& part) { add_rows(part, run, result.out); });
  }

  const AttentionArgs& args_;
  const Head head_;
  const int64_t size_, queries_;
};

int64_t mean_keys(const AttentionArgs& args) {
  return args.k_starts ? args.key.rows / sequence_count(args) : args.key.rows;
}

int64_t group_size(const AttentionArgs& args) {
  if (args.key_mask && args.key_mask.head_stride != 0) return 1;
  const int64_t sharing = args.query.heads / args.key.heads;
  int64_t size = least(sharing, most(kMaxRows / args.longest_query, 1));
  while (sharing % size != 0) --size;
  return size;
}

}  // namespace

bool suits_decode(const AttentionArgs& args) {
  if (args.dropout.threshold != 0 || !args.key.rows_are_dense() || !args.value.rows_are_dense()) {
    return false;
  }
  // Each score here costs a sum across the lanes, which only a long head pays for. A long cache
  // comes from memory, which this kernel reads faster.
  const bool is_long = mean_keys(args) >= 2 * kMinSplitKeys;
  if (args.longest_query <= (args.key.cols < 64 ? 5 : is_long ? 12 : 7)) return true;
  // The general kernel would leave half of the threads idle.
  return args.longest_query <= 16 && is_long &&
         2 * sequence_count(args) * args.query.heads <= thread_count();
}

void decode(const AttentionArgs& args) {
  const int64_t size = group_size(args), groups = sequence_count(args) * args.query.heads / size;
  const int64_t keys = mean_keys(args);
  const int64_t rows = size * args.longest_query;
  const bool threaded =
      is_worth_threads(groups * keys * (args.key.cols + args.value.cols) * (3 + rows));
  const int64_t splits = threaded ? most(balanced(keys, kMinSplitKeys, 1, groups).parts(), 1) : 1;

  if (splits == 1) {
    // Against a short cache, handing out each group on its own would cost as much as the work.
    const Partition runs = balanced(groups, 1, least(groups, groups * keys / kKeysPerTask), 1);
    return parallel_if(threaded, runs.parts(), [&](int64_t task) {
      const Span run = runs[task];
      for (int64_t index = run.first; index < run.end(); ++index) {
        const Group group(args, index * size, size);
        Scratch scratch;
        const Partial result = Partial::allocate(scratch, group.rows(), args.out.cols);
        group.attend(0, 1, result);
        group.finish(result);
      }
    });
  }
  Scratch shared;
  const Tile outs = Tile::allocate(shared, groups * splits * rows, args.out.cols);
  const Tile stats = Tile::allocate(shared, groups * splits * 2, rows);
  const auto partial_of = [&](const Group& group, int64_t task) {
    return Partial{outs.slice_rows(task * rows, group.rows()), stats.slice_rows(task * 2, 2)};
  };
  parallel(groups * splits, [&](int64_t task) {
    const Group group(args, task / splits * size, size);
    group.attend(task % splits, splits, partial_of(group, task));
  });
  // In a fixed order, so that the result does not depend on which thread finished first.
  for (int64_t index = 0; index < groups; ++index) {
    const Group group(args, index * size, size);
    const Partial result = partial_of(group, index * splits);
    for (int64_t split = 1; split < splits; ++split) {
      merge(result, partial_of(group, index * splits + split), group.exponent_scale());
    }
    group.finish(result);
  }
}

void decode_products(const Matrix& key, const Matrix& query, const Tile& out) {
  Scratch scratch;
  const Tile rows = Tile::allocate(scratch, query.rows, query.cols);
  const Tile products = Tile::allocate(scratch, query.rows, key.rows);
  read(query, rows);
  dot_rows(rows, key, products);
  read(products.matrix().transposed(), out);
}

}  // namespace tk::cpu::TK_ISA

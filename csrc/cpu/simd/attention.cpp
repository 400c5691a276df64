// Attention with an online softmax. A task takes a few panels of one head's queries past each
// block of keys, so the block is converted once and no score outlives its tile.
#include "decode.h"
#include "entries.h"
#include "scores.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kPanelsPerTask = 8;
constexpr int64_t kShort = 256;  // keys in a sequence, on average
constexpr int64_t kKeysPerSum = 8;

// The running softmax of one panel of queries.
struct Softmax {
  Span queries;
  Panel query;  // [dim, query]
  Tile out;     // [value dim, query], not yet divided by the sum
  Tile stats;   // the maximum so far, and the sum of weights relative to it
  bool started;
};

// Turns some columns of scores into weights, and moves what was summed so far to the new maximum.
// Each vector of columns is a chain of dependent steps, so several go through together.
template <int Vectors>
void fold_columns(const Tile scores, const Tile out, const Tile stats, float exponent_scale) {
  Vec top[Vectors], shift[Vectors], decay[Vectors], total[Vectors] = {};
  TK_UNROLL for (int v = 0; v < Vectors; ++v) top[v] = load(stats.row(0) + v * kLanes);
  for (int64_t r = 0; r < scores.rows; ++r) {
    TK_UNROLL for (int v = 0; v < Vectors; ++v) {
      top[v] = max(top[v], load(scores.row(r) + v * kLanes));
    }
  }
  TK_UNROLL for (int v = 0; v < Vectors; ++v) {
    // A query that has seen no key yet has a maximum of -inf, and -inf - -inf is NaN.
    shift[v] = top[v] == -kInfinity ? Vec{} : top[v];
    decay[v] = exp2((load(stats.row(0) + v * kLanes) - shift[v]) * exponent_scale);
    store(stats.row(0) + v * kLanes, top[v]);
  }
  // A running sum rounds at its full size for each key, and a sink's gradient has that error twice.
  // So a few keys are added up by themselves first.
  for (int64_t first = 0; first < scores.rows; first += kKeysPerSum) {
    Vec part[Vectors] = {};
    for (int64_t r = first, end = least(first + kKeysPerSum, scores.rows); r < end; ++r) {
      TK_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* at = scores.row(r) + v * kLanes;
        const Vec weight = bounded_exp2((load(at) - shift[v]) * exponent_scale);
        store(at, weight);
        part[v] += weight;
      }
    }
    TK_UNROLL for (int v = 0; v < Vectors; ++v) total[v] += part[v];
  }
  TK_UNROLL for (int v = 0; v < Vectors; ++v) {
    float* at = stats.row(1) + v * kLanes;
    store(at, fma(load(at), decay[v], total[v]));
  }
  for (int64_t d = 0; d < out.rows; ++d) {
    TK_UNROLL for (int v = 0; v < Vectors; ++v) {
      store(out.row(d) + v * kLanes, load(out.row(d) + v * kLanes) * decay[v]);
    }
  }
}

void fold_block(const Tile& scores, const Softmax& state, float exponent_scale) {
  const Tile out = state.out.slice_rows(0, state.started ? state.out.rows : 0);
  for (int64_t c = 0, cols; c < scores.cols; c += cols) {
    cols = scores.cols - c > 3 * kLanes ? 4 * kLanes : kLanes;
    const auto fold = cols > kLanes ? fold_columns<4> : fold_columns<1>;
    fold(scores.slice_cols(c, cols), out.slice_cols(c, cols), state.stats.slice_cols(c, cols),
         exponent_scale);
  }
}

// Divides by the sum. A query with no visible key gets zeros.
void normalise(const Softmax& state) {
  const Tile out = state.out, stats = state.stats;
  if (!state.started) fill(out, 0);
  for (int64_t c = 0; c < out.cols; c += kLanes) {
    const Vec total = load(stats.row(1) + c), inverse = 1.0f / total;
    for (int64_t d = 0; d < out.rows; ++d) {
      store(out.row(d) + c, total == 0 ? Vec{} : load(out.row(d) + c) * inverse);
    }
    store(stats.row(0) + c, total == 0 ? Vec{} : load(stats.row(0) + c));
    store(stats.row(1) + c, total == 0 ? Vec{} : inverse);
  }
}

void attend(const AttentionArgs& args, const Head& head, Span queries, Prefetcher& ahead) {
  const bool paired = uses_pairs(args.query.dtype);
  const Matrix query = head.of_queries(args.query), key = head.of_keys(args.key);
  const Matrix value = head.of_keys(args.value);
  const int64_t dim = query.cols, value_dim = args.out.cols;
  Scratch scratch;

  const Partition panels = panels_of(queries.count);
  const float sink = head.sink();
  Softmax states[kPanelsPerTask];
  for (int64_t p = 0; p < panels.parts(); ++p) {
    const Span span = {queries.first + panels[p].first, panels[p].count};
    const Matrix columns = query.slice_rows(span.first, span.count).transposed();
    states[p] = {span, pack(columns, paired, Tile::allocate(scratch, dim, span.count)),
                 Tile::allocate(scratch, value_dim, span.count),
                 Tile::allocate(scratch, 2, span.count), false};
    fill(states[p].stats.slice_rows(0, 1), sink);
    fill(states[p].stats.slice_rows(1, 1), sink != -kInfinity);
  }

  const Tile key_room = Tile::allocate(scratch, kKeyBlock, dim);
  const Tile value_room = Tile::allocate(scratch, kKeyBlock, value_dim);
  const Tile score_room = Tile::allocate(scratch, kKeyBlock, kPanelCols);
  const Tile mask_room = Tile::allocate(scratch, kKeyBlock, kPanelCols);
  const Span range = head.key_block(queries, {0, head.key_count()});
  for (int64_t first = range.first; first < range.end(); first += kKeyBlock) {
    const Span block = head.key_block(queries, {first, kKeyBlock});
    if (block.count == 0) continue;
    const Matrix keys = as_words(key.slice_rows(block.first, block.count), paired, key_room);
    const Panel values = as_panel(head.read_visible(value, queries, block, value_room), paired);

    for (int64_t p = 0; p < panels.parts(); ++p) {
      Softmax& state = states[p];
      const Span seen = head.key_block(state.queries, block);
      if (seen.count == 0 || !head.read_mask(state.queries, seen, mask_room)) continue;
      const int64_t offset = seen.first - block.first;
      const Tile scores = score_room.shaped(seen.count, state.queries.count);
      multiply_words(keys.slice_rows(offset, seen.count), state.query, scores, Into::Replace,
                     ahead);
      head.finish_scores(scores, state.queries, seen, mask_room);
      fold_block(scores, state, head.exponent_scale);
      head.dropout.apply_to_transposed(scores, state.queries.first, seen.first);
      multiply_words(values.slice_depth(offset, seen.count).as_left(), as_panel(scores, paired),
                     state.out, state.started ? Into::Add : Into::Replace, ahead);
      state.started = true;
    }
  }

  for (int64_t p = 0; p < panels.parts(); ++p) {
    const Span span = states[p].queries;
    normalise(states[p]);
    write(states[p].out, head.of_queries(args.out).slice_rows(span.first, span.count).transposed());
    write(states[p].stats, head.stats().slice_cols(span.first, span.count));
  }
}

}  // namespace

void attention(const AttentionArgs& args) {
  if (suits_decode(args)) return decode(args);
  const int64_t heads = args.query.heads, planes = sequence_count(args) * heads;
  const int64_t longest = args.longest_query;
  const Partition groups =
      balanced(longest, kPanelCols, ceil_div(longest, kPanelsPerTask * kPanelCols), planes);
  // Short sequences have little arithmetic to hide their strided reads behind. A task then takes
  // several heads, and fetches each while it works on the one before.
  const bool is_short =
      groups.parts() == 1 && args.key.rows * args.key.batches <= kShort * sequence_count(args);
  const Partition runs(planes, 1, is_short ? 4 * thread_count() : planes);
  parallel_if(is_worth_threads(args.key, planes * most(longest, kLanes)),
              runs.parts() * groups.parts(), [&](int64_t task) {
                // Last queries first: under a causal mask they are the longest tasks.
                const Span group = groups[groups.parts() - 1 - task % groups.parts()];
                const Span run = runs[task / groups.parts()];
                for (int64_t plane = run.first; plane < run.end(); ++plane) {
                  const Head head(args, plane / heads, plane % heads);
                  Prefetcher ahead;
                  if (is_short) ahead.add(head.of_queries(args.out));
                  if (plane + 1 < run.end()) {
                    const Head next(args, (plane + 1) / heads, (plane + 1) % heads);
                    ahead.add(next.of_queries(args.query));
                    ahead.add(next.of_keys(args.key));
                    ahead.add(next.of_keys(args.value));
                  }
                  const int64_t count = least(group.count, head.query_count() - group.first);
                  if (count > 0) attend(args, head, {group.first, count}, ahead);
                }
              });
}

}  // namespace tk::cpu::TK_ISA

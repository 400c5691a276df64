// Attention's gradients. Each tile of weights is recomputed from the saved row statistics, and one
// task owns every sum that it adds to, so results repeat bit for bit.
//
// Where one key has most of a query's weight, its score's gradient is a difference of near-equal
// numbers, one of them from the rounded output. A row's gradients sum to zero, so that key is left
// out of the tiles, and afterwards gets minus the sum of the others, of which a sink is one.
#include <initializer_list>

#include "decode.h"
#include "entries.h"
#include "scores.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kPanelsPerGroup = 4;
constexpr float kPeaked = 0.6f;  // a row's largest weight. Any other is then well below a half.

// The rows of Queries::stats.
enum Statistic { kMaximum, kInverseSum, kDot, kOthers, kTopKey, kStatistics };

// One panel of queries, in both of the layouts that the products take.
struct Queries {
  Span span;
  Panel query_t, grad_out_t;  // [dim, query]
  Panel query, grad_out;      // [query, dim]
  // The maximum, 1 / sum and grad_out . out. Then the summed gradients of all keys but the top one,
  // and as an integer that key, or -1 if the row has none.
  Tile stats;
  Tile grad_query_t;
};

// What a task computes. The sums that it leaves to another task are absent.
struct Share {
  Span queries, keys;
  View grad_query, grad_bias;
  Tile grad_key, grad_value;  // of `keys`
  // A task that has only some keys takes the top keys' gradients from one that has seen them all.
  View gives_tops, takes_tops;
};

Queries prepare(Scratch& scratch, const AttentionBackwardArgs& args, const Head& head, Span span,
                bool with_dots) {
  const bool paired = uses_pairs(args.forward.query.dtype);
  const auto rows_of = [&](const View& view) {
    return head.of_queries(view).slice_rows(span.first, span.count);
  };
  const auto room_for = [&](const Matrix& m) { return Tile::allocate(scratch, m.rows, m.cols); };
  const auto packed = [&](const Matrix& m) { return pack(m, paired, room_for(m)); };
  const Matrix query = rows_of(args.forward.query), grad_out = rows_of(args.grad_out);

  const Tile stats = Tile::allocate(scratch, kStatistics, span.count);
  fill(stats.slice_rows(kOthers, 1), 0);
  for (int64_t c = 0; c < span.count; c += kLanes) store(stats.row(kTopKey) + c, Vec(Ints{} - 1));
  read(head.stats().slice_cols(span.first, span.count), stats.slice_rows(0, 2));
  const Tile grad_t = room_for(grad_out.transposed());
  read(grad_out.transposed(), grad_t);
  if (with_dots) {
    Scratch passing;
    const Tile out_t = Tile::allocate(passing, grad_t.rows, grad_t.cols);
    read(rows_of(args.forward.out).transposed(), out_t);
    for (int64_t c = 0; c < span.count; c += kLanes) {
      // Its error reaches every key of the row alike, so it is summed in short runs.
      Vec dot = {};
      for (int64_t first = 0; first < out_t.rows; first += 8) {
        Vec run = {};
        for (int64_t d = first; d < least(first + 8, out_t.rows); ++d) {
          run = fma(load(out_t.row(d) + c), load(grad_t.row(d) + c), run);
        }
        dot += run;
      }
      store(stats.row(kDot) + c, dot);
    }
  }
  const Tile grad_query_t = room_for(query.transposed());
  fill(grad_query_t, 0);
  return {span,          packed(query.transposed()), as_panel(grad_t, paired),
          packed(query), packed(grad_out),           stats,
          grad_query_t};
}

// Turns scores into weights, and copies them to `copy`, which may be the same tile.
void recompute_weights(const Tile scores, const Tile stats, float exponent_scale, const Tile copy) {
  for (int64_t c = 0; c < scores.cols; c += kLanes) {
    const Vec top = load(stats.row(kMaximum) + c), inverse = load(stats.row(kInverseSum) + c);
    const Ints inside = lane_numbers() < int32_t(scores.cols - c);
    for (int64_t r = 0; r < scores.rows; ++r) {
      const Vec weight = exp2((load(scores.row(r) + c) - top) * exponent_scale) * inverse;
      store(scores.row(r) + c, inside ? weight : Vec{});
      store(copy.row(r) + c, inside ? weight : Vec{});
    }
  }
}

// For a tile that holds every key of its queries: grad_out . out again, from the tile's own terms.
// Their roundings then cancel in through_softmax, and the output need not be read.
void recompute_dots(const Tile grad, const Tile dropped, const Tile stats) {
  for (int64_t c = 0; c < grad.cols; c += kLanes) {
    Vec sums[4] = {};
    for (int64_t r = 0; r < grad.rows; r += 4) {
      TK_UNROLL for (int i = 0; i < 4; ++i) {
        if (r + i >= grad.rows) break;
        sums[i] = fma(load(dropped.row(r + i) + c), load(grad.row(r + i) + c), sums[i]);
      }
    }
    store(stats.row(kDot) + c, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
}

// Turns the gradient of the dropped weights into that of the scores, less the top keys'.
void through_softmax(const Tile grad, const Tile weights, const Tile dropped, const Tile stats,
                     int32_t first_key) {
  for (int64_t c = 0; c < grad.cols; c += kLanes) {
    const Vec dot = load(stats.row(kDot) + c);
    const Vec limit = load(stats.row(kInverseSum) + c) > kPeaked ? splat(0.5f) : splat(2);
    Ints top = Ints(load(stats.row(kTopKey) + c));
    Vec others = {};
    for (int32_t r = 0; r < grad.rows; ++r) {
      const Vec weight = load(weights.row(r) + c), g = load(grad.row(r) + c);
      Vec result = weights.data == dropped.data ? weight * (g - dot)
                                                : load(dropped.row(r) + c) * g - weight * dot;
      result = weight > limit ? Vec{} : result;
      top = weight > limit ? Ints{} + (first_key + r) : top;
      others += result;
      store(grad.row(r) + c, result);
    }
    store(stats.row(kOthers) + c, load(stats.row(kOthers) + c) + others);
    store(stats.row(kTopKey) + c, Vec(top));
  }
}

// What through_softmax has left out.
void add_top_keys(const AttentionArgs& args, const Head& head, const Queries& q,
                  const Share& share) {
  Scratch scratch;
  const Tile key = Tile::allocate(scratch, 1, args.key.cols);
  const Tile query = Tile::allocate(scratch, 1, args.key.cols);
  const float sink = head.sink();
  const Matrix keys = head.of_keys(args.key), queries = head.of_queries(args.query);
  for (int64_t c = 0; c < q.span.count; ++c) {
    const int64_t row = q.span.first + c;
    const int64_t top = __builtin_bit_cast(int32_t, q.stats.row(kTopKey)[c]);
    if (top < 0) continue;
    const auto own = [&](const View& tops) {
      return reinterpret_cast<float*>(head.of_queries(tops).at(row, 0));
    };
    // With no sink this weight is zero, and keeps a NaN or an infinity that the top key alone met.
    const float of_sink = exp2(splat((sink - q.stats.row(kMaximum)[c]) * head.exponent_scale))[0] *
                          q.stats.row(kInverseSum)[c];
    float grad = share.takes_tops ? *own(share.takes_tops)
                                  : q.stats.row(kDot)[c] * of_sink - q.stats.row(kOthers)[c];
    if (share.gives_tops) *own(share.gives_tops) = grad;
    if (share.grad_bias) {
      *reinterpret_cast<float*>(head.tile_of(share.grad_bias, {row, 1}, {top, 1}).data) += grad;
    }
    read(keys.slice_rows(top, 1), key);
    read(queries.slice_rows(row, 1), query);
    if (args.softcap) {
      Vec products = {};
      for (int64_t d = 0; d < key.cols; d += kLanes)
        products += load(key.data + d) * load(query.data + d);
      const float t = tanh(splat(sum(products) * (args.scale / args.softcap)))[0];
      grad *= (1 - t) * (1 + t);
    }
    for (int64_t d = 0; share.grad_key.data && d < key.cols; d += kLanes) {
      float* sums = share.grad_key.row(top - share.keys.first) + d;
      store(sums, fma(load(query.data + d), splat(grad), load(sums)));
    }
    for (int64_t d = 0; share.grad_query && d < key.cols; ++d) {
      q.grad_query_t.row(d)[c] += grad * key.data[d];
    }
  }
}

// Adds a tile to a float32 [key, query] matrix, which may be one column for all queries.
void add_to_bias(const Tile& grad, Matrix target) {
  const bool sum_cols = target.col_stride == 0;
  target = target.slice_cols(0, sum_cols ? 1 : grad.cols);
  Scratch scratch;
  const Tile total = Tile::allocate(scratch, target.rows, target.cols);
  read(target, total);
  for (int64_t r = 0; r < grad.rows; ++r) {
    float* row = total.row(r);
    for (int64_t c = 0; c < grad.cols; c += kLanes) {
      const Vec addend = load(grad.row(r) + c);
      sum_cols ? void(row[0] += sum(addend)) : store(row + c, load(row + c) + addend);
    }
  }
  write(total, target);
}

void run_group(const AttentionBackwardArgs& args, const Head& head, Span group,
               const Share& share) {
  const AttentionArgs& forward = args.forward;
  const bool paired = uses_pairs(forward.query.dtype), decoded = suits_decode(forward);
  const bool needs_scores =
      share.grad_query || share.grad_bias || share.grad_key.data || share.gives_tops;
  const Span range = head.key_block(group, share.keys);
  const auto has_every_key = [&](Span queries, Span keys) {
    return keys.count == head.key_block(queries, {0, head.key_count()}).count;
  };
  const bool one_block = range.count <= kKeyBlock && has_every_key(group, range);
  Scratch scratch;
  const Partition panels = panels_of(group.count);
  Queries all[kPanelsPerGroup];
  for (int64_t p = 0; p < panels.parts(); ++p) {
    all[p] =
        prepare(scratch, args, head, {group.first + panels[p].first, panels[p].count}, !one_block);
  }
  const auto room = [&](int64_t cols) { return Tile::allocate(scratch, kKeyBlock, cols); };
  const Tile key_room = room(forward.key.cols), value_room = room(forward.value.cols);
  const Tile key_words_room = room(forward.key.cols), value_words_room = room(forward.value.cols);
  const Tile weight_room = room(kPanelCols), grad_room = room(kPanelCols);
  const Tile dropped_room = head.dropout ? room(kPanelCols) : weight_room;
  const Tile spare = room(kPanelCols), slopes = forward.softcap ? room(kPanelCols) : spare;
  Prefetcher idle;

  for (int64_t first = range.first; first < range.end(); first += kKeyBlock) {
    const Span block = head.key_block(group, {first, least(kKeyBlock, range.end() - first)});
    if (block.count == 0) continue;
    const Tile key = head.read_visible(head.of_keys(forward.key), group, block, key_room);
    const Tile value = head.read_visible(head.of_keys(forward.value), group, block, value_room);
    const Matrix key_words = as_words(key, paired, key_words_room);
    const Matrix value_words = as_words(value, paired, value_words_room);
    const Panel key_panel = as_panel(key, paired);

    for (int64_t p = 0; p < panels.parts(); ++p) {
      const Queries& q = all[p];
      const Span seen = head.key_block(q.span, block);
      if (seen.count == 0 || !head.read_mask(q.span, seen, spare)) continue;
      const int64_t offset = seen.first - block.first, owned = seen.first - share.keys.first;
      const Tile weights = weight_room.shaped(seen.count, q.span.count);
      const Tile dropped = dropped_room.shaped(seen.count, q.span.count);
      const Tile grad = grad_room.shaped(seen.count, q.span.count);

      if (decoded) {
        decode_products(head.of_keys(forward.key).slice_rows(seen.first, seen.count),
                        head.of_queries(forward.query).slice_rows(q.span.first, q.span.count),
                        weights);
      } else {
        multiply_words(key_words.slice_rows(offset, seen.count), q.query_t, weights, Into::Replace,
                       idle);
      }
      if (forward.softcap) head.softcap_slopes(weights, slopes);
      head.finish_scores(weights, q.span, seen, spare);
      recompute_weights(weights, q.stats, head.exponent_scale, dropped);
      head.dropout.apply_to_transposed(dropped, q.span.first, seen.first);
      if (share.grad_value.data) {
        multiply_words(as_words(dropped, paired, spare), q.grad_out,
                       share.grad_value.slice_rows(owned, seen.count), Into::Add, idle);
      }
      if (!needs_scores) continue;

      multiply_words(value_words.slice_rows(offset, seen.count), q.grad_out_t, grad, Into::Replace,
                     idle);
      if (one_block || has_every_key(q.span, seen)) recompute_dots(grad, dropped, q.stats);
      through_softmax(grad, weights, dropped, q.stats, seen.first);
      if (share.grad_bias) add_to_bias(grad, head.tile_of(share.grad_bias, q.span, seen));
      for (int64_t i = 0; forward.softcap && i < grad.rows * grad.pitch; i += kLanes) {
        store(grad.data + i, load(grad.data + i) * load(slopes.data + i));
      }
      if (share.grad_key.data) {
        multiply_words(as_words(grad, paired, spare), q.query,
                       share.grad_key.slice_rows(owned, seen.count), Into::Add, idle);
      }
      if (share.grad_query) {
        multiply_words(key_panel.slice_depth(offset, seen.count).as_left(), as_panel(grad, paired),
                       q.grad_query_t, Into::Add, idle);
      }
    }
  }

  for (int64_t p = 0; p < panels.parts(); ++p) {
    add_top_keys(forward, head, all[p], share);
    if (!share.grad_query) continue;
    const Span span = all[p].span;
    scale(all[p].grad_query_t, forward.scale);
    write(all[p].grad_query_t,
          head.of_queries(share.grad_query).slice_rows(span.first, span.count).transposed());
  }
}

enum class Side { Both, Queries, Keys };

// All the query heads that share one head of keys, or one of `parts` cuts of one side of them.
void run_key_head(const AttentionBackwardArgs& args, int64_t sequence, int64_t key_head,
                  const View& grad_bias, Side side = Side::Both, int64_t part = 0,
                  int64_t parts = 1, const View& tops = {}) {
  const AttentionArgs& forward = args.forward;
  const int64_t sharers = forward.query.heads / forward.key.heads;
  const Head lead(forward, sequence, key_head * sharers);
  Share share = {{0, lead.query_count()}, {0, lead.key_count()}, {}, grad_bias};
  if (side != Side::Both) {
    (side == Side::Queries ? share.gives_tops : share.takes_tops) = tops;
    Span& span = side == Side::Queries ? share.queries : share.keys;
    // One block of keys stays whole, for recompute_dots.
    const bool whole = side == Side::Keys && span.count <= kKeyBlock;
    const Partition cuts(span.count, kPanelCols, whole ? 1 : parts);
    if (part >= cuts.parts()) return;
    span = cuts[part];
  }
  Scratch scratch;
  const auto sums_for = [&](const View& target) {
    if (!target || side == Side::Queries) return Tile{};
    const Tile sums = Tile::allocate(scratch, share.keys.count, target.cols);
    fill(sums, 0);
    return sums;
  };
  share.grad_query = side == Side::Keys ? View{} : args.grad_query;
  share.grad_key = sums_for(args.grad_key);
  share.grad_value = sums_for(args.grad_value);
  const bool has_sums = share.grad_query || share.grad_key.data || share.grad_value.data;
  if (!has_sums && !grad_bias && !share.gives_tops) return;

  const int64_t count = share.queries.count;
  const Partition groups(count, kPanelCols, ceil_div(count, kPanelsPerGroup * kPanelCols));
  for (int64_t h = 0; h < sharers; ++h) {
    const Head head(forward, sequence, key_head * sharers + h);
    for (int64_t g = 0; g < groups.parts(); ++g) {
      run_group(args, head, {share.queries.first + groups[g].first, groups[g].count}, share);
    }
  }
  const auto finish = [&](const Tile& sums, const View& target) {
    if (sums.data) write(sums, lead.of_keys(target).slice_rows(share.keys.first, sums.rows));
  };
  scale(share.grad_key, forward.scale);
  finish(share.grad_key, args.grad_key);
  finish(share.grad_value, args.grad_value);
}

// Heads that share a slice of the bias take turns in one task. If that leaves threads idle, they
// are dealt out over several copies of the gradient, which are added up at the end.
void run_with_bias(const AttentionBackwardArgs& args) {
  const View& bias = args.grad_bias;
  const int64_t sequences = bias.batches, key_heads = args.forward.key.heads;
  const int64_t own_sequences = bias.batch_stride ? sequences : 1;
  const int64_t own_heads = bias.head_stride ? key_heads : 1;
  const int64_t slices = own_sequences * own_heads, sharing_heads = key_heads / own_heads;
  const Partition turns(sequences * key_heads / slices, 1, ceil_div(thread_count(), slices));
  const int64_t size = own_sequences * (bias.head_stride ? bias.heads : 1) *
                       (bias.row_stride ? bias.rows : 1) * bias.cols;
  Scratch scratch;
  const Tile copies = Tile::allocate(scratch, turns.parts() - 1, size);
  fill(copies, 0);
  parallel(slices * turns.parts(), [&](int64_t task) {
    const int64_t slice = task % slices, copy = task / slices;
    View target = bias;
    if (copy > 0) target.data = reinterpret_cast<char*>(copies.row(copy - 1));
    for (int64_t turn = turns[copy].first; turn < turns[copy].end(); ++turn) {
      run_key_head(args, slice / own_heads + turn / sharing_heads,
                   slice % own_heads + turn % sharing_heads, target);
    }
  });
  float* total = reinterpret_cast<float*>(bias.data);
  for (int64_t copy = 0; copy < copies.rows; ++copy) {
    int64_t i = 0;
    for (; i + kLanes <= size; i += kLanes)
      store(total + i, load(total + i) + load(copies.row(copy) + i));
    for (; i < size; ++i) total[i] += copies.row(copy)[i];
  }
}

}  // namespace

void attention_backward(const AttentionBackwardArgs& args) {
  const int64_t key_heads = args.forward.key.heads;
  const int64_t planes = sequence_count(args.forward) * key_heads;
  if (planes == 0) return;
  if (args.grad_bias) return run_with_bias(args);
  if (2 * planes > thread_count()) {
    const AttentionArgs& forward = args.forward;
    const int64_t queries = sequence_count(forward) * forward.query.heads * forward.longest_query;
    return parallel_if(is_worth_threads(forward.key, 4 * queries), planes, [&](int64_t plane) {
      run_key_head(args, plane / key_heads, plane % key_heads, {});
    });
  }
  // Too few heads for the threads: recompute the weights once for each side, and cut both up.
  const int64_t parts = ceil_div(thread_count(), planes);
  const View& query = args.forward.query;
  Scratch scratch;
  View tops = {{nullptr, DType::Float32, query.rows, 1, 4, 4},
               query.batches,
               query.heads,
               4 * query.heads * query.rows,
               4 * query.rows};
  if (args.grad_key) {
    tops.data = reinterpret_cast<char*>(scratch.floats(query.batches * query.heads * query.rows));
  }
  for (const Side side : {Side::Queries, Side::Keys}) {
    parallel(planes * parts, [&](int64_t task) {
      const int64_t plane = task / parts;
      run_key_head(args, plane / key_heads, plane % key_heads, {}, side, task % parts, parts, tops);
    });
  }
}

}  // namespace tk::cpu::TK_ISA

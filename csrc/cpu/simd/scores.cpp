#include "scores.h"

namespace tk::cpu::TK_ISA {
namespace {

Span span_of(const View& starts, int64_t sequence, int64_t dense_length) {
  if (!starts) return {0, dense_length};
  const int64_t first = load_as<int32_t>(starts.at(0, sequence));
  return {first, load_as<int32_t>(starts.at(0, sequence + 1)) - first};
}

// Folding a scale into the exponent keeps the maximum the maximum only if the scale is positive.
bool folds_scale(const AttentionArgs& args) {
  return !args.bias && !args.alibi_slopes && !args.softcap && args.scale > 0;
}

TK_INLINE Vec scaled_and_biased(const AttentionArgs& args, Vec products, Vec bias) {
  if (!args.softcap) return fma(products, splat(args.scale), bias);
  return fma(tanh(products * (args.scale / args.softcap)), splat(args.softcap), bias);
}

}  // namespace

Head::Head(const AttentionArgs& args, int64_t sequence, int64_t head)
    : dropout(args.dropout, args.seed, sequence * args.query.heads + head),
      exponent_scale(folds_scale(args) ? args.scale * kLog2e : kLog2e),
      args_(args),
      sequence_(sequence),
      batch_(args.q_starts ? 0 : sequence),
      head_(head),
      queries_(span_of(args.q_starts, sequence, args.query.rows)),
      keys_(span_of(args.k_starts, sequence, args.key.rows)),
      key_mask_(args.key_mask.matrix(batch_, head)),
      first_key_(0),
      end_key_(keys_.count) {
  while (end_key_ >= 8 && eight_are(false, end_key_ - 8)) end_key_ -= 8;
  while (end_key_ > 0 && !is_real(end_key_ - 1)) --end_key_;
  first_key_ = skip(false, 0, end_key_);
  shift_ = args.band.bottom_right ? keys_.count - queries_.count : 0;
  const int64_t endless = keys_.count + queries_.count;
  low_ = shift_ - (args.band.left < 0 ? endless : least(args.band.left, endless));
  high_ = shift_ + (args.band.right < 0 ? endless : least(args.band.right, endless));
}

bool Head::is_real(int64_t key) const { return !key_mask_ || *key_mask_.at(0, key); }

bool Head::eight_are(bool real, int64_t key) const {
  return key_mask_ && key_mask_.rows_are_dense() &&
         load_as<uint64_t>(key_mask_.at(0, key)) == (real ? 0x0101010101010101u : 0);
}

int64_t Head::skip(bool real, int64_t key, int64_t end) const {
  if (!key_mask_) return real ? end : key;
  while (key + 8 <= end && eight_are(real, key)) key += 8;
  while (key < end && is_real(key) == real) ++key;
  return key;
}

Matrix Head::of_queries(const View& view, int64_t later) const {
  return view.matrix(batch_, head_ + later).slice_rows(queries_.first, queries_.count);
}

Matrix Head::of_keys(const View& view) const {
  if (!view) return view;
  const int64_t group = args_.query.heads / view.heads;
  return view.matrix(batch_, head_ / group).slice_rows(keys_.first, keys_.count);
}

Matrix Head::tile_of(const View& view, Span queries, Span keys) const {
  const Matrix rows = view.matrix(sequence_, head_).slice_rows(queries.first, queries.count);
  return rows.slice_cols(keys.first, keys.count).transposed();
}

Matrix Head::stats(int64_t later) const {
  return args_.stats.matrix(batch_, head_ + later).slice_cols(queries_.first, queries_.count);
}

float Head::sink(int64_t later) const {
  if (!args_.sinks) return -kInfinity;
  const float sink = read_one(args_.sinks, 0, head_ + later);
  return folds_scale(args_) ? sink / args_.scale : sink;
}

Span Head::visible_keys(Span queries, Span within) const {
  const int64_t first = most(most(within.first, first_key_), queries.first + low_);
  const int64_t end = least(least(within.end(), end_key_), queries.end() + high_);
  return {first, most(end - first, 0)};
}

Span Head::key_block(Span queries, Span within) const {
  const Span keys = visible_keys(queries, within);
  int64_t first = skip(false, keys.first, keys.end());
  if (first == keys.end()) return {0, 0};
  first -= first % 2;
  return {first, keys.end() - first};
}

Span Head::first_run(Span within) const {
  const int64_t first = skip(false, within.first, within.end());
  return {first, skip(true, first, within.end()) - first};
}

Tile Head::read_visible(const Matrix& all, Span queries, Span keys, const Tile& room) const {
  const Tile tile = room.shaped(keys.count, all.cols);
  read(all.slice_rows(keys.first, keys.count), tile);
  const int64_t first = visible_keys(queries, keys).first;
  for (int64_t key = keys.first; key < (key_mask_ ? keys.end() : first); ++key) {
    if (key < first || !is_real(key)) fill(tile.slice_rows(key - keys.first, 1), 0);
  }
  return tile;
}

Coverage Head::coverage(Span queries, Span keys) const {
  if (!args_.mask_blocks) return args_.mask ? Coverage::Mixed : Coverage::Full;
  const Matrix blocks = args_.mask_blocks.matrix(sequence_, head_);
  const auto first =
      load_as<Coverage>(blocks.at(queries.first / kMaskBlock, keys.first / kMaskBlock));
  for (int64_t r = queries.first / kMaskBlock; r * kMaskBlock < queries.end(); ++r) {
    for (int64_t c = keys.first / kMaskBlock; c * kMaskBlock < keys.end(); ++c) {
      if (load_as<Coverage>(blocks.at(r, c)) != first) return Coverage::Mixed;
    }
  }
  return first;
}

void Head::add_alibi(float* biases, int64_t count, int64_t distance, int64_t head) const {
  const float slope = load_as<float>(args_.alibi_slopes.at(sequence_, head));
  for (int64_t c = 0; c < count; c += kLanes) {
    const Vec away = __builtin_convertvector(lane_numbers() + int32_t(distance + c), Vec);
    store(biases + c, fma(max(away, -away), splat(-slope), load(biases + c)));
  }
}

bool Head::read_mask(Span queries, Span keys, const Tile& room) const {
  const Coverage known = coverage(queries, keys);
  if (known == Coverage::Empty || known == Coverage::Full) return known == Coverage::Full;
  const Tile tile = room.shaped(keys.count, queries.count);
  read(tile_of(args_.mask, queries, keys), tile);
  Vec seen = {};
  for (int64_t i = 0; i < tile.rows * tile.pitch; i += kLanes) {
    seen = max(seen, load(tile.data + i));
  }
  return sum(seen) > 0;
}

void Head::finish_scores(const Tile& target, Span queries, Span keys, const Tile& room) const {
  const Tile scores = target;
  const int64_t size = scores.rows * scores.pitch;
  const Vec hidden = splat(-kInfinity);
  const float* allowed = room.data;
  if (!folds_scale(args_)) {
    Scratch scratch;
    const Tile bias = Tile::allocate(scratch, keys.count, queries.count);
    read(tile_of(args_.bias, queries, keys), bias);
    for (int64_t r = 0; args_.alibi_slopes && r < keys.count; ++r) {
      add_alibi(bias.row(r), queries.count, queries.first + shift_ - (keys.first + r), head_);
    }
    for (int64_t i = 0; i < size; i += kLanes) {
      store(scores.data + i, scaled_and_biased(args_, load(scores.data + i), load(bias.data + i)));
    }
  }
  if (coverage(queries, keys) != Coverage::Full) {
    for (int64_t i = 0; i < size; i += kLanes) {
      store(scores.data + i, load(allowed + i) > 0 ? load(scores.data + i) : hidden);
    }
  }
  const bool inside_band =
      keys.first >= queries.end() - 1 + low_ && keys.end() - 1 <= queries.first + high_;
  if (inside_band && !key_mask_) return;
  for (int64_t r = 0; r < scores.rows; ++r) {
    // The columns that see this key.
    const int64_t key = keys.first + r;
    const int32_t first = least(most(key - high_ - queries.first, 0), scores.cols);
    const int32_t end =
        is_real(key) ? least(most(key - low_ + 1 - queries.first, 0), scores.cols) : 0;
    if (first == 0 && end == scores.cols) continue;
    for (int32_t c = 0; c < scores.cols; c += kLanes) {
      const Vec after_first = lane_numbers() + c >= first ? load(scores.row(r) + c) : hidden;
      store(scores.row(r) + c, lane_numbers() + c < end ? after_first : hidden);
    }
  }
}

void Head::softcap_slopes(const Tile& products, const Tile& slopes) const {
  for (int64_t i = 0; i < products.rows * products.pitch; i += kLanes) {
    const Vec t = tanh(load(products.data + i) * (args_.scale / args_.softcap));
    store(slopes.data + i, (1.0f - t) * (1.0f + t));
  }
}

void Head::finish_score_rows(const Tile& target, Span keys) const {
  const Tile scores = target;
  const Vec hidden = splat(-kInfinity);
  Scratch scratch;
  const Tile operand = Tile::allocate(scratch, 1, keys.count);
  for (int64_t r = 0; r < scores.rows; ++r) {
    const int64_t query = r % queries_.count, head = head_ + r / queries_.count;
    float* row = scores.row(r);
    const auto fetch = [&](const View& view, int64_t view_row) {
      const Matrix line = view.matrix(sequence_, head).slice_rows(view_row, 1);
      read(line.slice_cols(keys.first, keys.count), operand);
    };
    const auto combine = [&](const auto& formula) {
      for (int64_t c = 0; c < scores.cols; c += kLanes) {
        store(row + c, formula(load(row + c), load(operand.data + c)));
      }
    };
    const auto hide = [&](Vec score, Vec allowed) { return allowed > 0 ? score : hidden; };
    if (!folds_scale(args_)) {
      fetch(args_.bias, query);
      if (args_.alibi_slopes)
        add_alibi(operand.data, keys.count, keys.first - query - shift_, head);
      combine([&](Vec score, Vec bias) { return scaled_and_biased(args_, score, bias); });
    }
    if (args_.mask) fetch(args_.mask, query), combine(hide);
    if (first_run(keys).count < keys.count) fetch(args_.key_mask, 0), combine(hide);
    const int64_t first = least(query + low_ - keys.first, keys.count);
    const int64_t end = least(query + high_ + 1 - keys.first, keys.count);
    for (int64_t c = 0; c < first; ++c) row[c] = -kInfinity;
    for (int64_t c = most(end, 0); c < scores.pitch; ++c) row[c] = -kInfinity;
  }
}

}  // namespace tk::cpu::TK_ISA

#include "grouped.h"

#include "product.h"
#include "stream.h"
#include "thin.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr int64_t kWaveRowsPerThread = 512, kMaxWaveRows = 1 << 14;
// A task's sums, and the operands that it packs, share L2.
constexpr int64_t kTaskRows = 256, kTaskCols = 512;
// A transposed weight is packed a few long rows at a time, which memory gives fastest.
constexpr int64_t kPackedSteps = 64, kPackedCols = 1024;

// Rows that are a multiple of 4 KB apart would compete for a few sets of the cache.
Tile skewed_tile(Scratch& scratch, int64_t rows, int64_t cols) {
  return Tile::allocate(scratch, rows, cols + 16).slice_cols(0, cols);
}

void add_tile(const Tile from, const Tile to, float factor = 1) {
  for (int64_t r = 0; r < to.rows; ++r) {
    for (int64_t c = 0; c < to.cols; c += kLanes) {
      store(to.row(r) + c, fma(load(from.row(r) + c), splat(factor), load(to.row(r) + c)));
    }
  }
}

// Fetches a matrix at the pace at which multiply_words fills `out` from so many steps.
TK_INLINE Prefetcher paced(const Matrix& wanted, const Tile& out, int64_t steps) {
  const int64_t passes = ceil_div(out.rows, kStripRows) * ceil_div(out.cols, kPassCols);
  const int64_t bytes = wanted.rows * wanted.cols * size_of(wanted.dtype);
  Prefetcher ahead(ceil_div(bytes * kStepsPerFetch, passes * steps));
  ahead.add(wanted);
  return ahead;
}

// Three ways to out = start + input[rows] * weight^T, on one thread.

void stream_weights(const WaveRows& input, Span rows, const Matrix& weight, const Matrix& start,
                    const Matrix& out) {
  Scratch scratch;
  const Tile tokens = Tile::allocate(scratch, rows.count, weight.cols);
  const Tile sums = skewed_tile(scratch, out.rows, out.cols);
  read(input.block(scratch, rows, {0, weight.cols}), tokens);
  fill(sums, 0);
  if (weight.rows_are_dense()) {
    dot_rows(tokens, weight, sums);
  } else {
    constexpr int64_t kRun =
        kMaxAddedRows - 8;  // an odd count of eights, which add_rows takes whole
    const Tile part = skewed_tile(scratch, out.rows, out.cols);
    for (int64_t d = 0; d < weight.cols; d += kRun) {
      fill(part, 0);
      add_rows(tokens.slice_cols(d, kRun), weight.transposed().slice_rows(d, kRun), part);
      add_tile(part, sums);
    }
  }
  write_sum(sums, start, out);
}

void pack_tokens(const WaveRows& input, Span rows, const Matrix& weight, const Matrix& start,
                 const Matrix& out) {
  const Partition panels = panels_of(rows.count);
  for (int64_t i = 0; i < panels.parts(); ++i) {
    const auto [first, count] = panels[i];
    const auto own = [&](const Matrix& m) { return m.slice_rows(first, count).transposed(); };
    Scratch scratch;
    const Tile sums = Tile::allocate(scratch, weight.rows, count);
    const Matrix tokens = input.block(scratch, {rows.first + first, count}, {0, weight.cols});
    RightOperand(scratch, tokens.transposed(), uses_pairs(weight.dtype))
        .multiply(weight, own(start), sums);
    write(sums, own(out));
  }
}

// A transposed weight has to be copied either way, and as the panel it is copied once for all rows.
void pack_weights(const WaveRows& input, Span rows, const Matrix& weight, const Matrix& start,
                  const Matrix& out) {
  const bool paired = uses_pairs(weight.dtype);
  const int64_t depth = kPackedSteps << paired, width = least(out.cols, kPackedCols);
  Scratch scratch;
  const Matrix tokens = input.block(scratch, rows, {0, weight.cols});
  const Tile token_room = Tile::allocate(scratch, round_up(tokens.rows, kLanes), depth);
  const Tile weight_room = room_for_groups(scratch, depth, width);
  const Tile sum_room = skewed_tile(scratch, out.rows, width);
  for (int64_t c = 0; c < out.cols; c += kPackedCols) {
    const Matrix right = weight.slice_rows(c, kPackedCols).transposed();
    const Tile sums = sum_room.slice_cols(0, right.cols);
    read(start.slice_cols(c, kPackedCols), sums);
    for (int64_t d = 0; d < right.rows; d += depth) {
      const Panel panel = pack_in_groups(right.slice_rows(d, depth), paired, weight_room);
      Prefetcher ahead = paced(right.slice_rows(d + depth, depth), sums, panel.steps.rows);
      multiply_words(as_words(tokens.slice_cols(d, depth), paired, token_room), panel, sums,
                     Into::Add, ahead);
    }
    write(sums, out.slice_cols(c, kPackedCols));
  }
}

// out = down^T * across, of one expert's rows. `first` is the column of `down` where out starts.
void outer_products(const WaveRows& down, const WaveRows& across, Span rows, int64_t first,
                    const Matrix& out) {
  const Partition depths(rows.count, 2, ceil_div(rows.count, kTaskRows));
  Scratch scratch;
  const Tile room = skewed_tile(scratch, depths.parts() > 1 ? out.rows : kPassCols, kTaskCols);
  for (int64_t c = 0; c < out.cols; c += kTaskCols) {
    const Matrix target = out.slice_cols(c, kTaskCols);
    for (int64_t i = 0; i < depths.parts(); ++i) {
      Scratch own;
      const auto packed = [&](const WaveRows& operand, Span cols) {
        const Tile groups = room_for_groups(own, depths[i].count, cols.count);
        Scratch passing;
        const Matrix m =
            operand.block(passing, {rows.first + depths[i].first, depths[i].count}, cols);
        return pack_in_groups(m, uses_pairs(m.dtype), groups);
      };
      const Panel left = packed(down, {first, out.rows}), right = packed(across, {c, target.cols});
      for (int64_t r = 0; r < out.rows; r += kPassCols) {
        const bool is_last = i + 1 == depths.parts();
        const Matrix part = target.slice_rows(r, kPassCols);
        const Tile sums =
            room.slice_rows(depths.parts() > 1 ? r : 0, part.rows).slice_cols(0, part.cols);
        Prefetcher ahead = paced(is_last ? part : Matrix{}, sums, right.steps.rows);
        multiply_words(left.group_at(r).slice_cols(0, kPassCols).matrix().transposed(), right, sums,
                       i > 0 ? Into::Add : Into::Replace, ahead);
        if (is_last) write(sums, part);
      }
    }
  }
}

void write_zeros(const Matrix& out) {
  Scratch scratch;
  Tile zeros = Tile::allocate(scratch, 1, out.cols);
  fill(zeros, 0);
  zeros.rows = out.rows, zeros.pitch = 0;
  write(zeros, out);
}

// In runs of rows, which keeps the error of a long sum small.
void sum_rows(const WaveRows& operand, Span rows, const Matrix& out) {
  constexpr int64_t kRun = 32;
  Scratch scratch;
  const Tile room = Tile::allocate(scratch, 3, out.cols);
  const Tile row = room.slice_rows(0, 1), run = room.slice_rows(1, 1), all = room.slice_rows(2, 1);
  fill(all, 0);
  for (int64_t first = rows.first; first < rows.end(); first += kRun) {
    Scratch own;
    const Matrix block =
        operand.block(own, {first, least(kRun, rows.end() - first)}, {0, out.cols});
    fill(run, 0);
    for (int64_t r = 0; r < block.rows; ++r) read(block.slice_rows(r, 1), row), add_tile(row, run);
    add_tile(run, all);
  }
  write(all, out);
}

}  // namespace

Matrix room_for(Scratch& scratch, DType dtype, int64_t rows, int64_t cols) {
  const int64_t size = size_of(dtype);
  const Matrix words = skewed_tile(scratch, rows, ceil_div(cols * size, 4)).matrix();
  return {words.data, dtype, rows, cols, words.row_stride, size};
}

Wave::Wave(const Experts& mixture, const Choices& choices, int64_t first_expert)
    : mixture(mixture), choices(choices) {
  const int32_t* starts = choices.starts;
  const int64_t all = mixture.w_in.heads;
  const int64_t wanted = least(kWaveRowsPerThread * thread_count(), kMaxWaveRows);
  int64_t end = first_expert;
  while (end < all && starts[end] - starts[first_expert] < wanted) ++end;
  if (starts[all] - starts[end] < wanted / 2) end = all;
  experts = {first_expert, end - first_expert};
  rows = {starts[first_expert], starts[end] - starts[first_expert]};
}

Matrix StoredRows::block(Scratch&, Span rows, Span cols) const {
  return stored_.slice_rows(rows.first, rows.count).slice_cols(cols.first, cols.count);
}

Matrix GatheredRows::block(Scratch& scratch, Span rows, Span cols) const {
  const Matrix from = tokens_.slice_cols(cols.first, cols.count);
  const Matrix to = room_for(scratch, from.dtype, rows.count, cols.count);
  const Tile row = Tile::allocate(scratch, 1, cols.count);
  for (int64_t r = 0; r < rows.count; ++r) {
    const Matrix token = from.slice_rows(wave_.token_in(rows.first + r), 1);
    if (!weighted_ && token && token.rows_are_dense()) {
      __builtin_memcpy(to.at(r, 0), token.data, token.cols * token.col_stride);
      continue;
    }
    read(token, row);
    if (weighted_) scale(row, wave_.weight_of(rows.first + r));
    write(row, to.slice_rows(r, 1));
  }
  return to;
}

void multiply_groups(const Wave& wave, const WaveRows& input, const View& weights,
                     const Matrix& biases, const Matrix& out) {
  struct Group {
    int64_t expert;
    Span rows;
  };
  Scratch shared;
  const int64_t room = wave.experts.count + wave.rows.count / kTaskRows;
  Group* groups = reinterpret_cast<Group*>(shared.floats(room * sizeof(Group) / sizeof(float)));
  int64_t count = 0, largest = 0;
  for (int64_t expert = wave.experts.first; expert < wave.experts.end(); ++expert) {
    const Span rows = wave.rows_of(expert);
    const Partition parts(rows.count, kColUnit, ceil_div(rows.count, kTaskRows));
    for (int64_t i = 0; i < parts.parts(); ++i) {
      groups[count++] = {expert, {rows.first + parts[i].first, parts[i].count}};
      largest = most(largest, parts[i].count);
    }
  }
  const Partition blocks =
      balanced(out.cols, kPanelCols, ceil_div(out.cols * largest, kTaskRows * kTaskCols), count);
  const bool threaded = is_worth_threads(weights, most(wave.rows.count, count * kLanes));
  parallel_if(threaded, count * blocks.parts(), [&](int64_t task) {
    const auto [expert, rows] = groups[task / blocks.parts()];
    const auto [first, width] = blocks[task % blocks.parts()];
    const Matrix whole = weights.matrix(0, expert), weight = whole.slice_rows(first, width);
    const Matrix start =
        biases.slice_rows(expert, 1).repeat_row(rows.count).slice_cols(first, width);
    const Matrix target = out.slice_rows(rows.first, rows.count).slice_cols(first, width);
    const bool is_transposed = !weight.rows_are_dense() && weight.transposed().rows_are_dense();
    const auto way = is_thin(target, weight) ? stream_weights
                     : is_transposed         ? pack_weights
                                             : pack_tokens;
    way(input, rows, weight, start, target);
  });
}

void layer_gradients(const Wave& wave, const WaveRows& grad_out, const WaveRows& input,
                     const View& grad_weights, const Matrix& grad_biases) {
  const Span experts = wave.experts;
  if (grad_weights) {
    // A task fills whole rows of memory, so that two threads seldom fault in the same page.
    const bool flips = !grad_weights.rows_are_dense();
    const int64_t height = flips ? grad_weights.cols : grad_weights.rows;
    const Partition blocks =
        balanced(height, kPanelCols, ceil_div(height, kTaskCols), experts.count);
    const bool threaded = is_worth_threads(grad_weights, most(wave.rows.count, experts.count));
    parallel_if(threaded, experts.count * blocks.parts(), [&](int64_t task) {
      const int64_t expert = experts.first + task / blocks.parts();
      const auto [first, count] = blocks[task % blocks.parts()];
      const Matrix whole = grad_weights.matrix(0, expert);
      const Matrix out = (flips ? whole.transposed() : whole).slice_rows(first, count);
      const Span rows = wave.rows_of(expert);
      if (rows.count == 0) return write_zeros(out);
      outer_products(flips ? input : grad_out, flips ? grad_out : input, rows, first, out);
    });
  }
  if (!grad_biases) return;
  parallel_if(is_worth_threads(wave.rows.count * grad_biases.cols), experts.count, [&](int64_t i) {
    const int64_t expert = experts.first + i;
    sum_rows(grad_out, wave.rows_of(expert), grad_biases.slice_rows(expert, 1));
  });
}

TokenSums::TokenSums(Scratch& scratch, const Matrix& residual, const Matrix& out)
    : residual_(residual),
      out_(out),
      sums_(Tile::allocate(scratch, out ? out.rows : 0, out.cols)) {}

void TokenSums::add(const Wave& wave, const Tile& rows, bool weighted) const {
  const int64_t work = sums_.cols * wave.mixture.indices.cols;
  const Partition tasks = rows_of_work({.rows = sums_.rows, .cols = work});
  parallel(tasks.parts(), [&](int64_t task) {
    const auto [first, count] = tasks[task];
    const Tile own = sums_.slice_rows(first, count);
    if (wave.experts.first == 0) fill(own, 0);
    for (int64_t row = 0; row < wave.rows.count; ++row) {
      const int64_t token = wave.token_in(row) - first;
      if (token < 0 || token >= count) continue;
      add_tile(rows.slice_rows(row, 1), own.slice_rows(token, 1),
               weighted ? wave.weight_of(row) : 1);
    }
    if (wave.is_last())
      write_sum(own, residual_.slice_rows(first, count), out_.slice_rows(first, count));
  });
}

}  // namespace tk::cpu::TK_ISA

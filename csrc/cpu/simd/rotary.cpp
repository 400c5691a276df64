// x * cos + turned(x) * sin on each head's first features, where a pair (a, b) turns to (-b, a).
#include "entries.h"
#include "partition.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {
namespace {

// A vector that starts inside a row may end past it, so every row has one vector to spare.
Tile roomy_rows(Scratch& scratch, int64_t rows, int64_t cols) {
  Tile tile = Tile::allocate(scratch, rows, cols + kLanes);
  fill(tile, 0);
  tile.cols = cols;
  return tile;
}

// Leaves in `sin` what each feature's partner is multiplied by.
void sign_sines(float* sin, int64_t half, const RotaryArgs& args) {
  const int64_t step = args.interleaved ? 2 : 1, distance = args.interleaved ? 1 : half;
  for (int64_t pair = 0; pair < half; ++pair) {
    float &first = sin[pair * step], &second = sin[pair * step + distance];
    const float of_first = first, of_second = second;
    first = args.transposed ? of_second : -of_first;
    second = args.transposed ? -of_first : of_second;
  }
}

// Each loop may write past its end, where the next one then writes the right values.
void turn_head(const float* x, const float* cos, const float* sin, float* out, int64_t half,
               int64_t dim, bool interleaved) {
  const auto turn = [&](int64_t c, Vec partner) {
    store(out + c, fma(load(x + c), load(cos + c), partner * load(sin + c)));
  };
  if (interleaved) {
    constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
    for (int64_t c = 0; c < 2 * half; c += kLanes) turn(c, swap_lanes<1>(load(x + c), kAll));
  } else {
    for (int64_t c = 0; c < half; c += kLanes) turn(c, load(x + c + half));
    for (int64_t c = half; c < 2 * half; c += kLanes) turn(c, load(x + c - half));
  }
  for (int64_t c = 2 * half; c < dim; c += kLanes) store(out + c, load(x + c));
}

void turn_tokens(const RotaryArgs& args, Span tokens) {
  const int64_t length = args.cos.rows, width = args.cos.cols, dim = args.query.cols;
  Scratch scratch;
  const Tile cos = roomy_rows(scratch, 1, width), sin = roomy_rows(scratch, 1, width);
  const Tile head = roomy_rows(scratch, 1, dim), turned = roomy_rows(scratch, 1, dim);
  for (int64_t token = tokens.first; token < tokens.end(); ++token) {
    const int64_t batch = token / length, position = token % length;
    read(args.cos.matrix(0, batch).slice_rows(position, 1), cos);
    read(args.sin.matrix(0, batch).slice_rows(position, 1), sin);
    sign_sines(sin.data, width / 2, args);
    const auto turn_heads = [&](const View& from, const View& to) {
      for (int64_t h = 0; from && h < from.rows; ++h) {
        read(from.matrix(batch, position).slice_rows(h, 1), head);
        turn_head(head.data, cos.data, sin.data, turned.data, width / 2, dim, args.interleaved);
        write(turned, to.matrix(batch, position).slice_rows(h, 1));
      }
    };
    turn_heads(args.query, args.query_out);
    turn_heads(args.key, args.key_out);
  }
}

}  // namespace

void rotary(const RotaryArgs& args) {
  const int64_t features = (args.query.rows + args.key.rows) * args.query.cols;
  const int64_t tokens = args.query.batches * args.query.heads;
  const Partition tasks = rows_of_work({.rows = tokens, .cols = features});
  parallel(tasks.parts(), [&](int64_t task) { turn_tokens(args, tasks[task]); });
}

}  // namespace tk::cpu::TK_ISA

// x * cos + turned(x) * sin on a stretch of each head's features, where a pair (a, b) turns to (-b,
// a). A head that has a weight gets an RMSNorm first.
#include "entries.h"
#include "norm.h"

namespace tk::cpu::TK_ISA {
namespace {

// A vector that starts inside a row may end past it, so the row has one vector to spare.
Tile roomy_row(Scratch& scratch, int64_t cols) {
  Tile tile = Tile::allocate(scratch, 1, cols + kLanes);
  fill(tile, 0);
  tile.cols = cols;
  return tile;
}

// One token's rotation. The inputs' gradients take each pair's matrix transposed.
class Turner {
 public:
  Turner(Scratch& scratch, const Rotation& rotation, bool transposed)
      : rotation_(rotation),
        transposed_(transposed),
        half_(rotation.cos.cols / 2),
        cos_(roomy_row(scratch, 2 * half_)),
        sin_(roomy_row(scratch, 2 * half_)) {}

  void move_to(int64_t batch, int64_t position) const {
    read(rotation_.cos.matrix(0, batch).slice_rows(position, 1), cos_);
    read(rotation_.sin.matrix(0, batch).slice_rows(position, 1), sin_);
    // Leaves in `sin_` what each feature's partner is multiplied by.
    const int64_t step = rotation_.interleaved ? 2 : 1;
    const int64_t distance = rotation_.interleaved ? 1 : half_;
    for (int64_t pair = 0; pair < half_; ++pair) {
      float &first = sin_.data[pair * step], &second = sin_.data[pair * step + distance];
      const float of_first = first, of_second = second;
      first = transposed_ ? of_second : -of_first;
      second = transposed_ ? -of_first : of_second;
    }
  }

  // Each loop may write past its end, where the next one then writes the right values.
  void turn(const Tile& head, const Tile& turned) const {
    const int64_t half = half_, start = rotation_.start, dim = head.cols - start;
    for (int64_t c = 0; c < start; c += kLanes) store(turned.data + c, load(head.data + c));
    const float *x = head.data + start, *cos = cos_.data, *sin = sin_.data;
    float* out = turned.data + start;
    const auto mix = [&](int64_t c, Vec partner) {
      store(out + c, fma(load(x + c), load(cos + c), partner * load(sin + c)));
    };
    if (rotation_.interleaved) {
      constexpr auto kAll = std::make_integer_sequence<int, kLanes>{};
      for (int64_t c = 0; c < 2 * half; c += kLanes) mix(c, swap_lanes<1>(load(x + c), kAll));
    } else {
      for (int64_t c = 0; c < half; c += kLanes) mix(c, load(x + c + half));
      for (int64_t c = half; c < 2 * half; c += kLanes) mix(c, load(x + c - half));
    }
    for (int64_t c = 2 * half; c < dim; c += kLanes) store(out + c, load(x + c));
  }

 private:
  const Rotation& rotation_;
  const bool transposed_;
  const int64_t half_;
  const Tile cos_, sin_;
};

// Null for a head that has no norm.
const float* weight_of(Scratch& scratch, const Rotation& rotation, const View& weight) {
  return weight ? read_weight(scratch, weight, rotation.weight_offset, weight.cols).data : nullptr;
}

void normalise(const Tile head, const float* weight, float eps, DType rounding) {
  const float inverse = moments(head.data, head.cols, eps, true).inverse_deviation;
  with_float_element(rounding, [&](auto element) {
    for (int64_t c = 0; c < head.cols; c += kLanes) {
      const Vec normal = rounded<decltype(element)>(load(head.data + c) * inverse);
      store(head.data + c, normal * load(weight + c));
    }
  });
}

// Turns the gradient of a normalised head into that of the head, and adds to the weight's.
void through_norm(const Tile grad, const Tile head, const float* weight, float eps,
                  float* grad_weight) {
  const float inverse = moments(head.data, head.cols, eps, true).inverse_deviation;
  const auto normal = [&](int64_t c) { return load(head.data + c) * inverse; };
  const auto weighted = [&](int64_t c) { return load(grad.data + c) * load(weight + c); };
  const float stretch =
      sum_over_row(head.cols, [&](int64_t c) { return weighted(c) * normal(c); }) / head.cols;
  for (int64_t c = 0; c < head.cols; c += kLanes) {
    store(grad_weight + c, fma(load(grad.data + c), normal(c), load(grad_weight + c)));
    store(grad.data + c, (weighted(c) - normal(c) * stretch) * inverse);
  }
}

void copy_heads(const Matrix& from, const Matrix& to, const Tile& head) {
  for (int64_t h = 0; from && h < from.rows; ++h) {
    read(from.slice_rows(h, 1), head);
    write(head, to.slice_rows(h, 1));
  }
}

void forward_tokens(const RotaryArgs& args, Span tokens) {
  const Rotation& rotation = args.rotation;
  const int64_t length = args.query.heads, dim = args.query.cols;
  const DType rounding = rotation.round_first ? args.query.dtype : DType::Float32;
  Scratch scratch;
  const Turner turner(scratch, rotation, false);
  const Tile head = roomy_row(scratch, dim), turned = roomy_row(scratch, dim);
  const Tile value = Tile::allocate(scratch, 1, args.value.cols);
  const float* query_weight = weight_of(scratch, rotation, rotation.query_weight);
  const float* key_weight = weight_of(scratch, rotation, rotation.key_weight);
  for (int64_t token = tokens.first; token < tokens.end(); ++token) {
    const auto own = [&](const View& view) { return view.matrix(token / length, token % length); };
    const auto turn_heads = [&](const Matrix& from, const Matrix& to, const float* weight) {
      for (int64_t h = 0; from && h < from.rows; ++h) {
        read(from.slice_rows(h, 1), head);
        if (weight) normalise(head, weight, rotation.eps, rounding);
        turner.turn(head, turned);
        write(turned, to.slice_rows(h, 1));
      }
    };
    turner.move_to(token / length, token % length);
    turn_heads(own(args.query), own(args.query_out), query_weight);
    turn_heads(own(args.key), own(args.key_out), key_weight);
    copy_heads(own(args.value), own(args.value_out), value);
  }
}

void backward_tokens(const RotaryBackwardArgs& args, Span tokens, const Matrix& partials) {
  const Rotation& rotation = args.rotation;
  const int64_t length = args.grad_heads.heads, dim = args.grad_heads.cols;
  Scratch scratch;
  const Turner turner(scratch, rotation, true);
  const Tile head = roomy_row(scratch, dim), turned = roomy_row(scratch, dim);
  const float* weights[] = {weight_of(scratch, rotation, rotation.query_weight),
                            weight_of(scratch, rotation, rotation.key_weight)};
  const Tile totals = Tile::allocate(scratch, 2, dim);
  fill(totals, 0);
  for (int64_t token = tokens.first; token < tokens.end(); ++token) {
    const auto own = [&](const View& view) { return view.matrix(token / length, token % length); };
    Matrix to = own(args.grad_heads);
    const auto turn_heads = [&](const Matrix& grad, const Matrix& input, int index) {
      for (int64_t h = 0; grad && h < grad.rows; ++h) {
        read(grad.slice_rows(h, 1), head);
        turner.turn(head, turned);
        if (weights[index]) {
          read(input.slice_rows(h, 1), head);
          through_norm(turned, head, weights[index], rotation.eps, totals.row(index));
        }
        write(turned, to.slice_rows(0, 1));
        to = to.slice_rows(1, to.rows);
      }
    };
    turner.move_to(token / length, token % length);
    turn_heads(own(args.grad_query), own(args.query), 0);
    turn_heads(own(args.grad_key), own(args.key), 1);
    copy_heads(own(args.grad_value), to, head);
  }
  write(totals, partials);
}

}  // namespace

void rotary(const RotaryArgs& args) {
  const int64_t features = (args.query.rows + args.key.rows) * args.query.cols;
  const int64_t tokens = args.query.batches * args.query.heads;
  const Partition tasks = rows_of_work({.rows = tokens, .cols = features});
  parallel(tasks.parts(), [&](int64_t task) { forward_tokens(args, tasks[task]); });
}

void rotary_backward(const RotaryBackwardArgs& args) {
  const Partition tasks(args.grad_heads.batches * args.grad_heads.heads, 1, args.partials.heads);
  parallel(tasks.parts(), [&](int64_t task) {
    backward_tokens(args, tasks[task], args.partials.matrix(0, task));
  });
}

}  // namespace tk::cpu::TK_ISA

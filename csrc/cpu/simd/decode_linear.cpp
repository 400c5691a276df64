// The products of a step of generation. Their cost is reading the weights, so all else is done by
// the threads that read them: each normalises the tokens for itself, and finishes its own outputs.
// Quantised weights come here for any number of tokens.
#include "activation.h"
#include "entries.h"
#include "norm.h"
#include "quantised.h"
#include "thin.h"

namespace tk::cpu::TK_ISA {
namespace {

// In place, and rounded to the input's dtype as a norm's own result would be.
void normalise(const DecodeLinearArgs& args, const Tile tokens, const Matrix& weights,
               const Matrix& biases) {
  const int64_t width = tokens.cols;
  Scratch scratch;
  const float* weight = read_weight(scratch, weights, args.weight_offset, width).data;
  const float* bias = RowBuffer(scratch, biases, width).read(0).data;
  with_float_element(args.input.dtype, [&](auto element) {
    using E = decltype(element);
    for (int64_t r = 0; r < tokens.rows; ++r) {
      float* row = tokens.row(r);
      const Moments m = moments(row, width, args.eps, args.norm == NormKind::Rms);
      for (int64_t c = 0; c < width; c += kLanes) {
        const Vec normal = (load(row + c) - m.mean) * m.inverse_deviation;
        const Vec scaled =
            fma(args.round_first ? rounded<E>(normal) : normal, load(weight + c), load(bias + c));
        store(row + c, lane_numbers() < int32_t(width - c) ? rounded<E>(scaled) : Vec{});
      }
    }
  });
}

// Room for the tokens in the input's dtype.
Matrix narrow_room(Scratch& scratch, const Matrix& input) {
  Matrix room = Tile::allocate(scratch, input.rows, input.cols).matrix();
  room.dtype = input.dtype, room.col_stride = size_of(input.dtype);
  return room;
}

// What the weights multiply. The residual stream goes to `stream`, which may be absent.
Tile read_tokens(Scratch& scratch, const DecodeLinearArgs& args, const Matrix& stream) {
  const Tile tokens = Tile::allocate(scratch, args.input.rows, args.input.cols);
  read(args.input, tokens);
  if (args.branch_residual) {
    const Matrix sum = stream ? stream : narrow_room(scratch, args.input);
    normalise(args, tokens, args.branch_weight, {});
    write_sum(tokens, args.branch_residual, sum);
    read(sum, tokens);
  }
  if (args.norm != NormKind::None) normalise(args, tokens, args.norm_weight, args.norm_bias);
  if (!args.branch_residual) write(tokens, stream);
  return tokens;
}

// Makes some columns of the result's rows from `first_token` on. `project(index, units)` gives some
// outputs of one weight.
template <class Project>
void make_columns(const DecodeLinearArgs& args, int64_t first_token, Span span,
                  const Project& project) {
  const auto finish = [&](const Tile& tile, int64_t first) {
    const auto part_of = [&](const Matrix& m) {
      return m.slice_rows(first_token, tile.rows).slice_cols(first, tile.cols);
    };
    write_sum(tile, part_of(args.residual), part_of(args.out));
  };
  if (args.activates) {
    const Tile hidden = project(0, span);
    activate_tile(args.activation, hidden, args.weight_count > 1 ? project(1, span).data : nullptr);
    return finish(hidden, span.first);
  }
  for (int64_t i = 0, start = 0; i < args.weight_count; start += args.weights[i++].rows) {
    const int64_t first = most(span.first, start);
    const int64_t end = least(span.end(), start + args.weights[i].rows);
    if (first < end) finish(project(i, Span{first - start, end - first}), first);
  }
}

void add_bias(const Tile& sums, const Matrix& bias, Span units) {
  if (!bias) return;
  write_sum(sums, bias.repeat_row(sums.rows).slice_cols(units.first, units.count), sums.matrix());
}

// A few tokens, and weights in nn.Linear's layout.
void run_streaming(const DecodeLinearArgs& args) {
  const Partition blocks = output_blocks(args.out.cols, args.input.rows, 1);
  const bool threaded = is_worth_threads(args.out.cols * args.input.cols * size_of(args.out.dtype));
  parallel_if(threaded, blocks.parts(), [&](int64_t task) {
    Scratch scratch;
    const Tile tokens = read_tokens(scratch, args, task == 0 ? args.stream : View{});
    make_columns(args, 0, blocks[task], [&](int64_t index, Span units) {
      const Tile sums = Tile::allocate(scratch, tokens.rows, units.count);
      fill(sums, 0);  // the padding too
      dot_units(tokens, {args.weights[index], args.scales[index]}, units, sums);
      add_bias(sums, args.biases[index], units);
      return sums;
    });
  });
}

// What the weights multiply, in the input's dtype.
Matrix narrow_tokens(Scratch& scratch, const DecodeLinearArgs& args) {
  if (args.norm == NormKind::None) return args.input;
  const Matrix tokens = narrow_room(scratch, args.input);
  write(read_tokens(scratch, args, args.stream), tokens);
  return tokens;
}

// Many tokens, and a weight that is quantised.
void run_widening(const DecodeLinearArgs& args) {
  Scratch shared;
  const Matrix input = narrow_tokens(shared, args);
  each_widened_part(input, args.out.cols, [&](Span tokens, Span outputs) {
    Scratch scratch;
    make_columns(args, tokens.first, outputs, [&](int64_t index, Span units) {
      const Tile sums = Tile::allocate(scratch, tokens.count, units.count);
      multiply_widened(input.slice_rows(tokens.first, tokens.count),
                       {args.weights[index], args.scales[index]}, false, units, sums);
      add_bias(sums, args.biases[index], units);
      return sums;
    });
  });
}

// Any other call, one product after another.
void run_products(const DecodeLinearArgs& args) {
  Scratch scratch;
  ProductArgs call = {args.input};
  static_cast<Matrix&>(call.left) = narrow_tokens(scratch, args);
  const auto multiply_into = [&](int64_t index, const Matrix& out, const Matrix& residual) {
    call.bias = args.biases[index];
    static_cast<Matrix&>(call.right) = args.weights[index].transposed();
    static_cast<Matrix&>(call.residual) = residual;
    static_cast<Matrix&>(call.out) = out;
    product(call);
  };
  if (!args.activates) {
    for (int64_t i = 0, first = 0; i < args.weight_count; first += args.weights[i++].rows) {
      const int64_t count = args.weights[i].rows;
      multiply_into(i, args.out.slice_cols(first, count), args.residual.slice_cols(first, count));
    }
    return;
  }
  make_columns(args, 0, {0, args.out.cols}, [&](int64_t index, Span units) {
    const Tile sums = Tile::allocate(scratch, args.input.rows, units.count);
    fill(sums, 0);
    multiply_into(index, sums.matrix(), {});
    return sums;
  });
}

}  // namespace

void decode_linear(const DecodeLinearArgs& args) {
  bool streams = args.out.cols > 0, is_quantised = false;
  for (int64_t i = 0; i < args.weight_count; ++i) {
    streams &= args.weights[i].rows_are_dense() && is_thin(args.input, args.weights[i]);
    is_quantised |= bool(args.scales[i].scales);
  }
  streams ? run_streaming(args) : is_quantised ? run_widening(args) : run_products(args);
}

}  // namespace tk::cpu::TK_ISA

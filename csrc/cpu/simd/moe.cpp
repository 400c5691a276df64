// A mixture of experts, in both directions. Its products are grouped.h's, and this file has what
// lies between them.
#include "entries.h"
#include "functions.h"
#include "grouped.h"
#include "norm.h"

namespace tk::cpu::TK_ISA {
namespace {

constexpr auto kAllLanes = std::make_integer_sequence<int, kLanes>{};

// Takes one row of the first product at a time through the activation. With no gate, all of the
// row is in `gate_`.
class HiddenLayer {
 public:
  HiddenLayer(Scratch& scratch, const Experts& mixture)
      : mixture_(mixture),
        units_(mixture.w_out.cols),
        gate_(Tile::allocate(scratch, 1, units_)),
        up_(Tile::allocate(scratch, 1, units_)),
        both_(Tile::allocate(scratch, 1, 2 * gate_.pitch).slice_cols(0, 2 * units_)),
        hidden_(Tile::allocate(scratch, 1, units_)) {
    fill(both_.shaped(1, both_.pitch), 0);
  }

  // With `grad`, the hidden layer's gradient over `factor`, it is ready for `write_gradients`.
  template <bool Backward = false>
  Tile compute(const Matrix& products, const float* grad = nullptr, float factor = 1) const {
    read_products(products);
    with_activation(mixture_.activation,
                    [&](auto a) { activate_row<decltype(a)::value, Backward>(grad, factor); });
    return hidden_;
  }

  void write_gradients(const Matrix& to) const {
    if (mixture_.gate != Gate::Interleaved) {
      write(gate_, to.slice_cols(0, units_));
      return write(up_, to.slice_cols(units_, units_));
    }
    for (int64_t c = 0; c < units_; c += kLanes) {
      const Vec gate = load(gate_.data + c), up = load(up_.data + c);
      store(both_.data + 2 * c, zip<0, 1>(gate, up, kAllLanes));
      store(both_.data + 2 * c + kLanes, zip<1, 1>(gate, up, kAllLanes));
    }
    write(both_, to);
  }

 private:
  void read_products(const Matrix& from) const {
    if (mixture_.gate != Gate::Interleaved) {
      read(from.slice_cols(0, units_), gate_);
      return read(from.slice_cols(units_, units_), up_);
    }
    read(from, both_);
    for (int64_t c = 0; c < units_; c += kLanes) {
      const Vec low = load(both_.data + 2 * c), high = load(both_.data + 2 * c + kLanes);
      store(gate_.data + c, unzip<0>(low, high, kAllLanes));
      store(up_.data + c, unzip<1>(low, high, kAllLanes));
    }
  }

  template <Activation A, bool Backward>
  void activate_row(const float* grad, float factor) const {
    float *gates = gate_.data, *ups = up_.data, *hidden = hidden_.data;
    const bool gated = mixture_.gate != Gate::None;
    const Vec limit = splat(mixture_.limit ? mixture_.limit : kInfinity);
    // x * sigmoid(alpha * x) is silu(alpha * x) / alpha.
    const float alpha = mixture_.alpha, inverse = 1 / alpha, offset = mixture_.up_offset;
    for (int64_t c = 0, units = units_; c < units; c += kLanes) {
      // These comparisons keep a NaN.
      const Vec gate = load(gates + c), up = gated ? load(ups + c) : splat(1);
      const Vec x = (gate > limit ? limit : gate) * alpha;
      const Vec other = (up > limit ? limit : up < -limit ? -limit : up) + offset;
      if constexpr (Backward) {
        const Tangent a = activate_with_slope<A>(x);
        const Vec g = load(grad + c) * factor, value = a.value * inverse;
        store(gates + c, gate > limit ? Vec{} : times_slope<A>(g * other, a.slope));
        store(ups + c, abs(up) > limit ? Vec{} : g * value);
        store(hidden + c, value * other);
      } else {
        store(hidden + c, activate<A>(x) * inverse * other);
      }
    }
  }

  const Experts& mixture_;
  const int64_t units_;
  const Tile gate_, up_, both_, hidden_;
};

// The second product makes the hidden layer as it needs it, which is in whole rows.
class HiddenRows : public WaveRows {
 public:
  HiddenRows(const Experts& mixture, const Matrix& products)
      : mixture_(mixture), products_(products) {}

  Matrix block(Scratch& scratch, Span rows, Span) const override {
    const Matrix to = room_for(scratch, products_.dtype, rows.count, mixture_.w_out.cols);
    const HiddenLayer layer(scratch, mixture_);
    for (int64_t r = 0; r < rows.count; ++r) {
      write(layer.compute(products_.slice_rows(rows.first + r, 1)), to.slice_rows(r, 1));
    }
    return to;
  }

 private:
  const Experts& mixture_;
  const Matrix products_;
};

View transposed(View stack) {
  static_cast<Matrix&>(stack) = stack.transposed();
  return stack;
}

float dot(const Tile a, const Tile b) {
  return sum_over_row(a.cols, [&](int64_t c) { return load(a.data + c) * load(b.data + c); });
}

void write_one(float value, const Matrix& to) {
  Vec lanes = splat(value);
  write({reinterpret_cast<float*>(&lanes), 1, 1, kLanes}, to);
}

// Calls `work(expert, rows)` on all threads.
template <class Work>
void each_expert(const Wave& wave, int64_t width, const Work& work) {
  const Partition tasks = rows_of_work({.rows = wave.rows.count, .cols = width});
  parallel(tasks.parts(), [&](int64_t task) {
    for (int64_t expert = wave.experts.first; expert < wave.experts.end(); ++expert) {
      const Span own = wave.rows_of(expert), share = tasks[task];
      const int64_t first = most(own.first, share.first), end = least(own.end(), share.end());
      if (first < end) work(expert, Span{first, end - first});
    }
  });
}

// From `grad_hidden`, which lacks the choices' weights. Any of the three may be absent.
void through_hidden_layer(const MoeBackwardArgs& args, const Wave& wave, const Tile& grad_hidden,
                          const Matrix& grad_products, const Matrix& hidden) {
  const Experts& mixture = args.experts;
  const bool weighted = !mixture.weight_inputs;
  each_expert(wave, args.products.cols, [&](int64_t expert, Span rows) {
    Scratch scratch;
    const HiddenLayer layer(scratch, mixture);
    const Tile bias = Tile::allocate(scratch, 1, args.grad_out.cols);
    const Tile grad_out = Tile::allocate(scratch, 1, args.grad_out.cols);
    read(mixture.b_out.slice_rows(expert, 1), bias);
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const Matrix products = args.products.slice_rows(wave.rows.first + row, 1);
      if (!grad_hidden.data) {
        write(layer.compute(products), hidden.slice_rows(row, 1));
        continue;
      }
      const Tile grad = grad_hidden.slice_rows(row, 1);
      const Tile values =
          layer.compute<true>(products, grad.data, weighted ? wave.weight_of(row) : 1);
      write(values, hidden.slice_rows(row, 1));
      layer.write_gradients(grad_products.slice_rows(row, 1));
      if (!weighted || !args.grad_weights) continue;
      // grad_out . (hidden * w_out^T + b_out), with no need of the expert's own result.
      float total = dot(grad, values);
      if (mixture.b_out) {
        read(args.grad_out.slice_rows(wave.token_in(row), 1), grad_out);
        total += dot(grad_out, bias);
      }
      write_one(total, wave.element_of(args.grad_weights, row));
    }
  });
}

// Of weights that scale the input, from the gradients of the scaled rows.
void through_input_weights(const MoeBackwardArgs& args, const Wave& wave, const Tile& grad_rows) {
  each_expert(wave, grad_rows.cols, [&](int64_t, Span rows) {
    Scratch scratch;
    const Tile input = Tile::allocate(scratch, 1, grad_rows.cols);
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      read(args.input.slice_rows(wave.token_in(row), 1), input);
      write_one(dot(grad_rows.slice_rows(row, 1), input), wave.element_of(args.grad_weights, row));
    }
  });
}

}  // namespace

void moe(const MoeArgs& args) {
  const Experts& mixture = args.experts;
  Scratch shared;
  const TokenSums sums(shared, args.residual, args.out);
  each_wave(mixture, [&](const Wave& wave) {
    const auto [first, count] = wave.rows;
    Scratch scratch;
    const Matrix products = args.products
                                ? args.products.slice_rows(first, count)
                                : room_for(scratch, args.input.dtype, count, mixture.w_in.rows);
    const Tile results = Tile::allocate(scratch, count, args.out.cols);
    multiply_groups(wave, GatheredRows(wave, args.input, mixture.weight_inputs), mixture.w_in,
                    mixture.b_in, products);
    multiply_groups(wave, HiddenRows(mixture, products), mixture.w_out, mixture.b_out,
                    results.matrix());
    sums.add(wave, results, !mixture.weight_inputs);
  });
}

void moe_backward(const MoeBackwardArgs& args) {
  const Experts& mixture = args.experts;
  const int64_t features = mixture.w_in.cols, units = mixture.w_out.cols;
  const bool on_inputs = mixture.weight_inputs, for_input_weights = on_inputs && args.grad_weights;
  const bool for_products =
      args.grad_input || args.grad_weights || args.grad_w_in || args.grad_b_in;
  Scratch shared;
  const TokenSums sums(shared, {}, args.grad_input);
  each_wave(mixture, [&](const Wave& wave) {
    const int64_t count = wave.rows.count;
    Scratch scratch;
    const auto room = [&](Scratch& in, bool is_wanted, int64_t cols) {
      return is_wanted ? room_for(in, args.grad_out.dtype, count, cols) : Matrix{};
    };
    const Matrix grad_products = room(scratch, for_products, mixture.w_in.rows);
    {
      Scratch passing;
      const Matrix hidden = room(passing, bool(args.grad_w_out), units);
      const Tile grad_hidden = for_products ? Tile::allocate(passing, count, units) : Tile{};
      if (for_products) {
        multiply_groups(wave, GatheredRows(wave, args.grad_out, false), transposed(mixture.w_out),
                        {}, grad_hidden.matrix());
      }
      through_hidden_layer(args, wave, grad_hidden, grad_products, hidden);
      layer_gradients(wave, GatheredRows(wave, args.grad_out, !on_inputs), StoredRows(hidden),
                      args.grad_w_out, args.grad_b_out);
    }
    layer_gradients(wave, StoredRows(grad_products), GatheredRows(wave, args.input, on_inputs),
                    args.grad_w_in, args.grad_b_in);
    if (!args.grad_input && !for_input_weights) return;
    const Tile grad_rows = Tile::allocate(scratch, count, features);
    multiply_groups(wave, StoredRows(grad_products), transposed(mixture.w_in), {},
                    grad_rows.matrix());
    if (for_input_weights) through_input_weights(args, wave, grad_rows);
    sums.add(wave, grad_rows, on_inputs);
  });
}

}  // namespace tk::cpu::TK_ISA

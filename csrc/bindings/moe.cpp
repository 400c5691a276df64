// A mixture of experts. The kernel checks the indices' values, so that a tape or a replay does too.
#include <cmath>

#include "../cpu/kernels.h"
#include "layer.h"
#include "ops.h"
#include "tape.h"

namespace tk {
namespace {

Experts hidden_layer_of(const std::string& activation, const std::string& gate, double limit,
                        double alpha, double up_offset, bool weight_inputs) {
  Experts experts = {};
  experts.activation = activation_named(activation);
  require(gate.empty() || gate == "concatenated" || gate == "interleaved",
          "gate must be concatenated, interleaved or none, not ", gate);
  experts.gate = gate.empty()            ? Gate::None
                 : gate == "interleaved" ? Gate::Interleaved
                                         : Gate::Concatenated;
  require(limit >= 0 && limit <= kLargestFactor, "limit must be above 0 and finite");
  require(alpha >= 1 / kLargestFactor && alpha <= kLargestFactor,
          "alpha must be above 0 and finite");
  require(std::abs(up_offset) <= kLargestFactor, "up_offset must be finite");
  require(!gate.empty() || (limit == 0 && up_offset == 0), "limit and up_offset need a gate");
  require(alpha == 1 || activation == "silu", "alpha needs the activation silu, not ", activation);
  experts.limit = limit, experts.alpha = alpha, experts.up_offset = up_offset;
  experts.weight_inputs = weight_inputs;
  return experts;
}

// The operands that both passes take. `tokens` is the op's first, and has their leading shape.
struct Mixture {
  Mixture(const Operand& tokens, Gate gate, const Tensor& expert_indices,
          const Tensor& expert_weights, const Tensor& w_in_tensor, const MaybeTensor& b_in_tensor,
          const Tensor& w_out_tensor, const MaybeTensor& b_out_tensor)
      : indices("expert_indices", expert_indices, &tokens),
        weights("expert_weights", expert_weights, &tokens),
        w_in("w_in", w_in_tensor, &tokens),
        b_in("b_in", b_in_tensor, &tokens),
        w_out("w_out", w_out_tensor, &tokens),
        b_out("b_out", b_out_tensor, &tokens) {
    const DType dtype = tokens.is_float().has_features().is_within_limits().dtype();
    if (indices.dtype() != DType::Int32) indices.has_dtype(DType::Int64);
    const int64_t chosen = indices.has_features().is_within_limits().size(-1);
    indices.has_shape(with_last(tokens.shape(), chosen));
    require(indices.is_stand_in() || choices() < kSizeLimit, "expert_indices has ", choices(),
            " elements, and the limit is ", kSizeLimit - 1);
    weights.is_float().has_shape(indices.shape());
    w_in.has_dtype(dtype).has_rank(3).is_within_limits();
    const int64_t experts = w_in.size(0), rows = w_in.size(1);
    require(gate == Gate::None || rows % 2 == 0, "w_in has ", rows,
            " rows for each expert, and with a gate must have an even count");
    const int64_t outputs = w_out.has_dtype(dtype).has_rank(3).size(1);
    w_out.has_shape({experts, outputs, gate == Gate::None ? rows : rows / 2}).is_within_limits();
    b_in.has_dtype(dtype).has_shape({experts, rows});
    b_out.has_dtype(dtype).has_shape({experts, outputs});
  }

  int64_t choices() const { return indices.row_count() * indices.size(-1); }
  Shape products_shape() const { return {choices(), w_in.size(1)}; }

  Experts with_views(Experts experts) {
    experts.indices = indices.rows_view(), experts.weights = weights.rows_view();
    experts.w_in = w_in.view(), experts.b_in = b_in.view();
    experts.w_out = w_out.view(), experts.b_out = b_out.view();
    return experts;
  }

  Operand indices, weights;
  const Operand w_in, b_in, w_out, b_out;
};

}  // namespace

TensorPair moe_forward(Mode mode, Tensor input_tensor, Tensor expert_indices, Tensor expert_weights,
                       Tensor w_in, MaybeTensor b_in, Tensor w_out, MaybeTensor b_out,
                       MaybeTensor residual_tensor, StringHandle activation_name,
                       StringHandle gate_name, double limit, double alpha, double up_offset,
                       bool weight_inputs, bool keep_products) {
  const std::string activation = take_string(activation_name), gate = take_string(gate_name);
  const Experts layer = hidden_layer_of(activation, gate, limit, alpha, up_offset, weight_inputs);
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  Mixture m(input, layer.gate, expert_indices, expert_weights, w_in, b_in, w_out, b_out);
  m.w_in.has_shape(with_last(m.w_in.shape(), input.size(-1)));
  const Shape shape = with_last(input.shape(), m.w_out.size(1));
  residual.is_float().has_shape(shape);
  if (mode == Mode::Check) return {};

  Operand out = input.allocate(shape, dtype_of_sum(input, residual));
  const Operand products =
      input.allocate(keep_products ? m.products_shape() : Shape{0}, input.dtype());
  const MoeArgs all = {input.rows_view(), residual.rows_view(), out.rows_view(), products.view(),
                       m.with_views(layer)};
  const auto work = [all, batch = input.size(0)](int64_t sequences) {
    MoeArgs args = all;
    tape::keep_rows({&args.input, &args.residual, &args.out, &args.experts.indices}, sequences,
                    batch);
    cpu::kernels().moe(args);
  };
  tape::run(work, {&input, &m.indices, &m.weights, &m.w_in, &m.b_in, &m.w_out, &m.b_out, &residual,
                   &out, &products});
  return {out.tensor(), products.tensor()};
}

TensorSextet moe_backward(Mode mode, Tensor grad_out_tensor, Tensor products_tensor,
                          MaybeTensor input_tensor, Tensor expert_indices, Tensor expert_weights,
                          Tensor w_in, Tensor w_out, MaybeTensor b_out,
                          StringHandle activation_name, StringHandle gate_name, double limit,
                          double alpha, double up_offset, bool weight_inputs, int64_t needs) {
  const std::string activation = take_string(activation_name), gate = take_string(gate_name);
  const Experts layer = hidden_layer_of(activation, gate, limit, alpha, up_offset, weight_inputs);
  Operand grad_out("grad_out", grad_out_tensor), input("input", input_tensor, &grad_out);
  const Operand products("products", products_tensor, &grad_out);
  Mixture m(grad_out, layer.gate, expert_indices, expert_weights, w_in, {}, w_out, b_out);
  const DType dtype = grad_out.dtype();
  const Shape input_shape = with_last(grad_out.shape(), m.w_in.size(2));
  grad_out.has_shape(with_last(grad_out.shape(), m.w_out.size(1)));
  products.has_dtype(dtype).has_shape(m.products_shape());
  input.has_dtype(dtype).has_shape(input_shape);
  require(input || !(is_needed(needs, 2) || (weight_inputs && is_needed(needs, 1))),
          "input is needed for the gradient of w_in, and of expert_weights with weight_inputs");
  if (mode == Mode::Check) return {};

  const auto gradient = [&](int index, const Shape& shape, DType dtype, const Shape& order = {}) {
    return is_needed(needs, index) ? grad_out.allocate(shape, dtype, order)
                                   : grad_out.nothing(dtype);
  };
  // In the weight's own layout, which autograd then keeps without a copy.
  const auto of_weight = [&](int index, const Operand& w) {
    return gradient(index, w.shape(), dtype, w.stride(1) < w.stride(2) ? Shape{0, 2, 1} : Shape{});
  };
  const auto of_bias = [&](int index, const Operand& w) {
    return gradient(index, {w.size(0), w.size(1)}, dtype);
  };
  Operand grad_input = gradient(0, input_shape, dtype);
  Operand grad_weights = gradient(1, m.weights.shape(), m.weights.dtype());
  const Operand grad_w_in = of_weight(2, m.w_in), grad_b_in = of_bias(3, m.w_in);
  const Operand grad_w_out = of_weight(4, m.w_out), grad_b_out = of_bias(5, m.w_out);
  cpu::kernels().moe_backward({grad_out.rows_view(), products.view(), input.rows_view(),
                               grad_input.rows_view(), grad_weights.rows_view(), grad_w_in.view(),
                               grad_b_in.view(), grad_w_out.view(), grad_b_out.view(),
                               m.with_views(layer)});
  return {grad_input.tensor(), grad_weights.tensor(), grad_w_in.tensor(),
          grad_b_in.tensor(),  grad_w_out.tensor(),   grad_b_out.tensor()};
}

}  // namespace tk

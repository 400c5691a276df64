#include "../cpu/kernels.h"
#include "layer.h"
#include "ops.h"

namespace tk {
namespace {

// One of the [tokens, hidden] products that the forward pass keeps.
View product_view(const Operand& products, int64_t index) {
  View view = products.view();
  if (index >= view.heads) return {};
  static_cast<Matrix&>(view) = view.matrix(0, index);
  view.heads = 1;
  return view;
}

}  // namespace

TensorPair feed_forward_forward(Mode mode, Tensor input_tensor, Tensor w_in, MaybeTensor b_in,
                                MaybeTensor w_gate, MaybeTensor b_gate, Tensor w_out,
                                MaybeTensor b_out, MaybeTensor residual_tensor,
                                MaybeTensor seed_tensor, StringHandle activation_name,
                                double dropout_p, bool keep_products) {
  const Activation activation = activation_named(take_string(activation_name));
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  const Operand seed("seed", seed_tensor, &input);
  const int64_t features = features_of(input);
  const Layer in("w_in", w_in, "b_in", b_in, input, features);
  Operand("w_gate", w_gate).has_shape(in.weight.shape());
  const Layer gate("w_gate", w_gate, "b_gate", b_gate, input, features);
  const Layer last("w_out", w_out, "b_out", b_out, input, in.weight.size(0));
  const Shape shape = last.out_shape(input);
  residual.is_float().has_shape(shape);

  FeedForwardArgs args = {};
  args.activation = activation;
  args.dropout = dropout_rate(dropout_p, seed);
  if (mode == Mode::Check) return {};

  args.seed = seed.view();
  args.input = input.rows_view();
  args.residual = residual.rows_view();
  args.w_in = in.weight.view(), args.b_in = in.bias.view();
  args.w_gate = gate.weight.view(), args.b_gate = gate.bias.view();
  args.w_out = last.weight.view(), args.b_out = last.bias.view();

  Operand out = input.allocate(shape, dtype_of_sum(input, residual));
  const int64_t kept = keep_products ? 1 + bool(gate.weight) : 0;
  const Operand products = input.allocate({kept, args.input.rows, args.w_in.rows}, input.dtype());
  args.out = out.rows_view();
  args.pre_in = product_view(products, 0);
  args.pre_gate = product_view(products, 1);
  cpu::kernels().feed_forward(args);
  return {out.tensor(), products.tensor()};
}

TensorTriple feed_forward_backward(Mode mode, Tensor grad_out_tensor, Tensor w_out_tensor,
                                   Tensor products_tensor, MaybeTensor seed_tensor,
                                   StringHandle activation_name, double dropout_p, int64_t needs) {
  const Activation activation = activation_named(take_string(activation_name));
  Operand grad_out("grad_out", grad_out_tensor);
  const Operand w_out("w_out", w_out_tensor, &grad_out), seed("seed", seed_tensor, &grad_out);
  const Operand products("products", products_tensor, &grad_out);
  const DType dtype = grad_out.is_float().has_features().is_within_limits().dtype();
  const int64_t units = w_out.has_dtype(dtype).has_rank(2).size(1);
  w_out.has_shape({grad_out.size(-1), units}).is_within_limits();

  FeedForwardBackwardArgs args = {};
  const int64_t tokens = grad_out.row_count(), count = products.has_rank(3).size(0) == 2 ? 2 : 1;
  args.products = products.has_dtype(dtype).has_shape({count, tokens, units}).view();
  args.w_out = w_out.view();
  args.seed = seed.view();
  args.activation = activation;
  args.dropout = dropout_rate(dropout_p, seed);
  if (mode == Mode::Check) return {};

  args.grad_out = grad_out.rows_view();
  const bool for_biases = is_needed(needs, 2);
  const Operand grad_products = is_needed(needs, 0) || for_biases
                                    ? products.allocate(products.shape(), dtype)
                                    : products.nothing(dtype);
  const Operand hidden =
      is_needed(needs, 1) ? products.allocate({tokens, units}, dtype) : products.nothing(dtype);
  const PartialSums partials(products, for_biases, ceil_div(tokens, 1024), count, units);
  args.grad_products = grad_products.view();
  args.hidden = hidden.view();
  args.partials = partials.view();
  cpu::kernels().feed_forward_backward(args);
  return {grad_products.tensor(), hidden.tensor(), partials.total()};
}

}  // namespace tk

#include "../cpu/kernels.h"
#include "layer.h"
#include "ops.h"

namespace tk {

Tensor linear_forward(Mode mode, Tensor input_tensor, Tensor weight, MaybeTensor bias,
                      MaybeTensor residual_tensor) {
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  const Layer layer("weight", weight, "bias", bias, input, features_of(input));
  const Shape shape = layer.out_shape(input);
  residual.is_float().has_shape(shape);
  if (mode == Mode::Check) return {};

  Operand out = input.allocate(shape, dtype_of_sum(input, residual));
  ProductArgs args = {input.rows_view(), layer.weight.view(), layer.bias.view(),
                      residual.rows_view(), out.rows_view()};
  static_cast<Matrix&>(args.right) = args.right.transposed();
  cpu::kernels().product(args);
  return out.tensor();
}

TensorTriple qkv_forward(Mode mode, Tensor input_tensor, Tensor w_query, MaybeTensor b_query,
                         Tensor w_key, MaybeTensor b_key, Tensor w_value, MaybeTensor b_value) {
  Operand input("input", input_tensor);
  const int64_t features = features_of(input);
  const Layer layers[] = {{"w_query", w_query, "b_query", b_query, input, features},
                          {"w_key", w_key, "b_key", b_key, input, features},
                          {"w_value", w_value, "b_value", b_value, input, features}};
  if (mode == Mode::Check) return {};

  QkvArgs args = {input.rows_view()};
  const auto result = [&](int index) {
    Operand out = input.allocate(layers[index].out_shape(input), input.dtype());
    args.weights[index] = layers[index].weight.view();
    args.biases[index] = layers[index].bias.view();
    args.outs[index] = out.rows_view();
    return out.tensor();
  };
  const TensorTriple results = {result(0), result(1), result(2)};
  cpu::kernels().qkv(args);
  return results;
}

void product_into(Mode mode, Tensor out_tensor, Tensor left_tensor, Tensor right_tensor,
                  MaybeTensor start_tensor) {
  const Operand out("out", out_tensor), left("left", left_tensor, &out);
  const Operand right("right", right_tensor, &out), start("start", start_tensor, &out);
  out.is_float().has_rank(2).is_within_limits().is_writable();
  left.is_float().has_rank(2).has_shape({out.size(0), left.size(1)}).is_within_limits();
  right.has_dtype(left.dtype()).has_shape({left.size(1), out.size(1)});
  start.is_float().has_shape(out.shape());
  left.is_apart_from(out);
  right.is_apart_from(out);
  if (!start.is_same_as(out)) start.is_apart_from(out);
  if (mode == Mode::Check) return;
  cpu::kernels().product({left.view(), right.view(), {}, start.view(), out.view()});
}

}  // namespace tk

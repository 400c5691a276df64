#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {
namespace {

// A weight in nn.Linear's layout with its bias, checked against the features that it takes.
struct Layer {
  Layer(const char* weight_name, const MaybeTensor& w, const char* bias_name, const MaybeTensor& b,
        const Operand& input, int64_t features)
      : weight(weight_name, w, &input), bias(bias_name, b, &input) {
    require(weight || !bias, bias_name, " was given without ", weight_name);
    if (!weight) return;
    weight.has_dtype(input.dtype()).has_rank(2).has_shape({weight.size(0), features});
    bias.has_dtype(input.dtype()).has_shape({weight.size(0)});
  }

  const Operand weight, bias;
};

Activation activation_named(const std::string& name) {
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  if (name == "relu") return Activation::Relu;
  require(name == "silu", "activation must be gelu, gelu_tanh, relu or silu, not ", name);
  return Activation::Silu;
}

// One of the [tokens, hidden] products that the forward pass keeps.
View product_view(const Operand& products, int64_t index) {
  View view = products.view();
  if (index >= view.heads) return {};
  static_cast<Matrix&>(view) = view.matrix(0, index);
  view.heads = 1;
  return view;
}

}  // namespace

Tensor linear_forward(Tensor input_tensor, Tensor weight, MaybeTensor bias) {
  Operand input("input", input_tensor);
  const Layer layer("weight", weight, "bias", bias, input,
                    input.is_float().has_features().size(-1));
  Operand out = input.allocate(with_last(input.shape(), layer.weight.size(0)), input.dtype());
  cpu::kernels().linear(
      {input.rows_view(), layer.weight.view(), layer.bias.view(), out.rows_view()});
  return out.tensor();
}

TensorPair feed_forward_forward(Tensor input_tensor, Tensor w_in, MaybeTensor b_in,
                                MaybeTensor w_gate, MaybeTensor b_gate, Tensor w_out,
                                MaybeTensor b_out, MaybeTensor seed_tensor, std::string activation,
                                double dropout_p, bool keep_products) {
  Operand input("input", input_tensor);
  const Operand seed("seed", seed_tensor, &input);
  const int64_t features = input.is_float().has_features().size(-1);
  const Layer in("w_in", w_in, "b_in", b_in, input, features);
  Operand("w_gate", w_gate).has_shape(in.weight.shape());
  const Layer gate("w_gate", w_gate, "b_gate", b_gate, input, features);
  const Layer last("w_out", w_out, "b_out", b_out, input, in.weight.size(0));

  FeedForwardArgs args = {};
  args.activation = activation_named(activation);
  args.dropout = dropout_rate(dropout_p, seed);
  args.seed = seed.view();
  args.input = input.rows_view();
  args.w_in = in.weight.view(), args.b_in = in.bias.view();
  args.w_gate = gate.weight.view(), args.b_gate = gate.bias.view();
  args.w_out = last.weight.view(), args.b_out = last.bias.view();

  Operand out = input.allocate(with_last(input.shape(), last.weight.size(0)), input.dtype());
  const int64_t kept = keep_products ? 1 + bool(gate.weight) : 0;
  const Operand products = input.allocate({kept, args.input.rows, args.w_in.rows}, input.dtype());
  args.out = out.rows_view();
  args.pre_in = product_view(products, 0);
  args.pre_gate = product_view(products, 1);
  cpu::kernels().feed_forward(args);
  return {out.tensor(), products.tensor()};
}

}  // namespace tk

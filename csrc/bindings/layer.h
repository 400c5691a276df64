// The operands that the ops with a projection share.
#pragma once

#include "tensors.h"

namespace tk {

// A weight in nn.Linear's layout with its bias, checked against the features that it takes.
struct Layer {
  Layer(const char* weight_name, const MaybeTensor& w, const char* bias_name, const MaybeTensor& b,
        const Operand& input, int64_t features)
      : weight(weight_name, w, &input), bias(bias_name, b, &input) {
    require(weight || !bias, bias_name, " was given without ", weight_name);
    if (!weight) return;
    weight.has_dtype(input.dtype())
        .has_rank(2)
        .has_shape({weight.size(0), features})
        .is_within_limits();
    bias.has_dtype(input.dtype()).has_shape({weight.size(0)});
  }

  Shape out_shape(const Operand& input) const { return with_last(input.shape(), weight.size(0)); }

  const Operand weight, bias;
};

inline int64_t features_of(const Operand& input) {
  return input.is_float().has_features().is_within_limits().size(-1);
}

inline Activation activation_named(const std::string& name) {
  if (name == "gelu") return Activation::Gelu;
  if (name == "gelu_tanh") return Activation::GeluTanh;
  if (name == "relu") return Activation::Relu;
  if (name == "quick_gelu") return Activation::QuickGelu;
  if (name == "relu_squared") return Activation::ReluSquared;
  require(name == "silu",
          "activation must be one of gelu, gelu_tanh, quick_gelu, relu, relu_squared, silu, not ",
          name);
  return Activation::Silu;
}

}  // namespace tk

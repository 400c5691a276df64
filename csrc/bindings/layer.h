// The operands that the ops with a projection share.
#pragma once

#include "quantised.h"

namespace tk {

// A weight in nn.Linear's layout with its bias, checked against the features that it takes.
struct Layer {
  Layer(const char* weight_name, const MaybeTensor& w, const char* bias_name, const MaybeTensor& b,
        const Operand& input, int64_t features, const ScaleTensors& scale_tensors = {})
      : weight(weight_name, w, &input),
        bias(bias_name, b, &input),
        scales(scale_tensors, weight, input) {
    require(weight || !bias, bias_name, " was given without ", weight_name);
    if (!weight) return;
    if (scales) {
      require(scales.features == features, weight_name, " takes ", scales.features,
              " features, and input has ", features);
    } else {
      weight.has_dtype(input.dtype()).has_rank(2).has_shape({weight.size(0), features});
    }
    weight.is_within_limits();
    // The libraries that quantise leave a bias in the dtype that it was loaded in.
    (scales ? bias.is_float() : bias.has_dtype(input.dtype())).has_shape({weight.size(0)});
  }

  Shape out_shape(const Operand& input) const { return with_last(input.shape(), weight.size(0)); }

  const Operand weight, bias;
  const ScaleOperands scales;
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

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

}  // namespace tk

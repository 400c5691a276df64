#include "../cpu/kernels.h"
#include "layer.h"
#include "ops.h"

namespace tk {
namespace {

void check_options(double label_smoothing, double logit_scale, double softcap) {
  require(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be between 0 and 1");
  require(logit_scale > 0 && logit_scale <= kLargestFactor,
          "logit_scale must be above 0 and finite");
  checked_softcap(softcap);
}

}  // namespace

void check_linear_cross_entropy(Tensor input_tensor, Tensor weight, MaybeTensor bias, Tensor target,
                                double label_smoothing, double logit_scale, double softcap) {
  const Operand input("input", input_tensor);
  const Layer layer("weight", weight, "bias", bias, input, features_of(input));
  require(layer.weight.size(0) > 0, "weight must have a row for at least one label");
  const Shape tokens(input.shape().begin(), input.shape().end() - 1);
  Operand("target", target, &input).has_dtype(DType::Int64).has_shape(tokens);
  check_options(label_smoothing, logit_scale, softcap);
}

TensorPair cross_entropy_rows(Mode mode, Tensor logits_tensor, Tensor target_tensor,
                              MaybeTensor factors_tensor, MaybeTensor entropy_factors_tensor,
                              double label_smoothing, double logit_scale, double softcap,
                              bool with_statistics) {
  const Operand logits("logits", logits_tensor);
  const Operand target("target", target_tensor, &logits);
  const Operand factors("factors", factors_tensor, &logits);
  const Operand entropy_factors("entropy_factors", entropy_factors_tensor, &logits);
  const int64_t rows = logits.is_float().has_rank(2).is_within_limits().is_writable().size(0);
  target.has_dtype(DType::Int64).has_shape({rows}).is_apart_from(logits);
  factors.has_dtype(DType::Float32).has_shape({rows}).is_apart_from(logits);
  entropy_factors.has_dtype(DType::Float32).has_shape({rows}).is_apart_from(logits);
  require(factors || !entropy_factors, "entropy_factors was given without factors");
  check_options(label_smoothing, logit_scale, softcap);
  if (mode == Mode::Check) return {};

  const Operand losses = logits.allocate({rows}, DType::Float32);
  const Operand statistics =
      with_statistics ? logits.allocate({rows, 3}, DType::Float32) : logits.nothing(DType::Float32);
  cpu::kernels().cross_entropy({logits.view(), target.view(), factors.view(),
                                entropy_factors.view(), losses.view(),
                                with_statistics ? statistics.view() : View{},
                                float(label_smoothing), float(logit_scale), float(softcap)});
  return {losses.tensor(), statistics.tensor()};
}

}  // namespace tk

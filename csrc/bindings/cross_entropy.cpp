#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {

Tensor cross_entropy_rows(Tensor logits_tensor, Tensor target_tensor, MaybeTensor factors_tensor,
                          double label_smoothing, double logit_scale, double softcap) {
  const Operand logits("logits", logits_tensor);
  const Operand target("target", target_tensor, &logits);
  const Operand factors("factors", factors_tensor, &logits);
  const int64_t rows = logits.is_float().has_rank(2).is_within_limits().is_writable().size(0);
  target.has_dtype(DType::Int64).has_shape({rows}).is_apart_from(logits);
  factors.has_dtype(DType::Float32).has_shape({rows}).is_apart_from(logits);
  require(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be between 0 and 1");
  require(logit_scale > 0 && logit_scale <= kLargestFactor,
          "logit_scale must be above 0 and finite");
  const Operand losses = logits.allocate({rows}, DType::Float32);
  cpu::kernels().cross_entropy({logits.view(), target.view(), factors.view(), losses.view(),
                                float(label_smoothing), float(logit_scale),
                                checked_softcap(softcap)});
  return losses.tensor();
}

}  // namespace tk

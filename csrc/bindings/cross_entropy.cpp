#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {

Tensor cross_entropy_rows(Tensor logits_tensor, Tensor target, MaybeTensor factors,
                          double label_smoothing) {
  const Operand logits("logits", logits_tensor);
  const int64_t rows = logits.is_float().has_rank(2).is_writable().size(0);
  require(label_smoothing >= 0 && label_smoothing <= 1, "label_smoothing must be between 0 and 1");
  const Operand losses = logits.allocate({rows}, DType::Float32);
  cpu::kernels().cross_entropy({
      logits.view(),
      Operand("target", target, &logits).has_dtype(DType::Int64).has_shape({rows}).view(),
      Operand("factors", factors, &logits).has_dtype(DType::Float32).has_shape({rows}).view(),
      losses.view(),
      float(label_smoothing),
  });
  return losses.tensor();
}

}  // namespace tk

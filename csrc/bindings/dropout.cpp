#include "../cpu/kernels.h"
#include "ops.h"

namespace tk {

Tensor dropout_forward(Mode mode, Tensor input_tensor, Tensor seed_tensor, double dropout_p) {
  Operand input("input", input_tensor);
  const Operand seed("seed", seed_tensor, &input);
  const DropoutRate rate = dropout_rate(dropout_p, seed);
  input.is_float().has_features();
  if (mode == Mode::Check) return {};

  Operand out = input.allocate(input.shape(), input.dtype());
  if (out.tensor().numel() > 0) {
    cpu::kernels().dropout({input.rows_view(), out.rows_view(), seed.view(), rate});
  }
  return out.tensor();
}

}  // namespace tk

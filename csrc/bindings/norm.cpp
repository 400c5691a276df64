#include "../cpu/kernels.h"
#include "../cuda/launch.h"
#include "ops.h"

namespace tk {

TensorPair add_norm_forward(Tensor input_tensor, MaybeTensor residual_tensor,
                            MaybeTensor weight_tensor, MaybeTensor bias_tensor,
                            MaybeTensor seed_tensor, double eps, bool rms, double dropout_p,
                            bool keep_sum, bool float_out) {
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  const Operand weight("weight", weight_tensor, &input), bias("bias", bias_tensor, &input);
  const Operand seed("seed", seed_tensor, &input);
  input.is_float().has_features();
  residual.is_float().has_shape(input.shape());

  NormArgs args = {};
  args.weight = weight.is_float().has_shape({input.size(-1)}).view();
  args.bias = bias.is_float().has_shape({input.size(-1)}).view();
  args.seed = seed.view();
  args.eps = eps;
  args.rms = rms;
  args.dropout = dropout_rate(dropout_p, seed);

  const bool mixed = residual && residual.dtype() != input.dtype();
  const DType sum_dtype = mixed ? DType::Float32 : input.dtype();
  Operand out = input.allocate(input.shape(), float_out ? DType::Float32 : sum_dtype);
  // An empty sum has no data, so the kernels skip it. They still round to its dtype.
  Operand sum = input.allocate(keep_sum ? input.shape() : Shape{0}, sum_dtype);
  args.input = input.rows_view();
  args.residual = residual.rows_view();
  args.out = out.rows_view();
  args.sum = sum.rows_view();
  if (out.tensor().numel() > 0) {
    input_tensor.is_cuda() ? cuda::norm(args, input_tensor.get_device_index())
                           : cpu::kernels().norm(args);
  }
  return {out.tensor(), sum.tensor()};
}

}  // namespace tk

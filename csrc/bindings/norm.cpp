#include "../cpu/kernels.h"
#include "../cuda/launch.h"
#include "ops.h"
#include "tape.h"

namespace tk {

TensorPair add_norm_forward(Mode mode, Tensor input_tensor, MaybeTensor residual_tensor,
                            MaybeTensor weight_tensor, MaybeTensor bias_tensor,
                            MaybeTensor scale_tensor, MaybeTensor seed_tensor, double eps, bool rms,
                            double dropout_p, double input_factor, double weight_offset,
                            bool round_first, bool keep_sum, StringHandle out_dtype_name) {
  const std::string dtype_name = take_string(out_dtype_name);
  Operand input("input", input_tensor), residual("residual", residual_tensor, &input);
  const Operand weight("weight", weight_tensor, &input), bias("bias", bias_tensor, &input);
  const Operand scale("input_scale", scale_tensor, &input), seed("seed", seed_tensor, &input);
  input.is_float().has_features().is_within_limits();
  residual.is_float().has_shape(input.shape());

  NormArgs args = {};
  args.weight = weight.is_float().has_shape({input.size(-1)}).view();
  args.bias = bias.is_float().has_shape({input.size(-1)}).view();
  args.input_scale = scale.is_float().has_shape({input.size(-1)}).view();
  args.seed = seed.view();
  args.eps = eps;
  args.input_factor = input_factor;
  args.weight_offset = weight_offset;
  args.rms = rms;
  args.round_first = round_first;
  args.dropout = dropout_rate(dropout_p, seed);
  const DType sum_dtype = dtype_of_sum(input, residual);
  const DType out_dtype = dtype_name.empty() ? sum_dtype : float_named("out_dtype", dtype_name);
  if (mode == Mode::Check) return {};

  Operand out = input.allocate(input.shape(), out_dtype);
  // An empty sum has no data, so the kernels skip it. They still round to its dtype.
  Operand sum = keep_sum ? input.allocate(input.shape(), sum_dtype) : input.nothing(sum_dtype);
  args.input = input.rows_view();
  args.residual = residual.rows_view();
  args.out = out.rows_view();
  args.sum = sum.rows_view();
  const auto on_cpu = [all = args, batch = input.size(0)](int64_t sequences) {
    NormArgs args = all;
    tape::keep_rows({&args.input}, sequences, batch);
    cpu::kernels().norm(args);
  };
  if (!out.is_empty()) {
    input_tensor.is_cuda()
        ? cuda::norm(args, input_tensor.get_device_index())
        : tape::run(on_cpu, {&input, &residual, &weight, &bias, &scale, &seed, &out, &sum});
  }
  return {out.tensor(), sum.tensor()};
}

TensorTriple add_norm_backward(Mode mode, Tensor grad_out_tensor, MaybeTensor grad_sum_tensor,
                               Tensor sum_tensor, MaybeTensor weight_tensor,
                               MaybeTensor input_tensor, MaybeTensor scale_tensor,
                               MaybeTensor seed_tensor, double eps, bool rms, double dropout_p,
                               double input_factor, double weight_offset,
                               StringHandle input_dtype_name, int64_t needs) {
  const DType input_dtype = float_named("input_dtype", take_string(input_dtype_name));
  Operand grad_out("grad_out", grad_out_tensor), grad_sum("grad_sum", grad_sum_tensor, &grad_out);
  Operand sum("sum", sum_tensor, &grad_out), input("input", input_tensor, &grad_out);
  const Operand seed("seed", seed_tensor, &grad_out);
  const int64_t width = grad_out.is_float().has_features().is_within_limits().size(-1);
  sum.is_float().has_shape(grad_out.shape());
  grad_sum.is_float().has_shape(grad_out.shape());
  input.is_float().has_shape(grad_out.shape());

  NormBackwardArgs args = {};
  args.weight = Operand("weight", weight_tensor, &grad_out).is_float().has_shape({width}).view();
  args.input_scale =
      Operand("input_scale", scale_tensor, &grad_out).is_float().has_shape({width}).view();
  args.seed = seed.view();
  args.eps = eps;
  args.input_factor = input_factor;
  args.weight_offset = weight_offset;
  args.rms = rms;
  args.dropout = dropout_rate(dropout_p, seed);
  if (mode == Mode::Check) return {};

  args.grad_out = grad_out.rows_view();
  args.input = input.rows_view();
  args.grad_sum = grad_sum.rows_view();
  args.sum = sum.rows_view();

  const auto gradient = [&](int index, DType dtype) {
    return is_needed(needs, index) ? sum.allocate(sum.shape(), dtype) : sum.nothing(dtype);
  };
  Operand grad_input = gradient(0, input_dtype);
  Operand grad_residual = gradient(1, sum.dtype());
  args.grad_input = grad_input.rows_view();
  args.grad_residual = grad_residual.rows_view();
  // A GPU needs many blocks to be busy. Neither count depends on the machine, so no result does.
  const bool on_gpu = sum_tensor.is_cuda();
  const int64_t parts =
      on_gpu ? least(ceil_div(args.sum.rows, 4), 1024) : least(ceil_div(args.sum.rows, 32), 256);
  const bool third_row = is_needed(needs, 3);
  const PartialSums partials(sum, is_needed(needs, 2) || third_row, parts, 2 + third_row, width);
  args.partials = partials.view();
  if (sum_tensor.numel() > 0) {
    on_gpu ? cuda::norm_backward(args, sum_tensor.get_device_index())
           : cpu::kernels().norm_backward(args);
  }
  return {grad_input.tensor(), grad_residual.tensor(), partials.total()};
}

}  // namespace tk

// norm(dropout(input) * scale + residual). Torch-free, so that the tests can run it on host fibers.
#pragma once

#include "row.cuh"

namespace tk::cuda {

constexpr int kMaxChunks = 4;  // per thread: 32 values in registers
constexpr int64_t kMaxBlocks = 0x7FFFFFFF;

template <int N, bool Packed>
__device__ __forceinline__ void read_sum(const NormArgs& args, int64_t row, Slice<N, Packed> slice,
                                         Chunk (&x)[N]) {
  slice.read(args.input, row, [&](int n, int i, float value) { x[n][i] = value; });
  slice.drop(x, row, args.seed, args.dropout);
  const bool is_scaled = args.input_scale || args.input_factor != 1;
  if (is_scaled) slice.each([&](int n, int i) { x[n][i] *= args.input_factor; });
  if (args.input_scale) {
    slice.read(args.input_scale, 0, [&](int n, int i, float value) { x[n][i] *= value; });
  }
  if (args.residual) {
    slice.read(args.residual, row, [&](int n, int i, float value) { x[n][i] += value; });
  }
  if (!args.residual && !is_scaled && args.dropout.threshold == 0) return;
  // The norm is of the sum as it would be stored, so that both outputs and the backward pass agree.
  slice.round(x, args.sum.dtype);
}

template <int N, bool Packed>
__global__ void __launch_bounds__(kMaxThreads) norm_kernel(const NormArgs args) {
  const int64_t width = args.input.cols;
  for (int64_t row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y; row < args.input.rows;
       row += int64_t(gridDim.x) * blockDim.y) {
    Chunk x[N] = {};
    const auto fetch = [&](auto slice) { read_sum(args, row, slice, x); };
    const Passes<N, Packed, decltype(fetch)> pass(width, fetch);

    float mean = 0, squares = 0;
    if (!args.rms) {
      pass([&](auto slice) { slice.each([&](int n, int i) { mean += x[n][i]; }); });
      mean = row_sum(mean) / width;
    }
    pass([&](auto slice) {
      slice.each([&](int n, int i) { squares += (x[n][i] - mean) * (x[n][i] - mean); });
    });
    const float inverse_deviation = rsqrtf(row_sum(squares) / width + args.eps);

    pass([&](auto slice) {
      if (args.sum) slice.write(args.sum, row, x);
      slice.each([&](int n, int i) { x[n][i] = (x[n][i] - mean) * inverse_deviation; });
      if (args.round_first) slice.round(x, args.sum.dtype);
      if (args.weight) {
        slice.read(args.weight, 0,
                   [&](int n, int i, float w) { x[n][i] *= w + args.weight_offset; });
      }
      if (args.bias) slice.read(args.bias, 0, [&](int n, int i, float b) { x[n][i] += b; });
      slice.write(args.out, row, x);
    });
  }
}

template <class Launch>
void launch_norm(const NormArgs& args, const Launch& launch) {
  const bool packed = is_packed(args.input) && is_packed(args.residual) && is_packed(args.weight) &&
                      is_packed(args.bias) && is_packed(args.input_scale) && is_packed(args.out) &&
                      is_packed(args.sum);
  const RowPlan plan(args.input.cols, packed, kMaxChunks);
  constexpr void (*kPacked[kMaxChunks])(NormArgs) = {norm_kernel<1, true>, norm_kernel<2, true>,
                                                     norm_kernel<3, true>, norm_kernel<4, true>};
  const dim3 grid(least(ceil_div(args.input.rows, plan.block.y), kMaxBlocks));
  launch(plan.packed ? kPacked[plan.chunks - 1] : norm_kernel<1, false>, grid, plan.block, args);
}

}  // namespace tk::cuda

// The norm's gradients in one pass. A block takes a run of rows, and leaves one float32 partial sum
// for each of the column sums: no atomics, so results repeat bit for bit.
#pragma once

#include "row.cuh"

namespace tk::cuda {

// Five rows' worth of values are live at once, so a thread holds fewer chunks than going forward.
constexpr int kMaxBackwardChunks = 2;

template <int N, bool Packed>
__global__ void __launch_bounds__(kMaxThreads, Packed&& N == 1 ? 2 : 1)
    norm_backward_kernel(const NormBackwardArgs args) {
  const int64_t width = args.sum.cols;
  const Matrix partials = args.partials.matrix(0, blockIdx.x);
  const bool third_row = partials && partials.rows == 3;
  const bool needs_rows = args.grad_input || args.grad_residual || third_row;
  Chunk totals[3][N] = {};
  for (int64_t row = blockIdx.x; row < args.sum.rows; row += gridDim.x) {
    Chunk x[N] = {}, g[N] = {};
    const auto fetch = [&](auto slice) {
      slice.read(args.sum, row, [&](int n, int i, float value) { x[n][i] = value; });
      slice.read(args.grad_out, row, [&](int n, int i, float value) { g[n][i] = value; });
    };
    const auto each_weight = [&](auto slice, const auto& body) {
      const auto offset = [&](int n, int i, float w) { body(n, i, w + args.weight_offset); };
      args.weight ? slice.read(args.weight, 0, offset)
                  : slice.each([&](int n, int i) { body(n, i, 1.0f); });
    };
    const Passes<N, Packed, decltype(fetch)> pass(width, fetch);

    float mean = 0, squares = 0, shift = 0, stretch = 0;
    if (!args.rms) {
      pass([&](auto slice) { slice.each([&](int n, int i) { mean += x[n][i]; }); });
      mean = row_sum(mean) / width;
    }
    pass([&](auto slice) {
      each_weight(slice, [&](int n, int i, float weight) {
        const float centred = x[n][i] - mean;
        squares += centred * centred;
        shift += g[n][i] * weight;
        stretch += g[n][i] * weight * centred;
      });
    });
    float sums[] = {squares, shift, stretch};
    row_sums(sums);
    const float inverse_deviation = rsqrtf(sums[0] / width + args.eps);
    // What moving the mean and the deviation takes back from each element's own gradient.
    shift = args.rms ? 0 : sums[1] / width;
    stretch = sums[2] * inverse_deviation / width;

    pass([&](auto slice) {
      // A row that does not fit the registers keeps its partial sums in memory.
      if (!Packed && partials) {
#pragma unroll
        for (int k = 0; k < 3; ++k) {
          slice.each([&](int n, int i) { totals[k][n][i] = 0; });
          if (row == blockIdx.x || k >= partials.rows) continue;
          slice.read(partials, k, [&](int n, int i, float value) { totals[k][n][i] = value; });
        }
      }
      each_weight(slice, [&](int n, int i, float weight) {
        const float normal = (x[n][i] - mean) * inverse_deviation;
        totals[0][n][i] += g[n][i] * normal;
        totals[1][n][i] += g[n][i];
        g[n][i] = (g[n][i] * weight - shift - normal * stretch) * inverse_deviation;
      });
      if (!Packed && partials) {
#pragma unroll
        for (int k = 0; k < 2; ++k) slice.write(partials, k, totals[k]);
      }
      if (!needs_rows) return;
      if (args.grad_sum) {
        slice.read(args.grad_sum, row, [&](int n, int i, float value) { g[n][i] += value; });
      }
      if (args.grad_residual) slice.write(args.grad_residual, row, g);
      if (!args.grad_input && !third_row) return;
      slice.drop(g, row, args.seed, args.dropout);
      slice.each([&](int n, int i) { g[n][i] *= args.input_factor; });
      if (args.input) {
        slice.read(args.input, row,
                   [&](int n, int i, float value) { totals[2][n][i] += g[n][i] * value; });
      }
      if (args.input_scale) {
        slice.read(args.input_scale, 0, [&](int n, int i, float value) { g[n][i] *= value; });
      }
      if (!args.input) slice.each([&](int n, int i) { totals[2][n][i] += g[n][i]; });
      if (!Packed && third_row) slice.write(partials, 2, totals[2]);
      if (args.grad_input) slice.write(args.grad_input, row, g);
    });
  }
  if (Packed && partials) {
    Slice<N, Packed>{0, width}.write(partials, 0, totals[0]);
    Slice<N, Packed>{0, width}.write(partials, 1, totals[1]);
    if (third_row) Slice<N, Packed>{0, width}.write(partials, 2, totals[2]);
  }
}

template <class Launch>
void launch_norm_backward(const NormBackwardArgs& args, const Launch& launch) {
  const bool packed = is_packed(args.grad_out) && is_packed(args.grad_sum) && is_packed(args.sum) &&
                      is_packed(args.weight) && is_packed(args.input) &&
                      is_packed(args.input_scale) && is_packed(args.grad_input) &&
                      is_packed(args.grad_residual) && is_packed(args.partials);
  const int64_t width = args.sum.cols;
  const RowPlan plan(width, packed, width <= kMaxThreads * kChunk ? 1 : kMaxBackwardChunks);
  launch(!plan.packed       ? norm_backward_kernel<1, false>
         : plan.chunks == 1 ? norm_backward_kernel<1, true>
                            : norm_backward_kernel<2, true>,
         dim3(args.partials.heads), dim3(plan.block.x), args);
}

}  // namespace tk::cuda

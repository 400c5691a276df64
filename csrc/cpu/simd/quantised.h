// Quantised weights, which are read where they lie. args.h describes their formats.
#pragma once

#include "partition.h"

namespace tk::cpu::TK_ISA {

// A weight of [units, features]. With no scales it is an ordinary one.
struct Weight {
  const Matrix& codes;
  const Scales& scales;
};

// out[token, i] = input[token, :] . weight[units.first + i, :], for a few tokens.
void dot_units(const Tile& input, const Weight& weight, Span units, const Tile& out);

// out = left * weight[outputs, :]^T, or if `transposed` left * weight[:, outputs], whose outputs
// start on a multiple of 32. The weight is widened one block at a time.
void multiply_widened(const Matrix& left, const Weight& weight, bool transposed, Span outputs,
                      const Tile& out);

// Calls `task(tokens, outputs)` for the parts of such a product's result, on all threads.
template <class Task>
TK_INLINE void each_widened_part(const Matrix& left, int64_t output_count, const Task& task) {
  // So many tokens make widening a small share of the work, and stay in L2.
  constexpr int64_t kTokens = 768;
  const Partition panels(output_count, kPanelCols, ceil_div(output_count, kPanelCols));
  const Partition blocks =
      balanced(left.rows, 8 * kStripRows, ceil_div(left.rows, kTokens), 4 * panels.parts());
  parallel_if(is_worth_threads(left, output_count), blocks.parts() * panels.parts(),
              [&](int64_t i) { task(blocks[i / panels.parts()], panels[i % panels.parts()]); });
}

}  // namespace tk::cpu::TK_ISA

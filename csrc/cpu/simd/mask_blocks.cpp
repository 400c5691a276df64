// Sorts a boolean mask's blocks into empty, mixed and full ones, and finds the keys that some query
// sees. A task takes one block's width of keys down all the queries.
#include "entries.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {
namespace {

// Folds some rows into each key's "seen by any" and "seen by all".
TK_INLINE void fold_rows(const Matrix rows, int64_t keys, int64_t stride, uint8_t* __restrict any,
                         uint8_t* __restrict all) {
  for (int64_t r = 0; r < rows.rows; ++r) {
    const char* row = rows.at(r, 0);
    for (int64_t c = 0; c < keys; ++c) {
      const uint8_t visible = row[c * stride] != 0;
      any[c] |= visible, all[c] &= visible;
    }
  }
}

void summarise_keys(const Matrix& mask, const Matrix& blocks, const Matrix& seen) {
  for (int64_t c = 0; c < mask.cols; ++c) *seen.at(0, c) = 0;
  for (int64_t block = 0; block < blocks.rows; ++block) {
    uint8_t any[kMaskBlock] = {}, all[kMaskBlock];
    __builtin_memset(all, 1, sizeof all);
    const Matrix rows = mask.slice_rows(block * kMaskBlock, kMaskBlock);
    // With constants for the width and the stride, the compiler makes vectors of the loop.
    rows.cols == kMaskBlock&& rows.rows_are_dense()
        ? fold_rows(rows, kMaskBlock, 1, any, all)
        : fold_rows(rows, rows.cols, rows.col_stride, any, all);
    bool has_any = false, has_all = true;
    for (int64_t c = 0; c < rows.cols; ++c) {
      *seen.at(0, c) |= any[c];
      has_any |= any[c], has_all &= all[c];
    }
    const Coverage kind = !has_any ? Coverage::Empty : has_all ? Coverage::Full : Coverage::Mixed;
    __builtin_memcpy(blocks.at(block, 0), &kind, sizeof kind);
  }
}

}  // namespace

void summarise_mask(const MaskSummaryArgs& args) {
  const int64_t heads = args.mask.heads, across = args.blocks.cols;
  const int64_t slices = args.mask.batches * heads;
  parallel_if(is_worth_threads(slices * args.mask.rows * args.mask.cols), slices * across,
              [&](int64_t task) {
                const int64_t batch = task / across / heads, head = task / across % heads;
                const int64_t first = least(task % across * kMaskBlock, args.mask.cols);
                summarise_keys(args.mask.matrix(batch, head).slice_cols(first, kMaskBlock),
                               args.blocks.matrix(batch, head).slice_cols(task % across, 1),
                               args.seen.matrix(batch, head).slice_cols(first, kMaskBlock));
              });
}

}  // namespace tk::cpu::TK_ISA

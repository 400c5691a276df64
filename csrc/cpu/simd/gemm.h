// The one matrix product: tile[rows, cols] += left[rows, depth] * panel[depth, cols].
//
// The left operand is broadcast element by element, so weights are read where they lie and are
// never repacked. The panel (tokens or queries) runs along the vector lanes. A result tile has the
// layout of a panel, so it can feed the next product as it is.
#pragma once

#include "prefetch.h"
#include "tile.h"

namespace tk::cpu::TK_ISA {

constexpr int64_t kPanelCols = 64;
// Panels are cut at multiples of this. A strip of one short vector has too few sums to be fast.
constexpr int64_t kColUnit = 16;
constexpr int64_t kStripRows = 6;  // rows of the left operand that share one pass over the panel
// The strip's sums, one vector of each of these and one broadcast fill the registers.
constexpr int kMaxVectors = kRegisters == 32 ? 4 : 2;
constexpr int64_t kPassCols = kMaxVectors * kLanes;  // the panel's columns in one pass

constexpr int64_t kStepsPerFetch = 4;  // of a pass, between two doses of its Prefetcher

// Whether products in this dtype take two steps of depth at a time, as bfloat16 pairs.
TK_INLINE bool uses_pairs(DType dtype) { return kHasPairDot && dtype == DType::BFloat16; }

// One row per step: a level of depth, or two of them if `paired`.
struct Panel {
  Tile steps;
  bool paired;
  int64_t group_pitch = kPassCols;  // from one group of columns to the next

  // `first` is even.
  TK_INLINE Panel slice_depth(int64_t first, int64_t count) const {
    return {steps.slice_rows(first >> paired, (count + paired) >> paired), paired, group_pitch};
  }
  // The steps from the group that starts at column `first`.
  TK_INLINE Tile group_at(int64_t first) const {
    return {steps.data + first / kPassCols * group_pitch, steps.rows, steps.cols - first,
            steps.pitch};
  }
  // The same memory as a left operand, whose rows are this panel's columns. Not if in groups.
  TK_INLINE Matrix as_left() const { return steps.matrix().transposed(); }
};

// `room` must be able to hold `from` as a plain tile.
Panel pack(const Matrix& from, bool paired, const Tile& room);
// For a panel that is too large for L1. Each group of columns lies apart, so that a pass reads one
// dense stretch, which the processor fetches ahead. `room` comes from `room_for_groups`.
Panel pack_in_groups(const Matrix& from, bool paired, const Tile& room);
Tile room_for_groups(Scratch& scratch, int64_t rows, int64_t cols);
// Turns a tile into a panel, in place.
Panel as_panel(const Tile& tile, bool paired);

enum class Into { Replace, Add };

// For a left operand that is in cache and already has one 32-bit word per step.
void multiply_words(const Matrix& left, const Panel& panel, const Tile& out, Into into,
                    Prefetcher& ahead);
// Returns `left` as such words: in place if it can be, or else converted into `room`.
Matrix as_words(const Matrix& left, bool paired, const Tile& room);
// The same for a tile whose padding is zeros.
Matrix as_words(const Tile& left, bool paired, const Tile& room);
// For any left operand that has some depth. It is fetched from memory one block ahead of the
// arithmetic.
void multiply(const Matrix& left, const Panel& panel, const Tile& out, Into into);

}  // namespace tk::cpu::TK_ISA

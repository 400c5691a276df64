#include "dropout.h"

#include "../../philox.h"
#include "entries.h"
#include "partition.h"

namespace tk::cpu::TK_ISA {
namespace {

struct MultiplyWide {
  TK_INLINE void operator()(Words a, uint32_t b, Words& high, Words& low) const {
    multiply_wide(a, b, high, low);
  }
};

// Multiplies, as torch does, so that dropping a NaN does not hide it.
TK_INLINE void drop(float* at, Words draws, DropoutRate rate) {
  store(at, load(at) * (Ints(draws) < int32_t(rate.threshold) ? Vec{} : splat(rate.scale)));
}

}  // namespace

void Dropout::apply_to_rows(const Tile& target, int64_t first_row, int64_t first_col) const {
  if (!*this) return;
  const Tile tile = target;
  const DropoutRate rate = rate_;
  for (int64_t r = 0; r < tile.rows; ++r) {
    const uint64_t row = first_row + r;
    for (int64_t c = 0; c < tile.cols; c += kDrawsPerCall * kLanes) {
      Words words[] = {Words(lane_numbers()) + uint32_t((first_col + c) / kDrawsPerCall),
                       Words{} + uint32_t(row), Words{} + plane_, Words{} + uint32_t(row >> 32)};
      philox(words, seed_, MultiplyWide{});
      interleave<4>(words);
      TK_UNROLL for (int i = 0; i < kDrawsPerCall; ++i) {
        if (c + i * kLanes >= tile.cols) break;
        const char* draws = reinterpret_cast<const char*>(words) + i * sizeof(Halves);
        drop(tile.row(r) + c + i * kLanes, widen(load_as<Halves>(draws)), rate);
      }
    }
  }
}

void Dropout::apply_to_transposed(const Tile& target, int64_t first_row, int64_t first_col) const {
  if (!*this) return;
  const Tile tile = target;
  const DropoutRate rate = rate_;
  for (int64_t lane = 0; lane < tile.cols; lane += kLanes) {
    const uint64_t row = first_row + lane;
    const Words low = Words(lane_numbers()) + uint32_t(row);
    const Words high = uint32_t(row >> 32) - Words(low < uint32_t(row));  // a true test is -1
    const int64_t end_call = round_up(first_col + tile.rows, kGroupCols) / kDrawsPerCall;
    for (int64_t call = first_col / kGroupCols * 4; call < end_call; ++call) {
      Words words[] = {Words{} + uint32_t(call), low, Words{} + plane_, high};
      philox(words, seed_, MultiplyWide{});
      const int64_t first = call / 4 * kGroupCols + call % 4 * 2 - first_col;
      TK_UNROLL for (int i = 0; i < kDrawsPerCall; ++i) {
        const int64_t r = first + i / 2 * 8 + i % 2;
        if (r < 0 || r >= tile.rows) continue;
        drop(tile.row(r) + lane, i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xFFFFu, rate);
      }
    }
  }
}

void dropout(const DropoutArgs& args) {
  const Partition tasks = rows_of_work(args.input);
  parallel(tasks.parts(), [&](int64_t task) {
    Scratch scratch;
    const Tile row = Tile::allocate(scratch, 1, args.input.cols);
    for (int64_t r = tasks[task].first; r < tasks[task].end(); ++r) {
      read(args.input.slice_rows(r, 1), row);
      Dropout(args.dropout, args.seed).apply_to_rows(row, r);
      write(row, args.out.slice_rows(r, 1));
    }
  });
}

}  // namespace tk::cpu::TK_ISA

// Fetches memory that is needed soon, in small doses between stretches of arithmetic.
#pragma once

#include "vec.h"

namespace tk::cpu::TK_ISA {

class Prefetcher {
 public:
  static constexpr int64_t kLine = 64;
  static constexpr int64_t kMaxDose = 2 * kLine;

  // What is left of one stretch of memory. An inner loop keeps a copy in its registers.
  struct Cursor {
    uintptr_t at, end, half_dose;
  };

  // Each advance fetches `dose` bytes. The smaller it is, the less the fetches crowd out loads.
  TK_INLINE explicit Prefetcher(int64_t dose = kMaxDose)
      : half_dose_(ceil_div(least(dose, kMaxDose), 2)) {}

  // Queues a matrix. One with no dense direction, or that finds the queue full, is passed over.
  TK_INLINE void add(Matrix m) {
    if (!m.rows_are_dense()) m = m.transposed();
    if (!m || !m.rows_are_dense() || m.rows <= 0 || m.cols <= 0 || count_ == kCapacity) return;
    const int64_t bytes = m.cols * m.col_stride, joined = m.row_stride == bytes ? m.rows : 1;
    queue_[count_++] = {uintptr_t(m.data), bytes * joined, m.row_stride, m.rows / joined};
  }

  TK_INLINE void advance(Cursor& c) {
    if (__builtin_expect(c.at >= c.end, false)) c = next_stretch();
    __builtin_prefetch(reinterpret_cast<const char*>(c.at));
    __builtin_prefetch(reinterpret_cast<const char*>(c.at + c.half_dose));
    c.at += 2 * c.half_dose;
  }

  TK_INLINE void finish() {
    while (cursor.end != UINTPTR_MAX) advance(cursor);
  }

  Cursor cursor = {};

 private:
  static constexpr int64_t kCapacity = 4;

  struct Stretches {
    uintptr_t first;
    int64_t bytes, stride, count;
  };

  TK_INLINE Cursor next_stretch() {
    // With nothing left, it stays on a line that is in cache.
    if (next_ == count_) return {uintptr_t(this), UINTPTR_MAX, 0};
    Stretches& s = queue_[next_];
    const Cursor result = {s.first / kLine * kLine, s.first + s.bytes, half_dose_};
    s.first += s.stride;
    next_ += --s.count == 0;
    return result;
  }

  uintptr_t half_dose_;
  Stretches queue_[kCapacity];
  int64_t count_ = 0, next_ = 0;
};

}  // namespace tk::cpu::TK_ISA

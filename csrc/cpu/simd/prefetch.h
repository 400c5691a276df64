// Fetches memory that is needed soon, in small doses between stretches of arithmetic.
#pragma once

#include "vec.h"

namespace tk::cpu::TK_ISA {

class Prefetcher {
 public:
  // Queues a matrix. One with no dense direction, or that finds the queue full, is passed over.
  TK_INLINE void add(Matrix m) {
    if (!m.rows_are_dense()) m = m.transposed();
    if (!m || !m.rows_are_dense() || m.rows <= 0 || m.cols <= 0 || count_ == kCapacity) return;
    queue_[count_++] = {m.data, m.cols * m.col_stride, m.row_stride, m.rows};
  }

  // About kDose cache lines.
  TK_INLINE void advance() {
    for (int64_t budget = kDose * kLine; budget > 0 && next_ < count_;) {
      Runs& runs = queue_[next_];
      const int64_t end = least(offset_ + kDose * kLine, runs.bytes);
      for (int64_t at = offset_; at < end; at += kLine) __builtin_prefetch(runs.first + at);
      budget -= end - offset_ + 2 * kLine;
      offset_ = end;
      if (end < runs.bytes) return;
      __builtin_prefetch(runs.first + end - 1);  // a run need not start on a line
      offset_ = 0;
      runs.first += runs.stride;
      next_ += --runs.count == 0;
    }
  }

  TK_INLINE void finish() {
    while (next_ < count_) advance();
  }

 private:
  static constexpr int64_t kLine = 64, kDose = 8, kCapacity = 4;

  struct Runs {
    const char* first;
    int64_t bytes, stride, count;
  };

  Runs queue_[kCapacity];
  int64_t count_ = 0, next_ = 0, offset_ = 0;
};

}  // namespace tk::cpu::TK_ISA

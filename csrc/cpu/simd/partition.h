// How work is cut into tasks.
#pragma once

#include "../kernels.h"
#include "gemm.h"

namespace tk::cpu::TK_ISA {

struct Span {
  int64_t first, count;

  TK_INLINE int64_t end() const { return first + count; }
};

// Cuts `size` into near-equal parts, the larger first, that start on multiples of `unit`.
class Partition {
 public:
  TK_INLINE Partition(int64_t size, int64_t unit, int64_t parts)
      : size_(size), unit_(unit), parts_(least(most(parts, 1), ceil_div(size, unit))) {}

  TK_INLINE int64_t parts() const { return parts_; }
  TK_INLINE Span operator[](int64_t i) const { return {start(i), start(i + 1) - start(i)}; }

 private:
  TK_INLINE int64_t start(int64_t i) const {
    const int64_t units = ceil_div(size_, unit_);
    return least(size_, (i * (units / parts_) + least(i, units % parts_)) * unit_);
  }

  int64_t size_, unit_, parts_;
};

TK_INLINE Partition panels_of(int64_t cols) { return {cols, kColUnit, ceil_div(cols, kPanelCols)}; }

// Cuts `size` into at least `at_least` parts, and more if that lets `repeats` such cuts share the
// threads evenly.
TK_INLINE Partition balanced(int64_t size, int64_t unit, int64_t at_least, int64_t repeats) {
  const int64_t threads = thread_count();
  int64_t parts = most(at_least, 1);
  while (parts * repeats % threads != 0 && parts * repeats < 16 * threads) ++parts;
  return {size, unit, parts};
}

// Whether reading so many bytes takes longer than waking a thread.
TK_INLINE bool is_worth_threads(int64_t bytes) { return bytes >= 1 << 17; }
TK_INLINE bool is_worth_threads(const Matrix& m) {
  return is_worth_threads(m.rows * m.cols * size_of(m.dtype));
}

// The same for multiplying a matrix by so many columns, which fill at least one vector.
TK_INLINE bool is_worth_threads(const Matrix& m, int64_t cols) {
  return double(m.rows) * m.cols * most(cols, kLanes) >= 1 << 18;
}

template <class Task>
TK_INLINE void parallel_if(bool threaded, int64_t count, const Task& task) {
  if (threaded) return parallel(count, task);
  for (int64_t i = 0; i < count; ++i) task(i);
}

// For kernels that do a little to each element.
TK_INLINE Partition rows_of_work(const Matrix& m) {
  constexpr int64_t kElementsPerTask = 1 << 14;  // below this, waking a thread costs more
  return {m.rows, 1, least(m.rows * m.cols / kElementsPerTask, thread_count())};
}

}  // namespace tk::cpu::TK_ISA

// For a CPU, what a CUDA graph is for a GPU: checked calls of kernels that run again on the same
// memory, with nothing in between. A step of generation is some hundred calls of 20 microseconds
// or more, and reaching each from Python would take another 10.
#pragma once

#include <functional>
#include <initializer_list>

#include "tensors.h"

namespace tk::tape {

// Between these two, this thread's calls of `run` are also added to a new tape. `end` gives its
// number.
void begin();
int64_t end();

// A call whose input has `batch` sequences runs on the first `live` of them.
void replay(int64_t tape, int64_t batch, int64_t live);
void drop(int64_t tape);

bool is_recording();
void add(std::function<void(int64_t)> work, std::initializer_list<const Operand*> operands);

// Keeps further operands of the last call alive.
void keep(std::initializer_list<const Operand*> operands);

// `work(sequences)` must hold its arguments by value. A tape keeps the operands alive, and counts
// the sequences along the first dimension of the first.
template <class Work>
void run(const Work& work, std::initializer_list<const Operand*> operands) {
  work((*operands.begin())->size(0));
  if (is_recording()) add(work, operands);
}

// Cuts matrices that have rows for `batch` sequences down to those of the first ones.
inline void keep_rows(std::initializer_list<View*> views, int64_t sequences, int64_t batch) {
  if (sequences == batch) return;
  for (View* view : views) view->rows = ceil_div(view->rows * sequences, batch);
}

}  // namespace tk::tape

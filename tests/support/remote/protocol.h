// Ships a kernel call to another process: an emulator, or a build under sanitizers.
// A request is the entry's index, its arguments, and the memory of each view. The reply is the
// kernel's refusal after its length, or else 0 and that memory again, so a write to an input shows.
#pragma once

#include <unistd.h>

#include <stdexcept>
#include <string>

#include "cpu/kernels.h"

namespace remote {

using tk::View;
using tk::cpu::Kernels;

// Calls visit(index, member) for each kernel of the table.
template <class Visit>
void each_entry(const Visit& visit) {
  int64_t index = 0;
  const auto visit_all = [&](auto... members) { (visit(index++, members), ...); };
  visit_all(&Kernels::attention, &Kernels::norm, &Kernels::product, &Kernels::feed_forward,
            &Kernels::dropout, &Kernels::rotary, &Kernels::cross_entropy,
            &Kernels::attention_backward, &Kernels::norm_backward, &Kernels::feed_forward_backward,
            &Kernels::summarise_mask, &Kernels::qkv, &Kernels::rotary_backward,
            &Kernels::decode_linear, &Kernels::moe, &Kernels::moe_backward,
            &Kernels::quantised_linear_backward, &Kernels::widen_weight);
}

inline int64_t extent(const View& v) {
  if (v.batches * v.heads * v.rows * v.cols == 0) return 0;
  return (v.batches - 1) * v.batch_stride + (v.heads - 1) * v.head_stride +
         (v.rows - 1) * v.row_stride + (v.cols - 1) * v.col_stride + size_of(v.dtype);
}

template <class Transfer>
void transfer(Transfer call, int fd, void* data, int64_t size) {
  for (char* at = static_cast<char*>(data); size > 0;) {
    const ssize_t done = call(fd, at, size);
    if (done <= 0) throw std::runtime_error("the other process is gone");
    at += done, size -= done;
  }
}
inline void send(int fd, void* data, int64_t size) { transfer(write, fd, data, size); }
inline void receive(int fd, void* data, int64_t size) { transfer(read, fd, data, size); }

}  // namespace remote

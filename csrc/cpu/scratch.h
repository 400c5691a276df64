// Working memory for kernels: a stack per thread, kept between calls so that it stays in cache.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tk::cpu {

// Buffers are 64-byte aligned and uninitialised, and are given back when their Scratch goes.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* floats(int64_t count);

 private:
  size_t used_on_entry_, oversize_on_entry_;
};

}  // namespace tk::cpu

// Runs unmodified __global__ functions on the host: a fiber per CUDA thread, a block at a time.
#pragma once

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(...)

#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;

namespace fibers {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;

[[noreturn]] inline void fail(const char* what) {
  std::fprintf(stderr, "%s in block %u\n", what, blockIdx.x);
  std::_Exit(1);
}

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Thread {
  ucontext_t context;
  std::vector<char> stack;
  bool done;
  const Barrier* waiting_at;
  unsigned waiting_since;

  bool can_run() const { return !done && (!waiting_at || waiting_at->generation != waiting_since); }
};

class Block {
 public:
  Barrier barrier, warp_barriers[kMaxThreads / kWarp];
  double mailboxes[kMaxThreads];
  unsigned current, size;

  void run(const std::function<void()>& body, void (*entry)()) {
    body_ = &body;
    size = blockDim.x * blockDim.y;
    for (unsigned t = 0; t < size; ++t) start(threads_[t], entry);
    // Each warp runs as far as it can, in random order, which exposes a missing barrier.
    std::vector<unsigned> warps(size / kWarp);
    std::iota(warps.begin(), warps.end(), 0);
    for (bool progress = true; progress;) {
      progress = false;
      std::shuffle(warps.begin(), warps.end(), random_);
      for (unsigned warp : warps) {
        while (run_lanes(warp)) progress = true;
      }
    }
    for (unsigned t = 0; t < size; ++t) {
      if (!threads_[t].done) fail("deadlock: not every thread reached a barrier");
    }
  }

  void run_current() {
    __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack_, &scheduler_stack_size_);
    (*body_)();
    threads_[current].done = true;
    yield();
  }

  void wait(Barrier& at, unsigned count) {
    if (++at.arrived == count) {
      at = {0, at.generation + 1};
      return;
    }
    threads_[current].waiting_at = &at;
    threads_[current].waiting_since = at.generation;
    yield();
  }

 private:
  static void start(Thread& thread, void (*entry)()) {
    thread.stack.resize(64 << 10);
    thread.done = false;
    thread.waiting_at = nullptr;
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&thread.context, entry, 0);
  }

  bool run_lanes(unsigned warp) {
    bool ran = false;
    for (current = warp * kWarp; current < (warp + 1) * kWarp; ++current) {
      Thread& thread = threads_[current];
      if (!thread.can_run()) continue;
      ran = true;
      thread.waiting_at = nullptr;
      threadIdx = {current % blockDim.x, current / blockDim.x, 0};
      void* frames;
      __sanitizer_start_switch_fiber(&frames, thread.stack.data(), thread.stack.size());
      switch_context(scheduler_, thread.context);
      __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
    }
    return ran;
  }

  void yield() {
    Thread& thread = threads_[current];
    void* frames;
    __sanitizer_start_switch_fiber(thread.done ? nullptr : &frames, scheduler_stack_,
                                   scheduler_stack_size_);
    switch_context(thread.context, scheduler_);
    __sanitizer_finish_switch_fiber(frames, &scheduler_stack_, &scheduler_stack_size_);
  }

  // swapcontext would do, but ASan intercepts it and clears the whole stack's shadow each time.
  static void switch_context(ucontext_t& from, const ucontext_t& to) {
    volatile bool resumed = false;
    getcontext(&from);
    if (resumed) return;
    resumed = true;
    setcontext(&to);
  }

  Thread threads_[kMaxThreads];
  ucontext_t scheduler_;
  const void* scheduler_stack_;
  size_t scheduler_stack_size_;
  const std::function<void()>* body_;
  std::mt19937 random_{1};
};

inline Block block;

struct Launch {
  template <class Args>
  void operator()(void (*kernel)(Args), dim3 grid, dim3 threads, const Args& args) const {
    const unsigned size = threads.x * threads.y;
    if (grid.x == 0 || grid.x > 0x7FFFFFFF || grid.y * grid.z * threads.z != 1 || size == 0 ||
        size > kMaxThreads || size % kWarp != 0) {
      fail("invalid launch");
    }
    gridDim = grid;
    blockDim = threads;
    for (blockIdx = {}; blockIdx.x < grid.x; ++blockIdx.x) {
      block.run([&] { kernel(args); }, [] { block.run_current(); });
    }
  }
};

}  // namespace fibers

inline void __syncthreads() { fibers::block.wait(fibers::block.barrier, fibers::block.size); }

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  using namespace fibers;
  if (mask != 0xFFFFFFFFu) fail("a shuffle of part of a warp is not emulated");
  const unsigned self = block.current;
  block.mailboxes[self] = value;
  block.wait(block.warp_barriers[self / kWarp], kWarp);
  value = block.mailboxes[self ^ offset];
  block.wait(block.warp_barriers[self / kWarp], kWarp);
  return value;
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

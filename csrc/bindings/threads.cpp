// Runs the CPU kernels' tasks on torch's thread pool.
#include <torch/csrc/stable/ops.h>

#include <atomic>
#include <exception>

#include "../cpu/kernels.h"

namespace tk::cpu {

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  if (count == 1) return task(context, 0);
  // torch splits a range evenly, but our tasks differ in length: each thread takes the next one.
  std::atomic<int64_t> next = 0;
  // The stable ABI would turn an exception into an error code, and let the other threads work on.
  std::atomic_flag failed;
  std::exception_ptr failure;
  torch::stable::parallel_for(0, least(count, thread_count()), 1, [&](int64_t, int64_t) {
    try {
      for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(context, i);
    } catch (...) {
      next = count;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tk::cpu

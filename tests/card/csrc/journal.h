// What the card was asked to do, and how long the host's kernels took to do it.
#pragma once

#include <time.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>

namespace card {

inline std::atomic<int64_t> busy_nanoseconds = 0;
inline thread_local int busy_depth = 0;

// A real card would work meanwhile, so this time is not the host's.
class Busy {
 public:
  Busy() : start_(busy_depth++ ? 0 : now()) {}
  ~Busy() {
    if (!--busy_depth) busy_nanoseconds += now() - start_;
  }

 private:
  static int64_t now() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }
  int64_t start_;
};

// One line for each entry, with the fields of `Entry` in journal.py.
struct Journal {
  std::atomic<bool> is_open = false;
  std::mutex lock;
  std::string text;

  void add(const char* kind, const std::string& name, int device, int64_t size, bool captured) {
    if (!is_open) return;
    std::lock_guard held(lock);
    text += std::string(kind) + '\t' + name + '\t' + std::to_string(device) + '\t' +
            std::to_string(size) + '\t' + std::to_string(captured) + '\n';
  }
};

inline Journal journal;

}  // namespace card

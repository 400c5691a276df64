#include "scratch.h"

#include <memory>
#include <new>
#include <string>
#include <vector>

#include "../out_of_memory.h"
#include "../view.h"

namespace tk::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
// Pages are only backed once touched, so a thread costs what its kernels really use.
constexpr size_t kStackBytes = 16 << 20;  // holds a wave of experts
#ifdef __SANITIZE_ADDRESS__
constexpr bool kUseStack = false;  // one allocation per buffer lets the sanitizer see overruns
#else
constexpr bool kUseStack = true;
#endif

struct Free {
  void operator()(char* block) const { operator delete(block, kAlignment); }
};
using Block = std::unique_ptr<char, Free>;

Block allocate(size_t bytes) {
  Block block(static_cast<char*>(operator new(bytes, kAlignment, std::nothrow)));
  if (block) return block;
  throw_out_of_memory("CPU out of memory. Tried to allocate " + std::to_string(bytes) +
                      " bytes of scratch space");
}

struct Stack {
  Block memory;  // made on first use: a thread_local whose constructor throws is not tried again
  size_t used = 0;
  std::vector<Block> oversize;
};
thread_local Stack stack;

}  // namespace

Scratch::Scratch() : used_on_entry_(stack.used), oversize_on_entry_(stack.oversize.size()) {}

Scratch::~Scratch() {
  stack.used = used_on_entry_;
  stack.oversize.resize(oversize_on_entry_);
}

float* Scratch::floats(int64_t count) {
  const size_t bytes = round_up(count * sizeof(float), size_t(kAlignment));
  if (!kUseStack || stack.used + bytes > kStackBytes) {
    return reinterpret_cast<float*>(stack.oversize.emplace_back(allocate(bytes)).get());
  }
  if (!stack.memory) stack.memory = allocate(kStackBytes);
  stack.used += bytes;
  return reinterpret_cast<float*>(stack.memory.get() + stack.used - bytes);
}

}  // namespace tk::cpu

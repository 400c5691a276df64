// Serves the CPU kernels of one instruction set.
#include <stdexcept>

#include "out_of_memory.h"
#include "server.h"

void tk::throw_out_of_memory(const std::string& message) { throw std::runtime_error(message); }

namespace tk::cpu {

namespace TK_ISA {
extern const Kernels table;
}

// Work is cut for three threads and run last task first, which no real pool would do.
int64_t thread_count() { return 3; }

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* context) {
  while (count-- > 0) task(context, count);
}

}  // namespace tk::cpu

int main() { remote::serve(tk::cpu::TK_ISA::table); }

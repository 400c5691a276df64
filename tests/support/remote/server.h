// Answers kernel calls on standard input and output.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "protocol.h"

namespace remote {

struct Free {
  void operator()(char* block) const { operator delete(block, std::align_val_t(64)); }
};

template <class Args>
void answer(void (*kernel)(const Args&)) {
  Args args;
  receive(STDIN_FILENO, &args, sizeof args);
  std::vector<std::unique_ptr<char, Free>> blocks;
  each_view(args, [&](View& view) {
    // Each view keeps its alignment and ends where its block does, so an overrun is out of bounds.
    const size_t offset = reinterpret_cast<uintptr_t>(view.data) % 64;
    void* block = operator new(offset + extent(view), std::align_val_t(64));
    view.data = blocks.emplace_back(static_cast<char*>(block)).get() + offset;
    receive(STDIN_FILENO, view.data, extent(view));
  });
  std::string refusal;
  try {
    kernel(args);
  } catch (const std::invalid_argument& error) {
    refusal = error.what();
  }
  int64_t length = refusal.size();
  send(STDOUT_FILENO, &length, sizeof length);
  if (length > 0) return send(STDOUT_FILENO, refusal.data(), length);
  each_view(args, [](View& view) { send(STDOUT_FILENO, view.data, extent(view)); });
}

inline void serve(const Kernels& table) {
  for (int64_t wanted; read(STDIN_FILENO, &wanted, sizeof wanted) == sizeof wanted;) {
    each_entry([&](int64_t index, auto member) {
      if (index == wanted) answer(table.*member);
    });
  }
}

}  // namespace remote

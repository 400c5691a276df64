// Linked with the real bindings in place of the CPU kernels: each call goes to a server.
#include <torch/csrc/stable/library.h>

#include <vector>

#include "protocol.h"

namespace {

using namespace remote;

int to_server, from_server;

template <class Args>
void forward(const Args& given) {
  Args args = given;
  each_entry([&](int64_t index, auto member) {
    if constexpr (std::is_same_v<decltype(member), void (*Kernels::*)(const Args&)>) {
      send(to_server, &index, sizeof index);
    }
  });
  send(to_server, &args, sizeof args);
  each_view(args, [](View& view) { send(to_server, view.data, extent(view)); });
  int64_t length;
  receive(from_server, &length, sizeof length);
  std::string refusal(length, ' ');
  receive(from_server, refusal.data(), length);
  if (length > 0) throw std::invalid_argument(refusal);
  // Views may interleave in one buffer, and the server has a copy for each. So only the bytes that
  // it changed are taken over.
  std::vector<std::vector<char>> sent;
  each_view(args, [&](View& view) { sent.emplace_back(view.data, view.data + extent(view)); });
  auto before = sent.begin();
  each_view(args, [&](View& view) {
    std::vector<char> after(before->size());
    receive(from_server, after.data(), after.size());
    const char *old = before->data(), *now = after.data();
    const size_t size = after == *before++ ? 0 : after.size();
    for (size_t i = 0; i < size; ++i) {
      if (now[i] != old[i]) view.data[i] = now[i];
    }
  });
}

void connect_to(int64_t write_fd, int64_t read_fd) { to_server = write_fd, from_server = read_fd; }

}  // namespace

const Kernels& tk::cpu::kernels() {
  static Kernels table;
  each_entry([](int64_t, auto member) { table.*member = forward; });
  return table;
}

void tk::cpu::select(const char*) {}

STABLE_TORCH_LIBRARY_FRAGMENT(tk_remote, m) { m.def("connect(int write_fd, int read_fd) -> ()"); }
STABLE_TORCH_LIBRARY_IMPL(tk_remote, CompositeExplicitAutograd, m) {
  m.impl("connect", TORCH_BOX(&connect_to));
}

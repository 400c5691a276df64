// Linked with the real bindings in place of the CPU kernels: each call goes to a server.
#include <torch/csrc/stable/library.h>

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
  int64_t done;
  receive(from_server, &done, sizeof done);
  each_view(args, [](View& view) { receive(from_server, view.data, extent(view)); });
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

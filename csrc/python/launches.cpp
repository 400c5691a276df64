// Notes the calls that bindings make of the CPU kernels, and makes them again on other memory.
#include <cstring>
#include <exception>
#include <string>
#include <vector>

#include "../cpu/kernels.h"
#include "../out_of_memory.h"
#include "python.h"

namespace tk::python {
namespace {

using cpu::Kernels;

// Where a view starts: so many bytes into one of the tensors that `run_kernels` is given.
struct Place {
  int64_t tensor, offset;
};

// A launch is kept as this function's address, and then the kernel's arguments.
using Start = void (*)(const char* arguments, const Place* places, char* const* addresses);

struct Heard {
  std::string launch;
  std::vector<char*> addresses;  // of the views that are present
};

thread_local std::vector<Heard> heard;

template <auto Entry>
struct Launch;

template <class Args, void (*Kernels::*Entry)(const Args&)>
struct Launch<Entry> {
  static void start(const char* arguments, const Place* places, char* const* addresses) {
    Args args;
    std::memcpy(&args, arguments, sizeof args);
    each_view(args, [&](View& view) {
      view.data = addresses[places->tensor] + places->offset;
      ++places;
    });
    (cpu::kernels().*Entry)(args);
  }

  static void hear(const Args& given) {
    struct {
      Start start;
      Args args;
    } launch = {start, given};
    Heard& note = heard.emplace_back(std::string(reinterpret_cast<char*>(&launch), sizeof launch));
    each_view(launch.args, [&](View& view) { note.addresses.push_back(view.data); });
    (cpu::selected_kernels().*Entry)(given);
  }
};

template <auto... Entries>
Kernels listening_to() {
  Kernels table = {};
  ((table.*Entries = Launch<Entries>::hear), ...);
  return table;
}

const Kernels listening =
    listening_to<&Kernels::attention, &Kernels::summarise_mask, &Kernels::norm, &Kernels::product,
                 &Kernels::qkv, &Kernels::feed_forward, &Kernels::decode_linear, &Kernels::dropout,
                 &Kernels::rotary, &Kernels::cross_entropy, &Kernels::attention_backward,
                 &Kernels::norm_backward, &Kernels::feed_forward_backward,
                 &Kernels::rotary_backward, &Kernels::moe, &Kernels::moe_backward,
                 &Kernels::quantised_linear_backward, &Kernels::widen_weight>();

}  // namespace

PyObject* begin_listening(PyObject*, PyObject* const*, Py_ssize_t) {
  heard.clear();
  cpu::intercept(&listening);
  return share(Py_None).release();
}

PyObject* end_listening(PyObject*, PyObject* const*, Py_ssize_t) {
  cpu::intercept(nullptr);
  Owned launches(PyList_New(0));
  for (const auto& [launch, addresses] : heard) {
    const Owned pair(
        Py_BuildValue("NN", PyBytes_FromStringAndSize(launch.data(), launch.size()),
                      PyBytes_FromStringAndSize(reinterpret_cast<const char*>(addresses.data()),
                                                addresses.size() * sizeof(char*))));
    if (!launches || !pair || PyList_Append(launches.get(), pair.get())) return nullptr;
  }
  return launches.release();
}

PyObject* run_kernels(PyObject*, PyObject* const* args, Py_ssize_t count) {
  std::vector<char*> addresses(count - 1);
  for (Py_ssize_t i = 1; i < count; ++i) {
    TensorFacts facts;
    if (!facts_of(args[i], facts)) return PyErr_Format(PyExc_TypeError, "expected plain tensors");
    addresses[i - 1] = facts.address();
  }
  std::vector<const char*> parts(PyTuple_Size(args[0]));
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = bytes_in(PyTuple_GetItem(args[0], i)).data();

  std::exception_ptr failure;
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    for (size_t i = 0; i < parts.size(); i += 2) {
      const Start start = *reinterpret_cast<const Start*>(parts[i]);
      start(parts[i] + sizeof start, reinterpret_cast<const Place*>(parts[i + 1]),
            addresses.data());
    }
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  if (!failure) return share(Py_None).release();
  set_python_error(failure);
  return nullptr;
}

}  // namespace tk::python

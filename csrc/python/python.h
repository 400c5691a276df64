// The functions that Python calls without torch's dispatcher, which costs more than they do. They
// use only Python's stable ABI. transformer_kernels/_ops.pyi describes each.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <cstdint>
#include <memory>
#include <string_view>

namespace tk::python {

using Function = PyObject*(PyObject* module, PyObject* const* args, Py_ssize_t count);

Function read_probes, probes_match;
Function layout_of, begin_listening, end_listening, run_kernels;

struct Release {
  void operator()(PyObject* x) const { Py_DECREF(x); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned share(PyObject* x) {
  Py_XINCREF(x);
  return Owned(x);
}

inline std::string_view bytes_in(PyObject* x) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  PyBytes_AsStringAndSize(x, &data, &size);
  return {data, size_t(size)};
}

// What DLPack's exchange interface says of a tensor. It owns nothing.
struct TensorFacts {
  char* data;
  int32_t device_type, device_index, rank;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t offset;  // in bytes

  char* address() const { return data + offset; }
};

// Exactly a Tensor or a Parameter, and so with no code of its own.
bool is_plain_tensor(PyObject* x);

// False for all but a plain tensor that has strided memory.
bool facts_of(PyObject* x, TensorFacts& facts);

}  // namespace tk::python

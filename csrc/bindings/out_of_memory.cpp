// torch's stable ABI turns its own OutOfMemoryError into an error code, and has no way to raise it.
// But Python calls every op through pybind11, which lets a `builtin_exception` from any library
// choose its Python type. Only Python's stable ABI is used here.
#include "../out_of_memory.h"

#include <pybind11/pytypes.h>

namespace tk {
namespace {

class OutOfMemory : public pybind11::builtin_exception {
 public:
  using builtin_exception::builtin_exception;

  // Called with the GIL held. If a look-up fails, its own error is the one that is raised.
  void set_error() const override {
    PyObject* torch = PyImport_ImportModule("torch");
    PyObject* type = torch ? PyObject_GetAttrString(torch, "OutOfMemoryError") : nullptr;
    if (type) PyErr_SetString(type, what());
    Py_DecRef(type);
    Py_DecRef(torch);
  }
};

}  // namespace

void throw_out_of_memory(const std::string& message) { throw OutOfMemory(message); }

void set_python_error(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const OutOfMemory& error) {
    error.set_error();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace tk

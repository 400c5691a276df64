// Makes the library of ops a Python module too.
#include "python.h"

namespace tk::python {
namespace {

// The start of DLPack's table of exchange functions, whose layout is fixed for major version 1.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void *allocate, *export_owned, *import_owned;
  int (*describe)(PyObject* tensor, TensorFacts* facts);
};

const Exchange* exchange;
PyObject *tensor_type, *parameter_type;

PyObject* imported(const char* module, const char* name) {
  const Owned owner(PyImport_ImportModule(module));
  return owner ? PyObject_GetAttrString(owner.get(), name) : nullptr;
}

bool find_exchange() {
  if (!(tensor_type = imported("torch", "Tensor"))) return false;
  if (!(parameter_type = imported("torch.nn", "Parameter"))) return false;
  const Owned capsule(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  if (!capsule) return false;
  exchange = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  while (exchange && exchange->major != 1) exchange = exchange->older;
  if (!exchange) PyErr_SetString(PyExc_ImportError, "this torch does not offer DLPack 1");
  return exchange;
}

PyMethodDef method(const char* name, Function* function) {
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {
    method("read_probes", read_probes),
    method("probes_match", probes_match),
    method("layout_of", layout_of),
    method("begin_listening", begin_listening),
    method("end_listening", end_listening),
    method("run_kernels", run_kernels),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ops", nullptr, -1, methods};

}  // namespace

bool is_plain_tensor(PyObject* x) {
  const auto type = reinterpret_cast<PyObject*>(Py_TYPE(x));
  return type == parameter_type || type == tensor_type;
}

bool facts_of(PyObject* x, TensorFacts& facts) {
  if (!is_plain_tensor(x)) return false;
  if (exchange->describe(x, &facts) == 0) return true;
  PyErr_Clear();
  return false;
}

}  // namespace tk::python

PyMODINIT_FUNC PyInit__ops() {
  return tk::python::find_exchange() ? PyModule_Create(&tk::python::definition) : nullptr;
}

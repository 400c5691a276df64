// All that a replay takes for granted about its inputs, as one string of bytes.
#include <algorithm>
#include <bit>
#include <vector>

#include "python.h"

namespace tk::python {
namespace {

enum Kind : int64_t { kNone, kBool, kInt, kFloat, kTuple, kDict, kTensor };

// Sharding and offloading free a tensor's storage, which leaves its offset as its address.
bool is_freed(PyObject* x, const TensorFacts& facts) {
  constexpr uintptr_t kBeyondAnyOffset = uintptr_t(1) << 40;
  const auto address = reinterpret_cast<uintptr_t>(facts.address());
  if (address >= kBeyondAnyOffset) return false;
  if (std::count(facts.shape, facts.shape + facts.rank, 0)) return false;
  const Owned offset(PyObject_CallMethod(x, "storage_offset", nullptr));
  const uintptr_t bits = facts.dtype >> 8 & 0xFF;
  return !offset || PyLong_AsSize_t(offset.get()) * bits / 8 == address;
}

class Layout {
 public:
  Layout() {
    words_.reserve(512);
    addresses_.reserve(64);
  }

  bool add(PyObject* x) {
    if (is_plain_tensor(x)) return add_tensor(x);
    if (x == Py_None) return put(kNone, 0);
    if (PyBool_Check(x)) return put(kBool, x == Py_True);
    if (PyLong_CheckExact(x)) return put(kInt, PyLong_AsLongLong(x));
    if (PyFloat_CheckExact(x)) return put(kFloat, std::bit_cast<int64_t>(PyFloat_AsDouble(x)));
    if (PyDict_CheckExact(x)) return put(kDict, 0);  // a recording refuses any tensor from it
    if (!PyTuple_Check(x)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(x); ++i) {
      if (!add(PyTuple_GetItem(x, i))) return false;
    }
    return put(kTuple, PyTuple_Size(x));
  }

  PyObject* bytes() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()),
                                     words_.size() * sizeof(int32_t));
  }

 private:
  // Most numbers are small, and the string is hashed on every call.
  void put(int64_t number) {
    const bool is_small = number >= 0 && number < INT32_MAX;
    if (!is_small) words_.insert(words_.end(), {-1, int32_t(number >> 32)});
    words_.push_back(int32_t(number));
  }

  bool put(Kind kind, int64_t number) {
    put(kind), put(number);
    return true;
  }

  bool add_tensor(PyObject* x) {
    TensorFacts facts;
    if (!facts_of(x, facts) || is_freed(x, facts)) return false;
    // DLPack does not tell of a pending negation, which only parts of complex numbers have. Their
    // strides are all even.
    if (facts.rank && !std::count(facts.strides, facts.strides + facts.rank, 1)) return false;
    // Inputs that start at one address cannot be told apart when recording.
    addresses_.push_back(facts.address());
    const int64_t twin = std::ranges::find(addresses_, facts.address()) - addresses_.begin();
    const auto misalignment = reinterpret_cast<uintptr_t>(facts.address()) % 16;
    put(kTensor, twin << 16 | misalignment << 8 | facts.rank);
    put(facts.dtype), put(facts.device_type << 16 | uint16_t(facts.device_index));
    for (int32_t d = 0; d < facts.rank; ++d) put(facts.shape[d]), put(facts.strides[d]);
    return true;
  }

  std::vector<int32_t> words_;
  std::vector<const char*> addresses_;
};

}  // namespace

PyObject* layout_of(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Layout layout;
  const bool is_known = std::all_of(args, args + count, [&](PyObject* x) { return layout.add(x); });
  if (PyErr_Occurred()) return nullptr;
  return is_known ? layout.bytes() : share(Py_None).release();
}

}  // namespace tk::python

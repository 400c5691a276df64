// The guard's loop. engine/runtime/probes.py makes the lists, and has the same two enums.
#include <string>
#include <vector>

#include "python.h"

namespace tk::python {
namespace {

enum class Fetch : int32_t { Key, Same, Item, Attribute, Variables };
enum class Check : int32_t { Nothing, Value, Type, Length, LengthWithGrad, Contents, Form, Rate };

struct Probe {
  Fetch fetch;
  int32_t source;  // 0 is the root, and i what the probe before index i has fetched
  Check check;
};

bool is_dict(PyObject* x) { return PyDict_CheckExact(x) || PyDict_Check(x); }

// An absent item is None, and so is any part of None. What an attribute raises is left set.
Owned fetched(Fetch fetch, PyObject* source, PyObject* keys, size_t at) {
  const auto key = [&] { return PyTuple_GetItem(keys, at); };
  switch (fetch) {
    case Fetch::Key:
      return share(key());
    case Fetch::Same:
      return share(source);
    case Fetch::Item: {
      PyObject* item = is_dict(source) ? PyDict_GetItemWithError(source, key()) : nullptr;
      return share(item ? item : Py_None);
    }
    case Fetch::Attribute:
      return source == Py_None ? share(source) : Owned(PyObject_GetAttr(source, key()));
    default:
      return source == Py_None ? share(source) : Owned(PyObject_GenericGetDict(source, nullptr));
  }
}

Py_ssize_t length_of(PyObject* x) { return is_dict(x) ? PyDict_Size(x) : -1; }

bool is_rate(PyObject* x) {
  return PyFloat_CheckExact(x) && PyFloat_AsDouble(x) > 0 && PyFloat_AsDouble(x) < 1;
}

// A tensor's dtype and shape, which are kept as one string of bytes.
struct Form {
  std::string_view dtype, shape;

  explicit Form(const TensorFacts& facts)
      : dtype(reinterpret_cast<const char*>(&facts.dtype), sizeof facts.dtype),
        shape(reinterpret_cast<const char*>(facts.shape), facts.rank * sizeof *facts.shape) {}

  bool equals(std::string_view kept) const {
    return kept.starts_with(dtype) && kept.substr(dtype.size()) == shape;
  }
};

Owned observed(Check check, PyObject* x) {
  TensorFacts facts;
  switch (check) {
    case Check::Type:
      return share(reinterpret_cast<PyObject*>(Py_TYPE(x)));
    case Check::Length:
    case Check::LengthWithGrad:
      return Owned(PyLong_FromSsize_t(length_of(x)));
    case Check::Contents:
      return x == Py_None ? share(x) : Owned(PyObject_CallMethod(x, "copy", nullptr));
    case Check::Form: {
      if (!facts_of(x, facts)) return share(Py_None);
      const Form form(facts);
      const std::string kept = std::string(form.dtype).append(form.shape);
      return Owned(PyBytes_FromStringAndSize(kept.data(), kept.size()));
    }
    case Check::Rate:
      return Owned(PyBool_FromLong(is_rate(x)));
    default:
      return share(x);
  }
}

// Whether `observed` would equal `expected`. It allocates nothing.
bool matches(Check check, PyObject* x, PyObject* expected) {
  TensorFacts facts;
  switch (check) {
    case Check::Type:
      return reinterpret_cast<PyObject*>(Py_TYPE(x)) == expected;
    case Check::Length:
    case Check::LengthWithGrad:
      return length_of(x) == PyLong_AsSsize_t(expected);
    case Check::Form:
      if (!facts_of(x, facts)) return expected == Py_None;
      return expected != Py_None && Form(facts).equals(bytes_in(expected));
    case Check::Rate:
      return is_rate(x) == (expected == Py_True);
    default:
      return x == expected || PyObject_RichCompareBool(x, expected, Py_EQ) == 1;
  }
}

// `args` are the probes, their keys and the root. `visit` takes a check, the count of those before
// it and its object, and says whether to go on.
template <class Visit>
bool walk(PyObject* const* args, bool with_grad, const Visit& visit) {
  const std::string_view code = bytes_in(args[0]);
  const auto probes = reinterpret_cast<const Probe*>(code.data());
  const size_t count = code.size() / sizeof(Probe);
  // Each is owned, since a comparison may run code that drops it.
  std::vector<Owned> objects(count + 1);
  objects[0] = share(args[2]);
  for (size_t i = 0, checks = 0; i < count; ++i) {
    const auto [fetch, source, check] = probes[i];
    if (check == Check::LengthWithGrad && !with_grad) {
      ++checks;
      continue;
    }
    Owned& x = objects[i + 1] = fetched(fetch, objects[source].get(), args[1], i);
    if (!x || (check != Check::Nothing && !visit(check, checks++, x.get()))) return false;
  }
  return true;
}

}  // namespace

PyObject* read_probes(PyObject*, PyObject* const* args, Py_ssize_t) {
  Owned found(PyList_New(0));
  const auto add = [&](Check check, size_t, PyObject* x) {
    const Owned item = observed(check, x);
    return item && PyList_Append(found.get(), item.get()) == 0;
  };
  return found && walk(args, true, add) ? found.release() : nullptr;
}

PyObject* probes_match(PyObject*, PyObject* const* args, Py_ssize_t) {
  const bool holds = walk(args, args[4] == Py_True, [&](Check check, size_t at, PyObject* x) {
    return matches(check, x, PyList_GetItem(args[3], at));
  });
  // What cannot be fetched or compared has changed, as when a tensor has taken a number's place.
  if (!holds && PyErr_Occurred()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
    PyErr_Clear();
  }
  return PyBool_FromLong(holds);
}

}  // namespace tk::python

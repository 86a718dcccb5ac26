#include "runtime/plans.h"

#include <nanobind/stl/pair.h>

#include <memory>
#include <string>

#include "runtime/kernel_call.h"
#include "runtime/pool.h"

namespace nb = nanobind;

namespace lodserve {
namespace {

// A kept plan holds such an array twice, which fills MAX_PLAN_BYTES in plan_cache.py. Hashing a
// larger one would also take longer than planning does.
constexpr int64_t kMostKeyedBytes = 16 * 1024;

nb::handle imported(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release();
}

nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// The Python objects and attribute names that this file uses. They are never released.
struct Names {
  nb::handle ndarray = imported("numpy", "ndarray"), empty = imported("numpy", "empty");
  nb::handle dtypes = imported("lodserve_proto.dtypes", "NUMPY_DTYPES");
  nb::handle tensor = imported("lodserve_proto.tensor", "Tensor");
  nb::handle data = interned("data"), lod = interned("lod");
  nb::handle shape = interned("shape"), dtype = interned("dtype");
  nb::handle work = interned("work"), outputs = interned("outputs"), finish = interned("finish"),
             args = interned("args");
};

const Names* names;

template <class T>
void append(std::string& bytes, T value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

// Returns false for a value that needs converting. Unlike ==, the bytes tell 1 from 1.0 and True,
// and 0.0 from -0.0.
bool pack_scalar(std::string& bytes, PyObject* value) {
  if (PyUnicode_CheckExact(value)) {
    const Py_ssize_t length = PyUnicode_GetLength(value);
    const int width = PyUnicode_KIND(value);
    bytes += static_cast<char>(width);
    append(bytes, length);
    bytes.append(static_cast<const char*>(PyUnicode_DATA(value)), length * width);
  } else if (PyBool_Check(value)) {
    bytes += value == Py_True ? 'T' : 'F';
  } else if (PyFloat_CheckExact(value)) {
    append(bytes += 'f', PyFloat_AS_DOUBLE(value));
  } else if (PyLong_CheckExact(value)) {
    int overflow;
    append(bytes += 'i', PyLong_AsLongLongAndOverflow(value, &overflow));
    return !overflow;
  } else {
    return false;
  }
  return true;
}

bool pack_value(std::string& bytes, nb::handle value) {
  if (!PyList_CheckExact(value.ptr())) return pack_scalar(bytes, value.ptr());
  bytes += '[';
  for (nb::handle item : nb::borrow<nb::list>(value)) {
    if (!pack_scalar(bytes, item.ptr())) return false;
  }
  bytes += ']';
  return true;
}

nb::bytes pack_attrs(nb::handle attrs) {
  if (attrs.is_none()) return nb::bytes("{");
  if (!PyDict_CheckExact(attrs.ptr())) return nb::bytes("");
  std::string bytes = "{";
  bytes.reserve(256);
  for (auto [name, value] : nb::borrow<nb::dict>(attrs)) {
    if (!pack_scalar(bytes, name.ptr()) || !pack_value(bytes, value)) return nb::bytes("");
  }
  return nb::bytes(bytes.data(), bytes.size());
}

// The shapes, LoD and steering values of a call's arrays, in bytes that no other call shares.
class Layout {
 public:
  Layout() { bytes_.reserve(256); }

  void add_count(int64_t count) { append(bytes_, count); }

  // Returns false for an array that is not C-contiguous.
  bool add_array(nb::handle array, bool with_values) {
    Py_buffer view;
    if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_ND) != 0) {
      PyErr_Clear();
      return false;
    }
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&view, PyBuffer_Release);
    add_count(view.ndim);
    add(view.shape, view.ndim * sizeof *view.shape);
    if (with_values) {
      is_too_large_ |= view.len > kMostKeyedBytes;
      if (!is_too_large_) add(view.buf, view.len);
    }
    return true;
  }

  bool is_too_large() const { return is_too_large_; }
  nb::bytes bytes() const { return nb::bytes(bytes_.data(), bytes_.size()); }

 private:
  void add(const void* data, size_t size) {
    if (size > 0) bytes_.append(static_cast<const char*>(data), size);
  }

  bool is_too_large_ = false;
  std::string bytes_;
};

nb::object call_key(nb::handle inputs, nb::handle limits, nb::bytes attrs, nb::set steering,
                    nb::list arrays) {
  if (!PyDict_CheckExact(inputs.ptr()) || attrs.size() == 0) return nb::none();
  nb::list key;
  Layout layout;
  const auto add_array = [&](nb::handle name, nb::handle array, size_t levels) {
    key.append(name);
    key.append(nb::getattr(array, names->dtype));
    arrays.append(array);
    layout.add_count(levels);
    return layout.add_array(array, steering.contains(name));
  };
  const auto add_tensor = [&](nb::handle name, nb::handle tensor) {
    if (!tensor.type().is(names->tensor)) return false;
    const nb::tuple lod(nb::getattr(tensor, names->lod));
    bool is_plain = add_array(name, nb::getattr(tensor, names->data), lod.size());
    for (nb::handle level : lod) is_plain &= layout.add_array(level, true);
    return is_plain;
  };
  for (auto [name, given] : nb::borrow<nb::dict>(inputs)) {
    if (given.type().is(names->ndarray)) {
      if (!add_array(name, given, 0)) return nb::none();
    } else if (PyList_CheckExact(given.ptr()) && nb::len(given) > 0) {
      for (nb::handle tensor : given) {
        if (!add_tensor(name, tensor)) return nb::none();
      }
    } else if (!add_tensor(name, given)) {
      return nb::none();
    }
  }
  if (layout.is_too_large()) return nb::tuple();
  key.append(limits);
  key.append(attrs);
  key.append(layout.bytes());
  return nb::tuple(key);
}

nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Does what `trusted_tensor` does. The generic setter passes by the frozen class's own.
nb::object tensor_of(nb::handle data, nb::handle lod) {
  auto* type = reinterpret_cast<PyTypeObject*>(names->tensor.ptr());
  nb::object tensor = checked(type->tp_alloc(type, 0));
  if (PyObject_GenericSetAttr(tensor.ptr(), names->data.ptr(), data.ptr()) != 0 ||
      PyObject_GenericSetAttr(tensor.ptr(), names->lod.ptr(), lod.ptr()) != 0) {
    throw nb::python_error();
  }
  return tensor;
}

nb::object run_kernel(nb::handle plan, nb::tuple gaps, nb::handle arrays) {
  const auto outputs = nb::cast<nb::dict>(nb::getattr(plan, names->outputs));
  const nb::tuple args(nb::getattr(plan, names->args));
  const nb::object finish = nb::getattr(plan, names->finish);
  const size_t buffers = outputs.size();
  const auto all = nb::borrow<nb::tuple>(checked(PyTuple_New(buffers + args.size())));
  const auto put = [&](size_t index, nb::handle value) {
    if (PyTuple_SetItem(all.ptr(), index, value.inc_ref().ptr()) != 0) throw nb::python_error();
  };
  nb::dict results;
  size_t filled = 0;
  for (auto [name, output] : outputs) {
    const nb::object dtype = names->dtypes[nb::getattr(output, names->dtype)];
    const nb::object buffer = names->empty(nb::getattr(output, names->shape), dtype);
    put(filled++, buffer);
    if (finish.is_none()) results[name] = tensor_of(buffer, nb::getattr(output, names->lod));
  }
  for (nb::handle arg : args) put(filled++, arg);
  for (nb::handle gap : gaps) {
    const auto [index, number] = nb::cast<std::pair<size_t, size_t>>(gap);
    put(buffers + index, nb::object(arrays[number]));
  }
  {
    const KernelCall call(nb::str(nb::getattr(plan, names->work)), all);
    nb::gil_scoped_release released;
    call(Pool::current_context());
  }
  if (finish.is_none()) return results;
  return checked(
      PyObject_Vectorcall(finish.ptr(), &PyTuple_GET_ITEM(all.ptr(), 0), buffers, nullptr));
}

}  // namespace

void bind_plans(nb::module_& module) {
  static const Names imported_names;
  names = &imported_names;
  module.def("call_key", call_key, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("pack_attrs", pack_attrs, nb::arg().none());
  module.def("tensor_of", tensor_of);
  module.def("run_kernel", run_kernel);
}

}  // namespace lodserve

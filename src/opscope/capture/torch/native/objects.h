// Access to opscope's Python objects. The tap reads their state where it lies, so that there is no copy to go stale.
#pragma once

#include "libraries.h"

namespace opscope {

namespace py = pybind11;
using c10::IValue;

// An interned string.
#define NAME(text)                                                  \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline void checked(int status) {
  if (status < 0) throw py::error_already_set();
}

inline int64_t as_integer(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

inline bool is_true(py::handle value) {
  if (value.is_none() || value.ptr() == Py_False) return false;
  const int truth = value.ptr() == Py_True ? 1 : PyObject_IsTrue(value.ptr());
  checked(truth);
  return truth;
}

inline py::object get(py::handle object, PyObject* name) { return owned(PyObject_GetAttr(object.ptr(), name)); }

inline void set(py::handle object, PyObject* name, py::handle value) {
  checked(PyObject_SetAttr(object.ptr(), name, value.ptr()));
}

template <class... Values>
py::object call(py::handle function, const Values&... values) {
  PyObject* given[] = {nullptr, values.ptr()...};
  const size_t count = sizeof...(values) | PY_VECTORCALL_ARGUMENTS_OFFSET;
  return owned(PyObject_Vectorcall(function.ptr(), given + 1, count, nullptr));
}

// An object's `__dict__`. What is only a default of its class reads as None.
struct Fields {
  py::handle dict;

  py::handle operator[](PyObject* name) const {
    PyObject* value = PyDict_GetItemWithError(dict.ptr(), name);
    return value ? value : Py_None;
  }
  bool holds(PyObject* name) const { return is_true((*this)[name]); }
  void set(PyObject* name, py::handle value) const { checked(PyDict_SetItem(dict.ptr(), name, value.ptr())); }
};

struct OwnedFields : Fields {
  explicit OwnedFields(py::handle object) : kept(get(object, NAME("__dict__"))) { dict = kept; }
  py::object kept;
};

// A field of a class that has `__slots__`.
class Member {
 public:
  Member(py::handle type, const char* name) {
    const py::object descriptor = type.attr(name);
    TORCH_CHECK(Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type), name, " is not a slot");
    type_ = reinterpret_cast<PyTypeObject*>(type.ptr());
    offset_ = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
  }
  py::handle of(py::handle object) const { return cell(object) ? cell(object) : Py_None; }
  void set(py::handle object, py::object value) const {
    Py_XDECREF(std::exchange(cell(object), value.release().ptr()));
  }

 private:
  PyObject*& cell(py::handle object) const {
    TORCH_CHECK(Py_IS_TYPE(object.ptr(), type_), "expected a ", type_->tp_name);
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset_);
  }
  PyTypeObject* type_;
  Py_ssize_t offset_;
};

class WithInterpreter {
 public:
  WithInterpreter() : before_(PyGILState_Ensure()) {}
  ~WithInterpreter() { PyGILState_Release(before_); }

 private:
  PyGILState_STATE before_;
};

class WithoutInterpreter {
 public:
  explicit WithoutInterpreter(bool lets_go = true) : thread_(lets_go ? PyEval_SaveThread() : nullptr) {}
  // Python ends a daemon thread from within this call, by unwinding it.
  ~WithoutInterpreter() noexcept(false) {
    if (thread_) PyEval_RestoreThread(thread_);
  }

 private:
  PyThreadState* thread_;
};

inline py::object wrapped(const at::Tensor& tensor) { return owned(THPVariable_Wrap(tensor)); }

inline py::object wrapped(at::ScalarType dtype) {
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

inline const at::Tensor& unwrapped(py::handle tensor) {
  TORCH_CHECK(THPVariable_Check(tensor.ptr()), "expected a tensor");
  return THPVariable_Unpack(tensor.ptr());
}

// `address` is the `_cdata` of a storage that the caller holds.
inline c10::StorageImpl* storage_at(uintptr_t address) { return reinterpret_cast<c10::StorageImpl*>(address); }

inline py::object as_tuple(c10::IntArrayRef numbers) {
  py::tuple tuple(numbers.size());
  for (size_t at = 0; at < numbers.size(); ++at) tuple[at] = numbers[at];
  return std::move(tuple);
}

}  // namespace opscope

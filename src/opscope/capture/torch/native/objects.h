// Access to opscope's Python objects. The tap reads their state where it lies, so that there is no copy to go stale.
#pragma once

#include "libraries.h"

namespace opscope {

namespace py = pybind11;
using c10::IValue;

// Of an attribute, at one place in the code. It remembers where that lies in the class which it was last asked of.
struct Name {
  const char* text;
  PyObject* interned = nullptr;
  PyTypeObject* type = nullptr;
  Py_ssize_t offset = 0;

  operator PyObject*() { return interned ? interned : interned = PyUnicode_InternFromString(text); }
};

#define NAME(text)          \
  ([]() -> Name& {          \
    static Name name{text}; \
    return name;            \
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
  if (value.ptr() == Py_True) return true;
  if (PyList_CheckExact(value.ptr())) return PyList_GET_SIZE(value.ptr());
  const int truth = PyObject_IsTrue(value.ptr());
  checked(truth);
  return truth;
}

inline py::object get(py::handle object, PyObject* name) { return owned(PyObject_GetAttr(object.ptr(), name)); }

// Puts the thread's dispatcher in a state, and back again.
class DispatchState {
 public:
  using TorchFunction = at::impl::PythonTorchFunctionTLS;

  DispatchState() = default;
  DispatchState(const DispatchState&) = delete;
  ~DispatchState() { restore(); }

  void restore() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys_);
    TorchFunction::set_disabled_state(torch_function_);
  }

 protected:
  const c10::impl::LocalDispatchKeySet keys_ = c10::impl::tls_local_dispatch_key_set();
  const at::impl::TorchFunctionDisabledState torch_function_ = TorchFunction::get_disabled_state();
};

// For as long as it lives, the thread is as it is inside a dispatch mode.
struct AsWithinMode : DispatchState {
  AsWithinMode() {
    using Keys = c10::DispatchKeySet;
    constexpr Keys up_to_python = Keys(Keys::FULL_AFTER, c10::DispatchKey::Python) | Keys(c10::DispatchKey::Python);
    c10::impl::LocalDispatchKeySet inside = keys_;
    inside.excluded_ = inside.excluded_ | (Keys(Keys::FULL) ^ up_to_python);
    c10::impl::_force_tls_local_dispatch_key_set(inside);
    TorchFunction::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  }
};

// All of opscope's Python is called in this way.
template <class... Values>
C10_NOINLINE py::object call(py::handle function, const Values&... values) {
  const AsWithinMode inside;
  return function(values...);
}

// One thread's side of a `threading.local`. What is only a default of its class reads as None.
struct Fields {
  py::handle dict;

  py::handle operator[](PyObject* name) const {
    PyObject* value = PyDict_GetItemWithError(dict.ptr(), name);
    return value ? value : Py_None;
  }
  bool holds(PyObject* name) const { return is_true((*this)[name]); }
};

// The fields that an object's class has in its `__slots__`. One that is not set reads as None.
struct Slots {
  py::handle object;

  py::handle operator[](Name& name) const { return cell(name) ? cell(name) : Py_None; }
  bool holds(Name& name) const { return is_true((*this)[name]); }
  void set(Name& name, py::handle value) const { Py_XDECREF(std::exchange(cell(name), value.inc_ref().ptr())); }

 private:
  PyObject*& cell(Name& name) const {
    if (C10_UNLIKELY(!Py_IS_TYPE(object.ptr(), name.type))) learn(name);
    return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + name.offset);
  }

  C10_NOINLINE void learn(Name& name) const {
    py::object type = py::type::of(object);
    const py::object descriptor = get(type, name);
    TORCH_CHECK(Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type), name.text, " is not a slot");
    name.offset = reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member->offset;
    name.type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
  }
};

struct OwnedSlots : Slots {
  explicit OwnedSlots(py::object own) : Slots{own}, kept(std::move(own)) {}
  py::object kept;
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

// The usual call of one module by another, with no frame of ours. `training.py` has the rest.
#pragma once

#include "stacks.h"

namespace opscope {

// Stands in `Module` for the `wrapper` of its method. Only that method's own `caller` is given the `quick` call, so
// whatever else asks for it still finds a Python function.
struct ModuleCall {
  PyObject head;
  PyObject *wrapper, *caller, *quick;

  // `scopes` are the entries of `Modules.scopes`. A call whose scope is not among them goes to `unknown`.
  static py::object make_quick(py::object unknown, py::object original, py::dict scopes, py::object thread) {
    static PyMethodDef definition{"call_module", reinterpret_cast<PyCFunction>(&call_module),
                                  METH_FASTCALL | METH_KEYWORDS, nullptr};
    return owned(PyCFunction_New(&definition, py::make_tuple(unknown, original, scopes, thread).ptr()));
  }

  static py::object make(py::object wrapper, py::object caller, py::object quick) {
    static PyType_Slot slots[] = {
        {Py_tp_descr_get, reinterpret_cast<void*>(&bind)}, {Py_tp_dealloc, reinterpret_cast<void*>(&destroy)}, {}};
    static PyType_Spec spec{"opscope_tap.ModuleCall", sizeof(ModuleCall), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    static PyObject* const type = owned(PyType_FromSpec(&spec)).release().ptr();
    TORCH_CHECK(PyCode_Check(caller.ptr()) && PyFunction_Check(wrapper.ptr()));
    py::object made = owned(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
    auto& own = *reinterpret_cast<ModuleCall*>(made.ptr());
    own.wrapper = wrapper.release().ptr(), own.caller = caller.release().ptr(), own.quick = quick.release().ptr();
    return made;
  }

 private:
  static void destroy(PyObject* self) {
    auto& own = *reinterpret_cast<ModuleCall*>(self);
    PyTypeObject* type = Py_TYPE(self);
    Py_XDECREF(own.wrapper), Py_XDECREF(own.caller), Py_XDECREF(own.quick);
    type->tp_free(self), Py_DECREF(type);
  }

  static PyObject* bind(PyObject* self, PyObject* module, PyObject*) {
    const auto& own = *reinterpret_cast<ModuleCall*>(self);
    if (!module || module == Py_None) return Py_NewRef(own.wrapper);
    return PyMethod_New(is_running(own.caller) ? own.quick : own.wrapper, module);
  }

  // Python may unwind a daemon thread through this, without the lock, so nothing here has a destructor.
  static PyObject* call_module(PyObject* parts, PyObject* const* args, Py_ssize_t count, PyObject* names) {
    const Prefix outer = prefix;
    const void* const innermost = (prefix = present_stack().value_or(outer)).innermost;
    PyObject* const result = call_in_scope(parts, args, count, names);
    prefix = prefix.innermost == innermost ? outer : Prefix();  // greenlets may end their calls in any order
    return result;
  }

  static PyObject* call_in_scope(PyObject* parts, PyObject* const* args, Py_ssize_t count, PyObject* names) {
    PyObject* const thread = PyObject_GetAttr(PyTuple_GET_ITEM(parts, 3), NAME("__dict__"));
    if (!thread) return nullptr;
    PyObject* const outer = PyDict_GetItem(thread, NAME("scope"));
    const bool may_be_known = count && outer && PyDict_GetItem(thread, NAME("is_hidden")) != Py_True;
    PyObject* const inner = may_be_known ? scope_of(args[0], outer, PyTuple_GET_ITEM(parts, 2)) : nullptr;
    if (!inner) {
      Py_DECREF(thread);
      return PyErr_Occurred() ? nullptr : PyObject_Vectorcall(PyTuple_GET_ITEM(parts, 0), args, count, names);
    }
    Py_INCREF(outer);
    PyDict_SetItem(thread, NAME("scope"), inner);  // which cannot fail, as the key is there
    PyObject* const result = PyObject_Vectorcall(PyTuple_GET_ITEM(parts, 1), args, count, names);
    PyObject *kind, *error, *trace;
    PyErr_Fetch(&kind, &error, &trace);
    PyDict_SetItem(thread, NAME("scope"), outer);
    PyErr_Restore(kind, error, trace);
    Py_DECREF(outer), Py_DECREF(thread);
    return result;
  }

  static PyObject* scope_of(PyObject* module, PyObject* outer, PyObject* scopes) {
    PyObject* const id = PyLong_FromVoidPtr(module);
    PyObject* const known = id ? PyDict_GetItem(scopes, id) : nullptr;
    Py_XDECREF(id);
    return known ? PyDict_GetItem(PyTuple_GET_ITEM(known, 1), outer) : nullptr;
  }
};

}  // namespace opscope

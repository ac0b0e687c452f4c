// A reference to a storage that does not keep its memory.
#pragma once

#include "objects.h"

namespace opscope {

using StoragePointer = c10::intrusive_ptr<c10::StorageImpl>;

// PyTorch's own kind. It keeps the storage's address from being reused.
class CountedWeakStorage {
 public:
  explicit CountedWeakStorage(c10::StorageImpl* storage) : own_(StoragePointer::reclaim_copy(storage)) {}

  const c10::StorageImpl* address() const { return own_._unsafe_get_target(); }
  bool is(const c10::StorageImpl* living) const { return address() == living; }
  bool expired() const { return own_.expired(); }
  StoragePointer lock() const { return own_.lock(); }
  void reset() { own_.reset(); }

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> own_;
};

// Up to PyTorch 2.9 that kind also keeps a dead storage's Python object, and to use that corrupts the heap.
class PythonWeakStorage {
 public:
  explicit PythonWeakStorage(c10::StorageImpl* storage) : address_(storage) {
    const bool collects = PyGC_Disable();  // callers let no Python run
    const auto resumes = c10::make_scope_exit([&] { collects&& PyGC_Enable(); });
    const py::object own = owned(torch::createPyObject(c10::Storage(StoragePointer::reclaim_copy(storage))));
    reference_ = owned(PyWeakref_NewRef(own.ptr(), nullptr));
  }

  const c10::StorageImpl* address() const { return address_; }
  bool is(const c10::StorageImpl* living) const { return address_ == living && !expired(); }
  bool expired() const {
    return !reference_ || reinterpret_cast<PyWeakReference*>(reference_.ptr())->wr_object == Py_None;
  }
  StoragePointer lock() const {
    return StoragePointer::reclaim(expired() ? nullptr : c10::raw::weak_intrusive_ptr::lock(address_));
  }
  void reset() { reference_ = py::object(), address_ = nullptr; }

 private:
  c10::StorageImpl* address_;
  py::object reference_;
};

template <class Storage, class = void>
constexpr bool kIsHeldByItsObject = false;

template <class Storage>
constexpr bool kIsHeldByItsObject<Storage, std::void_t<decltype(&Storage::incref_pyobject)>> = true;

using WeakStorage = std::conditional_t<kIsHeldByItsObject<c10::StorageImpl>, CountedWeakStorage, PythonWeakStorage>;

}  // namespace opscope

// The session's lock, which the tap needs only if another thread holds it, or once it lets Python run.
#pragma once

#include "objects.h"

namespace opscope {

class SessionLock {
 public:
  explicit SessionLock(py::object lock)
      : lock_(lock), acquire_(lock.attr("acquire")), release_(lock.attr("release")), owner_(find_owner(lock)) {}

  // Until `take`, the interpreter lock keeps other threads out. So nothing before that may call Python, or make an
  // object that the garbage collector tracks.
  class Hold {
   public:
    explicit Hold(const SessionLock& lock) : lock_(lock) {
      if (!lock.owner_ || word(lock.lock_, lock.owner_)) take();
    }
    Hold(const Hold&) = delete;
    ~Hold() {
      if (!is_taken_) return;
      const py::error_scope pending;
      Py_XDECREF(PyObject_CallNoArgs(lock_.release_.ptr()));
    }

    void take() {
      if (!is_taken_) lock_.acquire_(), is_taken_ = true;
    }

   private:
    const SessionLock& lock_;
    bool is_taken_ = false;
  };

 private:
  static uintptr_t word(py::handle lock, size_t index) { return reinterpret_cast<const uintptr_t*>(lock.ptr())[index]; }

  // Which word of such a lock has the thread that holds it, and is otherwise zero. Zero if none has.
  static size_t find_owner(py::handle lock) {
    const py::object trial = py::type::of(lock)();
    const size_t count = Py_TYPE(trial.ptr())->tp_basicsize / sizeof(uintptr_t);
    size_t index = 1;
    trial.attr("acquire")();
    while (index < count && word(trial, index) != PyThread_get_thread_ident()) ++index;
    trial.attr("release")();
    return index < count && !word(trial, index) ? index : 0;
  }

  const py::object lock_, acquire_, release_;
  const size_t owner_;
};

using Hold = SessionLock::Hold;

}  // namespace opscope

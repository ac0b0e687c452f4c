// The dispatcher's fallback, and what tracing and taping share: knowing the op, finding the stack, and handing over.
//
// The interpreter lock guards all state here. Any call into Python may let another thread in, so no iterator or
// reference into a table is kept across one.
#pragma once

#include "calls.h"
#include "stacks.h"

namespace opscope {

// One Python stack, known by the digest of its frames' instructions.
struct Position {
  Digest digest;
  py::handle stack;             // null if the op is not the program's, and None if Python has to find it each time
  const void* anchors[2] = {};  // after which the program has not gone round its loop if it is found here
};

class Tap {
 public:
  explicit Tap(const py::object& link)
      : link_(link),
        session_(link.attr("session")),
        steps_(link.attr("session").attr("steps")),
        backups_(link.attr("backups")),
        locals_(link.attr("locals")),
        dispatch_(link.attr("dispatch")),
        visit_(link.attr("visit")),
        at_risk_(link.attr("backups").attr("at_risk")),
        outside_(link.attr("outside")) {}
  virtual ~Tap() = default;

  static inline std::shared_ptr<Tap>& attached = *new std::shared_ptr<Tap>;  // never destroyed, as Python may be gone
  static inline std::atomic<bool> is_attached{false};
  static inline std::atomic<uint64_t> ops_removed{0};

  void receive(Call& call) {
    if (kKey > DispatchKey::Python && call.keys.has(DispatchKey::Python)) return lend_mode(call);
    Position position;
    const bool is_known = attempt(call, [&] {
      call.keep_arguments(describe(call.handle));
      if (call.op->is_recorded) position = locate();
      return true;
    });
    if (!is_known || !position.stack) return call.run();
    const bool may_assert = call.op->asserts_indices && !call.arguments[0].toTensor().is_cpu();
    if (!call.op->is_ordinary || may_assert || position.stack.is_none() || !take(call, position)) hand_over(call);
    if (call.stand_in.defined() && is_plain(call.stand_in)) stood_for(call.stand_in, call.results()[0].toTensor());
  }

  // The present one, or None. It spares Python a walk.
  py::object stack() {
    const py::handle found = locate().stack;
    return py::reinterpret_borrow<py::object>(found ? found : Py_None);
  }

 protected:
  // Runs and records the call, or returns false before it has run.
  virtual bool take(Call& call, Position& position) = 0;

  // What Python has noted of `stand_in` holds for `result`.
  virtual void stood_for(const at::Tensor& stand_in, const at::Tensor& result) = 0;

  // A failure of ours is told to Python, and gives false.
  template <class Work>
  bool attempt(const Call& call, Work work) {
    py::object failure;
    try {
      return work();
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      failure = error.value();
      if (error.trace()) PyException_SetTraceback(failure.ptr(), error.trace().ptr());
    } catch (const std::exception& error) {
      failure = py::handle(PyExc_RuntimeError)(error.what());
    }
    opscope::call(link_.attr("failed"), call.handle.operator_name().name, failure);
    return false;
  }

  // This thread's side of one of the link's `locals`.
  Fields local(size_t which) {
    thread_local struct {
      uint64_t tap = 0, thread = 0;
      PyObject* dicts[3];
    } cache;
    const uint64_t thread = PyThreadState_Get()->id;
    if (cache.tap != serial_ || cache.thread != thread) {
      // Each local keeps its dict for as long as the thread's state lives.
      for (size_t at = 0; at < locals_.size(); ++at) cache.dicts[at] = get(locals_[at], NAME("__dict__")).ptr();
      cache.tap = serial_, cache.thread = thread;
    }
    return {cache.dicts[which]};
  }

  Fields thread() { return local(0); }

  py::handle scope() {
    const py::handle own = thread()[NAME("scope")];
    return own.is_none() ? py::handle(outside_) : own;
  }

  // Tells the steps where the program is, unless that is known to change nothing.
  void visit(Position& position) {
    const py::handle anchor = steps_[NAME("anchor")];
    if (anchor.is_none()) return;
    const void* stack = PyTuple_GET_ITEM(anchor.ptr(), 0);
    if (stack == position.anchors[0] || stack == position.anchors[1]) return;
    if (!is_true(opscope::call(visit_, position.stack))) return;
    position.anchors[1] = std::exchange(position.anchors[0], stack);
    positions_[position.digest] = position;
  }

  // Whether a stop might have to put back one of these, which are about to be written.
  bool may_need_backups(c10::ArrayRef<const at::Tensor*> written) {
    if (written.empty() || !backups_.holds(NAME("is_on"))) return false;
    const py::object state = at_risk();
    return std::any_of(written.begin(), written.end(), [&](const at::Tensor* tensor) {
      if (!holds_floats(*tensor)) return false;
      if (state.is_none() || is_leaf(*tensor)) return true;
      return PySet_Contains(state.ptr(), owned(PyLong_FromVoidPtr(storage_of(*tensor))).ptr()) != 0;
    });
  }

  const py::object link_;
  const OwnedSlots session_, steps_, backups_;

 private:
  // The answer holds for all the ops of a backward pass that are in no update.
  py::object at_risk() {
    const int pass = torch::autograd::get_current_graph_task_id();
    if (pass < 0 || !scope().is(outside_)) return opscope::call(at_risk_);
    if (pass != risky_pass_ || in_risky_pass_.is_none()) in_risky_pass_ = opscope::call(at_risk_), risky_pass_ = pass;
    return in_risky_pass_;
  }

  const Op& describe(const c10::OperatorHandle& handle) {
    if (ops_removed_ != ops_removed) {  // and another may have its address
      ops_removed_ = ops_removed;
      ops_.clear();
    }
    const c10::FunctionSchema& schema = handle.schema();
    if (const auto known = ops_.find(&schema); known != ops_.end()) return *known->second;
    Op op(schema, opscope::call(link_.attr("handling"), schema.name(), schema.overload_name()));
    return *(ops_[&schema] = &all_ops_.emplace_back(std::move(op)));
  }

  Position locate() {
    const std::optional<Prefix> own = present_stack();
    if (!own) return {{}, Py_None};
    auto with_caller = [&] {
      Digest digest = own->digest;
      return digest.add(reinterpret_cast<uintptr_t>(thread()[NAME("caller")].ptr())), digest;
    };
    if (const auto known = positions_.find(with_caller()); known != positions_.end()) return known->second;
    const py::object stack = opscope::call(link_.attr("stack_here"));
    if (stack.is_none()) return {};
    const Digest digest = with_caller();  // which by now is a stack, and no longer a frame whose address may be reused
    return positions_[digest] = {digest, stack};
  }

  // Python does all the rest. It runs the op through us, so that the dispatcher is as it would be without opscope.
  void hand_over(Call& call) {
    struct Pending {
      Call* call;
      const DispatchState* outside;
      std::exception_ptr error;
    };
    const DispatchState outside;
    const auto pending = std::make_shared<Pending>(Pending{&call, &outside, nullptr});
    py::object run, types;
    std::pair<py::tuple, py::dict> arguments;
    const bool can_ask = attempt(call, [&] {
      arguments = call.python_arguments();
      types = subclasses_in(call);
      run = runner([pending] {
        Call* own = std::exchange(pending->call, nullptr);
        TORCH_CHECK(own, "an op can run only once");
        try {
          const DispatchState inside;
          pending->outside->restore();
          own->run();
        } catch (const std::exception&) {
          pending->error = std::current_exception();
          throw;
        }
        return own->python_result();
      });
      return true;
    });
    if (!can_ask) return call.run();
    try {
      const py::object result = opscope::call(dispatch_, call.op->func, types, arguments.first, arguments.second, run);
      if (std::exchange(pending->call, nullptr)) result.ptr() == Py_NotImplemented ? call.run() : call.drop();
    } catch (py::error_already_set& error) {
      pending->call = nullptr;
      if (pending->error && error.matches(PyExc_Exception)) std::rethrow_exception(pending->error);
      throw;
    }
  }

  // A Python function. It is made for each call, and pybind11's take several times as long to make.
  static py::object runner(std::function<py::object()> work) {
    using Work = std::function<py::object()>;
    static PyMethodDef definition{
        "run",
        [](PyObject* capsule, PyObject*) -> PyObject* {
          try {
            return (*static_cast<Work*>(PyCapsule_GetPointer(capsule, nullptr)))().release().ptr();
          } catch (py::error_already_set& error) {
            error.restore();
          } catch (const std::exception& error) {
            PyErr_SetString(PyExc_RuntimeError, "the op failed");  // its own error is raised in the end
          }
          return nullptr;
        },
        METH_NOARGS, nullptr};
    auto destroy = [](PyObject* capsule) { delete static_cast<Work*>(PyCapsule_GetPointer(capsule, nullptr)); };
    return owned(PyCFunction_New(&definition, owned(PyCapsule_New(new Work(std::move(work)), nullptr, destroy)).ptr()));
  }

  static py::object subclasses_in(const Call& call) {
    py::list types;
    for (const IValue& argument : call.arguments) {
      each_tensor(argument, [&](const at::Tensor& tensor, int) {
        if (tensor.key_set().has(DispatchKey::Python)) types.append(py::type::of(wrapped(tensor)));
        return true;
      });
    }
    return std::move(types);
  }

  // A mode or a subclass comes next, and will turn our key off. Our own mode then sees the ops that it runs.
  void lend_mode(Call& call) {
    const py::object take_back = link_.attr("lend_mode")();  // which changes the thread's keys for good
    try {
      call.run();
    } catch (const std::exception&) {
      py::error_scope pending;
      take_back();
      throw;
    }
    take_back();
  }

  static inline uint64_t count_ = 0;
  const uint64_t serial_ = ++count_;
  const py::tuple locals_;
  const py::object dispatch_, visit_, at_risk_, outside_;
  int risky_pass_ = -1;
  py::object in_risky_pass_;
  uint64_t ops_removed_ = 0;
  std::deque<Op> all_ops_;
  ska::flat_hash_map<const void*, const Op*> ops_;
  ska::flat_hash_map<Digest, Position, Digest::Hash> positions_;
};

// torch.compile guards on the keys that a thread includes. To exclude one that no tensor has changes none of them.
// It lies below Python's key, since a mode or a subclass runs with all those above excluded.
constexpr DispatchKey kPaused = DispatchKey::Metal;
static_assert(kPaused < DispatchKey::Python);

inline void fallback(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner_ops_pass(kKey);
  if (!Tap::is_attached || c10::impl::tls_is_dispatch_key_excluded(kPaused) || !Py_IsInitialized()) {
    return handle.redispatchBoxed(keys & kBelowKey, stack);
  }
  const WithInterpreter interpreter;
  const std::shared_ptr<Tap> tap = Tap::attached;
  try {
    Call call(handle, keys & kBelowKey, *stack);
    tap ? tap->receive(call) : call.run();
  } catch (py::error_already_set& error) {
    error.restore();
    python_error carried;  // the kind that the autograd engine takes to another thread
    carried.persist();
    throw std::move(carried);
  }
}

inline bool is_on() {
  return c10::impl::tls_is_dispatch_key_included(kKey) && !c10::impl::tls_is_dispatch_key_excluded(kPaused);
}

inline void turn(bool on, bool keeps_key) {
  c10::impl::tls_set_dispatch_key_included(kKey, on || keeps_key);
  c10::impl::tls_set_dispatch_key_excluded(kPaused, !on && keeps_key);
}

// `private.unobserved`, at a tenth of its cost. A step enters it several times.
class Unobserved {
 public:
  void enter() {
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    added_ = kHidden - keys.excluded_, keys.excluded_ = keys.excluded_ | kHidden;
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    torch_function_ = at::impl::PythonTorchFunctionTLS::get_disabled_state(), had_grad_ = c10::GradMode::is_enabled();
    at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
    c10::GradMode::set_enabled(false);
    is_entered_ = true;
  }

  void leave() {
    if (!std::exchange(is_entered_, false)) return;
    c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ = keys.excluded_ - added_;
    c10::impl::_force_tls_local_dispatch_key_set(keys);
    at::impl::PythonTorchFunctionTLS::set_disabled_state(torch_function_);
    if (had_grad_) c10::GradMode::set_enabled(true);
  }

  // Python 3.14 can run a signal's handler between `__enter__` and its block, and then never calls `__exit__`.
  ~Unobserved() {
    if (thread_ == PyThread_get_thread_ident()) leave();
  }

 private:
  static constexpr DispatchKeySet kHidden{kKey,
                                          DispatchKey::Python,
                                          DispatchKey::PythonTLSSnapshot,
                                          DispatchKey::PreDispatch,
                                          DispatchKey::FuncTorchDynamicLayerFrontMode,
                                          DispatchKey::FuncTorchDynamicLayerBackMode};
  const unsigned long thread_ = PyThread_get_thread_ident();
  DispatchKeySet added_;
  at::impl::TorchFunctionDisabledState torch_function_;
  bool had_grad_ = false, is_entered_ = false;
};

// Once for the process. It has no effect on a thread that has not turned it on.
inline void register_fallback() {
  struct Listener : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle&) override {}
    void onOperatorDeregistered(const c10::OperatorHandle&) override { ++Tap::ops_removed; }
  };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  TORCH_CHECK(!dispatcher.hasBackendFallbackForDispatchKey(kKey), "its dispatch key is in use");
  auto kernel = c10::KernelFunction::makeFromBoxedFunction<&fallback>();
  new c10::RegistrationHandleRAII(dispatcher.registerFallback(kKey, std::move(kernel), "opscope"));
  new c10::RegistrationHandleRAII(dispatcher.addRegistrationListener(std::make_unique<Listener>()));
}

}  // namespace opscope

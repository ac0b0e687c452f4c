// What Python sees of the native tap. It is all one unit, since each further one would read PyTorch's headers again.

#include "module_calls.h"
#include "taping.h"
#include "tracing.h"
#include "views.h"

namespace opscope {

// Tensors and storages are taken as plain objects, so that it does not matter whose pybind11 PyTorch was built with.
using Object = py::handle;

static void attach(std::shared_ptr<Tap> tap) {
  Tap::is_attached = tap != nullptr;
  std::swap(Tap::attached, tap);
}

static void bind_memories(py::module_& module) {
  py::class_<Memory, std::shared_ptr<Memory>>(module, "Memory", py::module_local())
      .def_readonly("writer", &Memory::writer)
      .def_readwrite("holds_floats", &Memory::holds_floats)
      .def_readwrite("is_foreign", &Memory::is_foreign)
      .def_readwrite("is_pythons", &Memory::is_pythons)
      .def("written", &Memory::written);
  py::class_<Memories, std::shared_ptr<Memories>>(module, "Memories", py::module_local())
      .def(py::init<>())
      .def("find", [](Memories& own, uintptr_t storage) { return own.share(storage_at(storage)); })
      .def("add", [](Memories& own, uintptr_t storage, int64_t seq,
                     bool floats) { return own.add(storage_at(storage), seq, floats); })
      .def("add_view",
           [](Memories& own, Memory& memory, Object view, int64_t seq) { own.add_view(memory, unwrapped(view), seq); })
      .def("view", [](Memories& own, Memory& memory, Object tensor) { return own.view(memory, unwrapped(tensor)); })
      .def("clear", &Memories::clear);
}

static void bind_journal(py::module_& module) {
  auto dtype_of = [](Object dtype) {
    TORCH_CHECK(THPDtype_Check(dtype.ptr()), "expected a dtype");
    return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
  };
  py::class_<Journal, std::shared_ptr<Journal>>(module, "Journal", py::module_local())
      .def_readonly("has_read_with_gradients", &Journal::has_read_with_gradients)
      .def_readonly("running", &Journal::running)
      .def("use",
           [](Journal& own, Object tensor) { return is_plain(unwrapped(tensor)) ? own.use(unwrapped(tensor)) : -1; })
      .def("find",
           [](Journal& own, Object tensor) { return is_plain(unwrapped(tensor)) ? own.find(unwrapped(tensor)) : -1; })
      .def("produced",
           [](Journal& own, Object tensor, int maker) {
             return is_plain(unwrapped(tensor)) ? own.produced(unwrapped(tensor), maker) : -1;
           })
      .def("find_block", [](Journal& own, uintptr_t storage) { return own.find_block(storage_at(storage)); })
      .def("block_of", [=](Journal& own, uintptr_t storage, Object dtype,
                           int maker) { return own.block_of(storage_at(storage), dtype_of(dtype), maker); })
      .def("forget", [](Journal& own, Object tensor) { own.forget(unwrapped(tensor)); })
      .def("count_own_bytes", [](Journal& own) { return own.count_own_bytes(); })
      .def("suspects",
           [](Journal& own, Object left_out, size_t largest) {
             return own.live_values(left_out, largest, [](const at::Tensor& whole) {
               return !(can_scan(whole) && scanned<Range>(whole).is_finite());
             });
           })
      .def("numbered", &Journal::numbered)
      .def("describe_slot", &Journal::describe_slot)
      .def("describe_block", &Journal::describe_block)
      .def("describe_entry", &Journal::describe_entry)
      .def("contents", &Journal::contents)
      .def("mirrored", &Journal::mirrored)
      .def("allocated", &Journal::allocated)
      .def("take_closed", &Journal::take_closed)
      .def("leaves", &Journal::leaves)
      .def("leaf_count", &Journal::leaf_count)
      .def("leaves_with_gradients", &Journal::leaves_with_gradients)
      .def("differentiated", &Journal::differentiated)
      .def("gradients_of", &Journal::gradients_of)
      .def("differentiable", &Journal::differentiable);
}

}  // namespace opscope

PYBIND11_MODULE(opscope_tap, module) {
  using namespace opscope;
  bind_memories(module);
  bind_backlog(module);
  bind_journal(module);
  py::class_<TapingTap, std::shared_ptr<TapingTap>>(module, "TapingTap", py::module_local())
      .def("begin_journal", &TapingTap::begin_journal);
  py::class_<Unobserved>(module, "Unobserved", py::module_local())
      .def(py::init<>())
      .def("__enter__", &Unobserved::enter)
      .def("__exit__", [](Unobserved& own, Object, Object, Object) { own.leave(); });
  module.def("trace", [](py::object link, std::shared_ptr<Memories> memories) {
    attach(std::make_shared<TracingTap>(link, std::move(memories)));
  });
  module.def("tape", [](py::object link) {
    const auto tap = std::make_shared<TapingTap>(link);
    attach(tap);
    return tap;
  });
  module.def("stack", [] { return Tap::attached ? std::shared_ptr(Tap::attached)->stack() : py::none(); });
  module.def("detach", [] { attach(nullptr); });
  module.def("register_kernels", [] { register_fallback(), register_views(); });
  module.def("pass_views", [](bool passes) { return std::exchange(passes_views, passes); });
  module.def("quick_call", &ModuleCall::make_quick);
  module.def("module_call", &ModuleCall::make);
  module.def("is_on", &is_on);
  module.def("turn", &turn);
  module.def("summary_of", &summary_of);
  module.def("range_of", &range_of);
  module.def("is_running", &is_running);
}

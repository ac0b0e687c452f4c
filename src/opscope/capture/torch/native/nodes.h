// Ties autograd's nodes to the ops that made them, in the tables of `locator.py`. It has only the usual cases.
#pragma once

#include "calls.h"
#include "lock.h"
#include "memories.h"

namespace opscope {

class Nodes {
 public:
  explicit Nodes(const py::object& link)
      : tables_(link.attr("locator").attr("node_tables")),
        behind_(link.attr("behind")),
        claim_(link.attr("locator").attr("claim_nodes")),
        remembered_(as_integer(link.attr("nodes_remembered"))) {}

  // The forward op of the running node, or else the scope to name its ops in.
  py::object behind(torch::autograd::Node& node, const Memories& memories) {
    const uint64_t number = node.sequence_nr();
    if (number == UINT64_MAX) {
      if (auto* last = dynamic_cast<torch::autograd::AccumulateGrad*>(&node)) return scope_of(last->variable, memories);
    }
    if (PyObject_Length(tables_.ptr()) == 1) {
      const py::object table = owned(PySequence_GetItem(tables_.ptr(), 0));
      PyObject* site = PyDict_GetItemWithError(Slots{table}[NAME("sites")].ptr(), py::int_(number).ptr());
      if (site) return py::reinterpret_borrow<py::object>(site);
    }
    return call(behind_);
  }

  // Credits to an op the nodes that its thread has made since the last one, which are those below `end`.
  void claim(Hold& hold, py::handle table, const Call& own, c10::ArrayRef<const at::Tensor*> written, py::handle site,
             int64_t end, py::handle op_count) {
    if (!table.is_none()) {
      const int64_t first = as_integer(Slots{table}[NAME("next_number")]);
      if (end <= first && (written.empty() || Slots{table}[NAME("last_claim")].is_none())) return;
      const py::handle sites = Slots{table}[NAME("sites")];
      const bool has_view = std::any_of(written.begin(), written.end(), [](auto* tensor) { return tensor->is_view(); });
      if (end > first && PyDict_Size(sites.ptr()) > 0 && !has_view && Slots{table}[NAME("wrote_to_view")].is_none()) {
        if (own.op->is_clone) hold.take();
        for (int64_t number = first; number < end; ++number) add(sites, number, site);
        Slots{table}.set(NAME("next_number"), py::int_(end));
        Slots{table}.set(NAME("used_at"), py::reinterpret_borrow<py::object>(op_count));
        Slots{table}.set(NAME("last_claim"),
                         own.op->is_clone ? py::object(py::make_tuple(std::max(first, end - 2), site)) : py::none());
        return;
      }
    }
    hold.take();
    py::list given, targets;
    for (size_t at = 0; at < own.arguments.size(); ++at) {
      if (own.role(at) == Role::kIgnored) continue;
      each_tensor(own.arguments[at], [&](const at::Tensor& tensor, int) {
        if (!is_number(tensor)) given.append(wrapped(tensor));
        return true;
      });
    }
    for (const at::Tensor* tensor : written) targets.append(wrapped(*tensor));
    call(claim_, own.op->described, site, py::int_(end), given, targets);
  }

 private:
  // It is kept with the storage, since `swap_tensors` refuses a tensor that is weakly referred to.
  py::object scope_of(const at::Tensor& leaf, const Memories& memories) {
    const std::shared_ptr<Memory> memory = is_plain(leaf) ? memories.share(storage_of(leaf)) : nullptr;
    if (memory && memory->parameter == leaf.unsafeGetTensorImpl()) return memory->gradient_scope;
    const py::object scope = call(behind_);
    if (memory && !py::getattr(scope, "module", py::none()).is_none()) {
      memory->parameter = leaf.unsafeGetTensorImpl(), memory->gradient_scope = scope;
    }
    return scope;
  }

  void add(py::handle sites, int64_t number, py::handle site) {
    checked(PyDict_SetItem(sites.ptr(), py::int_(number).ptr(), site.ptr()));
    if (number >= remembered_ && PyDict_DelItem(sites.ptr(), py::int_(number - remembered_).ptr()) < 0) PyErr_Clear();
  }

  const py::object tables_, behind_, claim_;
  const int64_t remembered_;
};

}  // namespace opscope

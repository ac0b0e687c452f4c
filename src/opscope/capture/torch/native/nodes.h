// Ties autograd's nodes to the ops that made them, in the tables of `locator.py`. It has only the usual cases.
#pragma once

#include "calls.h"

namespace opscope {

class Nodes {
 public:
  explicit Nodes(const py::object& link)
      : tables_(link.attr("locator").attr("node_tables")),
        behind_(link.attr("behind")),
        claim_(link.attr("locator").attr("claim_nodes")),
        remembered_(as_integer(link.attr("nodes_remembered"))),
        next_number_(link.attr("Nodes"), "next_number"),
        sites_(link.attr("Nodes"), "sites"),
        wrote_to_view_(link.attr("Nodes"), "wrote_to_view"),
        last_claim_(link.attr("Nodes"), "last_claim"),
        used_at_(link.attr("Nodes"), "used_at") {}

  // The forward op of the running node, or else the scope to name its ops in.
  py::object behind(uint64_t number) {
    if (PyObject_Length(tables_.ptr()) == 1) {
      const py::object table = owned(PySequence_GetItem(tables_.ptr(), 0));
      PyObject* site = PyDict_GetItemWithError(sites_.of(table).ptr(), py::int_(number).ptr());
      if (site) return py::reinterpret_borrow<py::object>(site);
    }
    return call(behind_);
  }

  // Credits to an op the nodes that its thread has made since the last one, which are those below `end`.
  void claim(py::handle table, const Call& own, c10::ArrayRef<const at::Tensor*> written, py::handle site, int64_t end,
             py::handle op_count) {
    if (!table.is_none()) {
      const int64_t first = as_integer(next_number_.of(table));
      if (end <= first && (written.empty() || last_claim_.of(table).is_none())) return;
      const py::handle sites = sites_.of(table);
      const bool has_view = std::any_of(written.begin(), written.end(), [](auto* tensor) { return tensor->is_view(); });
      if (end > first && PyDict_Size(sites.ptr()) > 0 && !has_view && wrote_to_view_.of(table).is_none()) {
        for (int64_t number = first; number < end; ++number) add(sites, number, site);
        next_number_.set(table, py::int_(end));
        used_at_.set(table, py::reinterpret_borrow<py::object>(op_count));
        last_claim_.set(table,
                        own.op->is_clone ? py::object(py::make_tuple(std::max(first, end - 2), site)) : py::none());
        return;
      }
    }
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
  void add(py::handle sites, int64_t number, py::handle site) {
    checked(PyDict_SetItem(sites.ptr(), py::int_(number).ptr(), site.ptr()));
    if (number >= remembered_ && PyDict_DelItem(sites.ptr(), py::int_(number - remembered_).ptr()) < 0) PyErr_Clear();
  }

  const py::object tables_, behind_, claim_;
  const int64_t remembered_;
  const Member next_number_, sites_, wrote_to_view_, last_claim_, used_at_;
};

}  // namespace opscope

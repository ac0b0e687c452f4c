// An op, and one call of it on its way through the dispatcher.
#pragma once

#include "tensors.h"

namespace opscope {

// Below autograd, and unused so far. It lies just above Python's key in older releases, and just below it in newer.
constexpr DispatchKey kKey = DispatchKey::Fake;
constexpr DispatchKeySet kBelowKey(DispatchKeySet::FULL_AFTER, kKey);

// In the order of `ops.Role`.
enum class Role : uint8_t { kRead = 1, kUpdated, kOverwritten, kAttribute, kIgnored };

// What `Handling` in `links.py` says of it.
struct Op {
  Op(const c10::FunctionSchema& own_schema, const py::object& handling) : schema(own_schema) {
    auto flag = [&](const char* name) { return is_true(handling.attr(name)); };
    auto position = [&](const char* name) { return static_cast<int>(as_integer(handling.attr(name))); };
    argument_count = schema.arguments().size(), result_count = schema.returns().size();
    func = handling.attr("func"), described = handling.attr("op");
    for (const py::handle role : handling.attr("roles")) roles.push_back(static_cast<Role>(as_integer(role)));
    for (const py::handle at : handling.attr("undeclared")) undeclared.push_back(as_integer(at));
    training_flag = position("training_flag"), dropout = position("dropout");
    is_recorded = flag("is_recorded"), is_ordinary = flag("is_ordinary"), is_view = flag("is_view");
    by_index = flag("by_index"), overwrites = flag("overwrites"), allocates = flag("allocates");
    enters = flag("enters"), is_copy = flag("is_copy"), is_clone = flag("is_clone"), draws = flag("draws"),
    masks = flag("masks");
    picks = flag("picks"), tests = flag("tests"), compares = flag("compares"), reads_out = flag("reads_out");
    may_be_subclassed = flag("may_be_subclassed");
    indexes = flag("indexes"), asserts_indices = flag("asserts_indices");
    TORCH_CHECK(!is_ordinary || roles.size() == schema.arguments().size(), "the schema of ", schema.name(),
                " has changed");
  }

  c10::FunctionSchema schema;
  py::object func, described;
  int argument_count, result_count, training_flag, dropout;
  c10::SmallVector<Role, 16> roles;
  c10::SmallVector<uint8_t, 2> undeclared;
  bool is_recorded, is_ordinary, is_view, by_index, overwrites, allocates, enters, is_copy, is_clone;
  bool draws, masks, picks, tests, compares, reads_out, may_be_subclassed, indexes, asserts_indices;
};

// As a dispatch mode would be given it.
inline py::object as_python(const c10::Argument& argument, const IValue& value) {
  if (value.isInt()) {
    c10::TypePtr type = argument.real_type();
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::ScalarTypeType::Kind) return wrapped(value.toScalarType());
    if (type->kind() == c10::LayoutType::Kind) {
      return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
    }
    if (type->kind() == c10::MemoryFormatType::Kind) {
      return py::reinterpret_borrow<py::object>(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    }
  }
  return torch::jit::toPyObject(value);
}

inline bool is_default(const c10::Argument& argument, const IValue& value) {
  const auto& fallback = argument.default_value();
  if (!fallback) return false;
  if (value.isTensor()) return fallback->isNone() && !value.toTensor().defined();
  return !value.isTensorList() && *fallback == value;
}

// The `args` and `kwargs` of a call, without the defaults. `convert` gives the argument at a position.
template <class IsDefault, class Convert>
std::pair<py::tuple, py::dict> split_arguments(const c10::FunctionSchema& schema, IsDefault is_default,
                                               Convert convert) {
  const auto& arguments = schema.arguments();
  size_t positional = 0;
  while (positional < arguments.size() && !arguments[positional].kwarg_only()) ++positional;
  size_t given = positional;
  while (given && is_default(given - 1)) --given;
  std::pair<py::tuple, py::dict> split{py::tuple(given), py::dict()};
  for (size_t at = 0; at < given; ++at) split.first[at] = convert(at);
  for (size_t at = positional; at < arguments.size(); ++at) {
    if (!is_default(at)) split.second[arguments[at].name().c_str()] = convert(at);
  }
  return split;
}

// Calls `visit(tensor, index)` for a tensor, with -1, or for each in a list, until that returns false.
template <class Visit>
bool each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor()) return !value.toTensor().defined() || visit(value.toTensor(), -1);
  if (!value.isList()) return true;
  int index = 0;
  for (const IValue& item : value.toListRef()) {
    if (item.isTensor() ? item.toTensor().defined() && !visit(item.toTensor(), index) : item.isList()) return false;
    ++index;
  }
  return true;
}

class Call {
 public:
  Call(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack& stack)
      : handle(handle), keys(keys), stack_(stack) {}

  // The kernel may take the arguments off the stack, so they are kept.
  void keep_arguments(const Op& own) {
    op = &own;
    arguments.assign(stack_.end() - own.argument_count, stack_.end());
  }

  void run() {
    const WithoutInterpreter others_may_run(!(op && op->is_view));
    handle.redispatchBoxed(keys, &stack_);
  }

  // Python has run it in parts. Such an op returns nothing.
  void drop() { stack_.resize(stack_.size() - arguments.size()); }

  Role role(size_t position) const {
    const bool is_undeclared = std::count(op->undeclared.begin(), op->undeclared.end(), position);
    return is_undeclared && (op->training_flag < 0 || arguments[op->training_flag].toBool()) ? Role::kUpdated
                                                                                             : op->roles[position];
  }

  c10::ArrayRef<IValue> results() const { return torch::jit::last(stack_, op->result_count); }

  std::pair<py::tuple, py::dict> python_arguments() const {
    const auto& declared = op->schema.arguments();
    return split_arguments(
        op->schema, [&](size_t at) { return is_default(declared[at], arguments[at]); },
        [&](size_t at) { return as_python(declared[at], arguments[at]); });
  }

  py::object python_result() {
    const c10::ArrayRef<IValue> values = results();
    if (op->may_be_subclassed && !values[0].toTensor().key_set().has(DispatchKey::Python)) {
      // PyTorch makes a `Parameter` of such a result, and refuses one that Python has already seen as a `Tensor`.
      const AsWithinMode inside;
      stand_in = values[0].toTensor().variable_data();
      return wrapped(stand_in);
    }
    py::tuple tuple(values.size());
    for (size_t at = 0; at < values.size(); ++at) tuple[at] = torch::jit::toPyObject(values[at]);
    return values.empty() ? py::object(py::none()) : values.size() == 1 ? py::object(tuple[0]) : py::object(tuple);
  }

  const c10::OperatorHandle& handle;
  const DispatchKeySet keys;
  const Op* op = nullptr;
  c10::SmallVector<IValue, 8> arguments;
  at::Tensor stand_in;  // what Python was shown in the place of the result

 private:
  torch::jit::Stack& stack_;
};

}  // namespace opscope

// The ordinary ops in the backlog. Python sees one only if it may have met a non-finite value: see `entries.py`.
#pragma once

#include "batches.h"
#include "lock.h"
#include "memories.h"
#include "rows.h"
#include "sites.h"

namespace opscope {

// What the backlog knows of an op.
struct Waiting {
  bool may_wait, is_repeatable;
  int padded_dimension;
};

// Of one call, while it runs.
struct Deferral {
  const Waiting* op = nullptr;  // null until the program has used a device
  bool is_due = false;
  bool is_urgent = false;  // the backlog should be drained after it
  c10::SmallVector<Holdings::Target, 2> targets;
};

inline py::object as_alias(const View& view) { return view.contents ? wrapped(view.alias()) : py::none(); }

// What each held before the op, or None.
inline py::list as_aliases(c10::ArrayRef<Holdings::Target> targets) {
  py::list found;
  for (const Holdings::Target& target : targets) found.append(as_alias(target.before));
  return found;
}

// `Run` is the tracing tap's. The session's lock is held for whatever changes the entries.
class Backlog {
 public:
  Backlog(const py::object& link, std::shared_ptr<Memories> memories, std::shared_ptr<Holdings> holdings)
      : memories_(std::move(memories)),
        holdings_(std::move(holdings)),
        link_(link),
        python_(link.attr("backlog")),
        writer_(link.attr("writer")),
        steps_(link.attr("steps")),
        clock_(link.attr("clock")),
        lock_(link.attr("writer").attr("lock")),
        parameter_(link.attr("Parameter")),
        most_ops_(as_integer(link.attr("most_ops"))),
        takes_cpu_(python_.holds(NAME("takes_cpu"))) {}

  size_t size() const { return entries_.size(); }

  // Decides whether the op belongs here. False if Python has to take it.
  template <class Run>
  bool may_take(const Call& call, Run& run) {
    Deferral& own = run.deferral;
    own.op = &waiting(*call.op);
    own.is_due = takes_cpu_ || count() || python_.holds(NAME("is_draining")) || any_operand(run, is_off_host);
    return !python_.holds(NAME("is_capturing")) && (own.op->may_wait || !own.is_due);
  }

  // The last thing before it runs. False if there is no room for a copy of what it overwrites.
  template <class Run>
  bool protect(Run& run, int64_t largest_precaution) {
    Deferral& own = run.deferral;
    for (const auto& operand : run.written) {
      const at::Tensor& target = *operand.tensor;
      const bool is_updated = operand.producer >= 0;
      const bool is_small = holds_floats(target) && static_cast<int64_t>(target.nbytes()) <= largest_precaution;
      if (!View::can_stand_for(target)) return false;
      own.targets.push_back({&target, is_updated, is_updated && is_small && run.place->is_forward});
    }
    if (own.targets.empty()) return true;
    Hold hold(lock_);
    hold.take();
    const AsWithinMode inside;
    return holdings_->keep(own.targets);
  }

  // Once it has run, and its outputs are listed. False if Python has to record it.
  template <class Run>
  bool accepts(const Call& call, Run& run) const {
    Deferral& own = run.deferral;
    own.is_due |= own.op->may_wait && run.outputs.size() == 1 && is_off_host(*run.outputs[0].tensor);
    if (!own.is_due) return true;
    auto can_hold = [](const at::Tensor& tensor, int) { return is_number(tensor) || View::can_stand_for(tensor); };
    for (const IValue& argument : call.arguments) {
      if (!each_tensor(argument, can_hold)) return false;
    }
    if (any_operand(run, [](const at::Tensor& tensor) { return tensor.is_cpu() && !tensor.storage().resizable(); })) {
      return false;  // NumPy may write to it at any time
    }
    return std::all_of(run.outputs.begin(), run.outputs.end(), [&](const auto& output) {
      const at::Tensor& tensor = *output.tensor;
      const bool may_not_have_arrived = tensor.is_cpu() && any_operand(run, is_off_host);
      return View::can_stand_for(tensor) && !tensor.is_neg() && !may_not_have_arrived;
    });
  }

  // Its rows are the last that were added.
  template <class Run>
  void add(const Call& call, Run& run, const Repeat& repeat, bool is_allowed) {
    Rows rows(writer_);
    const int64_t first = rows.next_seq() - std::max<size_t>(run.outputs.size(), 1);
    if (writer_[NAME("due_from")].is_none()) writer_.set(NAME("due_from"), py::int_(first));
    Entry entry{call.op, run.place, first, repeat.by_slot[0].site, moment(is_allowed), run.deferral.op};
    entry.arguments = arguments_.size(), entry.operands = operands_.size(), entry.outputs = outputs_.size();
    const bool can_run_again = add_operands(call, run) && entry.waiting->is_repeatable;
    for (size_t slot = 0; slot < run.outputs.size(); ++slot) {
      const at::Tensor& tensor = *run.outputs[slot].tensor;
      const Memory* memory = memories_->find(storage_of(tensor));
      Output& output = outputs_.emplace_back(hold(tensor, [] { return false; }), repeat.by_slot[slot].site);
      output.index = run.outputs[slot].index;
      output.is_view = !memory || memory->writer != first + static_cast<int64_t>(slot);
      if (run.outputs[slot].is_target) output.target = target_of(run, tensor, slot);
      if (slot == 1 && entry.waiting->padded_dimension >= 0 && tensor.dim()) {
        const int64_t length = call.arguments[0].toTensor().size(entry.waiting->padded_dimension);
        output.view.sizes.back() = std::min(output.view.sizes.back(), length);
      }
      output.is_due = !output.is_view && holds_floats(tensor) && c10::multiply_integers(output.view.sizes);
      if (!output.is_due) continue;
      output.view.contents->is_fragile = !can_run_again;
      rows.set_range(first + slot, nullptr);
    }
    entry.operands_end = operands_.size(), entry.outputs_end = outputs_.size();
    entries_.push_back(std::move(entry));
    const bool has_waited = call.op->reads_out && any_operand(run, is_off_host);
    run.deferral.is_urgent = has_waited || count() >= most_ops_ || holdings_->bytes > holdings_->limit;
  }

  void drain() const { opscope::call(link_.attr("backlog").attr("drain")); }

  // The rest is for a drain.

  py::list streams() const {
    py::list found;
    for (const c10::Stream& own : streams_) {
      found.append(py::make_tuple(own.id(), static_cast<int>(own.device_index()), static_cast<int>(own.device_type())));
    }
    return found;
  }

  // Completes the rows of its finite outputs. Gives both ends for each of Python's `others`, which it takes along.
  py::list measure(const py::list& others, int64_t room, int64_t largest_joined, int64_t row) {
    std::vector<Range> ranges(others.size());
    Batches batches(room, largest_joined, row);
    for (Output& output : outputs_) {
      if (output.is_due && output.view.fits()) batches.add(output.view.distinct(), output.range);
    }
    for (size_t at = 0; at < ranges.size(); ++at) batches.add(unwrapped(others[at]), ranges[at]);
    batches.fetch();
    Rows rows(writer_);
    for (const Entry& entry : entries_) {
      for (size_t at = entry.outputs; at < entry.outputs_end; ++at) {
        Output& output = outputs_[at];
        output.is_measured = output.is_due && !output.range.is_empty();
        if (output.is_measured && output.range.is_finite()) rows.set_range(entry.seq_of(at), &output.range);
      }
    }
    py::list ends;
    for (const Range& range : ranges) ends.append(py::make_tuple(range.low, range.high));
    return ends;
  }

  // Those that gave a non-finite output, or took a view of such a one or of a storage that Python found `spoiled`.
  py::list take_spoiled(const py::list& spoiled) {
    ska::flat_hash_set<const void*> storages;
    for (const py::handle own : spoiled) storages.insert(storage_at(as_integer(own)));
    std::vector<Entry*> found;
    for (Entry& entry : entries_) {
      bool is_spoiled = false;
      for (size_t at = entry.outputs; at < entry.outputs_end; ++at) {
        const Output& output = outputs_[at];
        if (output.is_measured && !output.range.is_finite()) storages.insert(output.view.origin()), is_spoiled = true;
        is_spoiled |= output.is_view && storages.count(output.view.origin());
      }
      if (is_spoiled) found.push_back(&entry);
    }
    py::list described;
    for (const Entry* entry : found) described.append(describe(*entry));
    for (Entry* entry : found) entry->is_taken = true;
    return described;
  }

  // The next before the event `end` that meets a taint or lacks a range, or None. Those that it passes are done with.
  py::object take_next(int64_t end) {
    while (next_ < entries_.size() && entries_[next_].first < end) {
      const Entry& entry = entries_[next_++];
      if (!entry.is_taken && !is_clean(entry)) return describe(entry);
    }
    return py::none();
  }

  void clear() {
    entries_.clear(), arguments_.clear(), operands_.clear(), outputs_.clear(), streams_.clear(), next_ = 0;
  }

 private:
  struct Operand {
    Operand(size_t position, int index, Role role) : position(position), index(index), role(role) {}

    int position, index;
    Role role;
    int64_t producer = -1;
    const void* identity = nullptr;  // the rules ask whether two operands are one tensor, as in `x == x`
    View view, before;
    py::object own;  // a number, or the program's tensor if it may name some state
  };

  struct Output {
    Output(View view, py::object site) : view(std::move(view)), site(std::move(site)) {}

    View view;
    py::object site;
    int index = -1, target = -1;  // that is a position among the op's written operands
    bool is_view = false, is_due = false, is_measured = false;
    Range range;
  };

  // Its parts lie in the backlog's tables, whose memory serves batch after batch.
  struct Entry {
    const Op* op;
    const Place* place;
    int64_t first;
    py::object site, moment;
    const Waiting* waiting;
    size_t arguments = 0, operands = 0, operands_end = 0, outputs = 0, outputs_end = 0;
    bool is_taken = false;

    int64_t seq_of(size_t output) const { return first + (output - outputs); }
  };

  static bool is_off_host(const at::Tensor& tensor) { return !tensor.is_cpu(); }

  static bool is_state(const at::Tensor& tensor, bool is_written) {
    return is_leaf(tensor) || (is_written && tensor.is_view() && is_leaf(at::Tensor(tensor._base())));
  }

  static py::object or_none(int64_t number) { return number < 0 ? py::object(py::none()) : py::int_(number); }

  template <class Run, class Test>
  static bool any_operand(const Run& run, Test test) {
    auto holds = [&](const auto& operand) { return test(*operand.tensor); };
    return std::any_of(run.read.begin(), run.read.end(), holds) ||
           std::any_of(run.written.begin(), run.written.end(), holds);
  }

  template <class Run>
  static int target_of(const Run& run, const at::Tensor& tensor, size_t likely) {
    if (likely < run.targets.size() && run.targets[likely]->is_same(tensor)) return likely;
    auto is_it = [&](const at::Tensor* target) { return target->is_same(tensor); };
    return std::find_if(run.targets.begin(), run.targets.end(), is_it) - run.targets.begin();
  }

  int64_t count() const { return entries_.size() + PyObject_Length(python_[NAME("entries")].ptr()); }

  const Waiting& waiting(const Op& op) {
    if (const auto known = waiting_.find(&op); known != waiting_.end()) return known->second;
    const py::tuple told = opscope::call(link_.attr("waiting"), op.described);
    const Waiting own{is_true(told[0]), is_true(told[1]), static_cast<int>(as_integer(told[2]))};
    return waiting_.emplace(&op, own).first->second;
  }

  // The clock is asked only when one of the things that it reads has changed.
  py::object moment(bool is_allowed) {
    const py::handle hands[] = {steps_[NAME("current")],   steps_[NAME("name_epoch")], steps_[NAME("backward_passes")],
                                steps_[NAME("has_begun")], clock_[NAME("scaling")],    is_allowed ? Py_True : Py_False};
    if (!std::equal(hands_.begin(), hands_.end(), hands, [](auto& old, auto& own) { return old.is(own); })) {
      moment_ = opscope::call(link_.attr("clock").attr("now"));
      for (size_t at = 0; at < hands_.size(); ++at) hands_[at] = py::reinterpret_borrow<py::object>(hands[at]);
    }
    return moment_;
  }

  template <class LivesOn>
  View hold(const at::Tensor& tensor, LivesOn lives_on) {
    if (const c10::Device device = tensor.device(); !device.is_cpu() && device != asked_) {
      asked_ = device;
      const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
      if (!std::count(streams_.begin(), streams_.end(), stream)) streams_.push_back(stream);
    }
    return View(holdings_->hold(tensor, lives_on), tensor);
  }

  // In the place of a tensor goes None, and in that of a list of them its length. False if an input is now gone.
  template <class Run>
  bool add_operands(const Call& call, Run& run) {
    size_t read = 0, written = 0;
    bool has_inputs = true;
    asked_ = at::kCPU;
    for (size_t at = 0; at < call.arguments.size(); ++at) {
      const IValue& value = call.arguments[at];
      const size_t before = operands_.size();
      each_tensor(value, [&](const at::Tensor& tensor, int index) {
        if (is_number(tensor) && index < 0) return true;
        Operand own(at, index, is_number(tensor) ? Role::kIgnored : call.role(at));
        own.identity = tensor.unsafeGetTensorImpl();
        if (is_number(tensor)) {
          own.own = torch::jit::toPyObject(tensor);
        } else if (own.role == Role::kIgnored || own.role == Role::kAttribute) {
          own.view = View(std::make_shared<Contents>(tensor.storage()), tensor);
        } else {
          own.view = hold(tensor, [&] { return is_parameter(tensor); });
          if (own.role != Role::kOverwritten) own.producer = run.read[read++].producer;
          if (own.role != Role::kRead && written < run.deferral.targets.size()) {
            own.before = run.deferral.targets[written++].before;
          }
          if (is_state(tensor, own.role != Role::kRead)) own.own = wrapped(tensor);
          has_inputs &= own.role != Role::kUpdated || own.before.contents;
        }
        operands_.push_back(std::move(own));
        return true;
      });
      const bool is_kept = operands_.size() == before;
      arguments_.push_back(is_kept ? value : value.isList() ? IValue(int64_t(value.toListRef().size())) : IValue());
    }
    return has_inputs;
  }

  bool is_parameter(const at::Tensor& tensor) const {
    if (tensor.requires_grad() && !is_leaf(tensor)) return false;
    return py::type::handle_of(wrapped(tensor)).is(parameter_);
  }

  bool is_clean(const Entry& entry) const {
    auto is_tainted = [&](const View& view) {
      const Memory* memory = memories_->find(view.origin());
      return memory && memory->is_pythons;
    };
    for (size_t at = entry.operands; at < entry.operands_end; ++at) {
      const Operand& own = operands_[at];
      if (own.role <= Role::kOverwritten && is_tainted(own.view)) return false;
    }
    for (size_t at = entry.outputs; at < entry.outputs_end; ++at) {
      const Output& own = outputs_[at];
      if ((own.is_due && !(own.is_measured && own.range.is_finite())) || is_tainted(own.view)) return false;
    }
    return true;
  }

  // The arguments of `NativeEntries._entry`.
  py::object describe(const Entry& entry) const {
    auto origin = [](const View& view) { return wrapped(flat(view.contents->origin, at::kByte, 0, 0)); };
    const auto& declared = entry.op->schema.arguments();
    const IValue* arguments = arguments_.data() + entry.arguments;
    std::vector<py::object> tensors(declared.size());
    std::unordered_map<const void*, py::object> aliases;
    py::list operands, outputs;
    for (size_t at = entry.operands; at < entry.operands_end; ++at) {
      const Operand& own = operands_[at];
      py::object& alias = aliases[own.identity];
      if (!alias) alias = own.view.contents ? as_alias(own.view) : own.own;
      py::object& argument = tensors[own.position];
      if (own.index < 0) {
        argument = alias;
      } else {
        if (!argument) argument = py::list(py::make_tuple(py::none()) * py::int_(arguments[own.position].toInt()));
        argument[py::int_(own.index)] = alias;
      }
      if (own.role > Role::kOverwritten) continue;
      operands.append(py::make_tuple(own.position, or_none(own.index), static_cast<int>(own.role),
                                     own.own ? own.own : alias, alias, as_alias(own.before), origin(own.view),
                                     or_none(own.producer)));
    }
    for (size_t at = entry.outputs; at < entry.outputs_end; ++at) {
      const Output& own = outputs_[at];
      const py::object ends = own.is_measured ? py::object(py::make_tuple(own.range.low, own.range.high)) : py::none();
      outputs.append(py::make_tuple(as_alias(own.view), origin(own.view), own.site, own.is_view, or_none(own.index),
                                    or_none(own.target), ends));
    }
    const auto [args, kwargs] = split_arguments(
        entry.op->schema, [&](size_t at) { return !tensors[at] && is_default(declared[at], arguments[at]); },
        [&](size_t at) { return tensors[at] ? tensors[at] : as_python(declared[at], arguments[at]); });
    return py::make_tuple(entry.op->described, entry.place->place, args, kwargs,
                          py::make_tuple(entry.first, entry.site), entry.moment, operands, outputs);
  }

  const std::shared_ptr<Memories> memories_;
  const std::shared_ptr<Holdings> holdings_;
  const py::object link_;
  const OwnedSlots python_, writer_, steps_, clock_;
  const SessionLock lock_;
  const py::object parameter_;
  const int64_t most_ops_;
  const bool takes_cpu_;
  std::unordered_map<const Op*, Waiting> waiting_;
  std::vector<Entry> entries_;
  std::vector<IValue> arguments_;
  std::vector<Operand> operands_;
  std::vector<Output> outputs_;
  std::vector<c10::Stream> streams_;
  c10::Device asked_ = at::kCPU;  // for its stream, by this op
  size_t next_ = 0;
  std::array<py::object, 6> hands_;
  py::object moment_;
};

inline void bind_backlog(py::module_& module) {
  py::class_<Holdings, std::shared_ptr<Holdings>>(module, "Holdings", py::module_local())
      .def(py::init<int64_t>())
      .def_readonly("bytes", &Holdings::bytes)
      .def_readwrite("limit", &Holdings::limit)
      .def("holds", [](Holdings& own, uintptr_t storage) { return own.holds(storage_at(storage)); })
      .def("is_fragile", [](Holdings& own, uintptr_t storage) { return own.is_fragile(storage_at(storage)); })
      .def("separate", [](Holdings& own, uintptr_t storage) { own.separate(storage_at(storage)); })
      .def("clear", &Holdings::clear)
      .def("hold",
           [](Holdings& own, py::handle alias, bool lives_on, bool is_fragile) {
             const auto contents = own.hold(unwrapped(alias), [&] { return lives_on; });
             contents->aliases.push_back(unwrapped(alias));
             contents->is_fragile |= is_fragile;
           })
      .def("keep", [](Holdings& own, const py::list& given) -> py::object {
        c10::SmallVector<Holdings::Target, 2> targets;
        for (const py::handle each : given) {
          const auto target = py::reinterpret_borrow<py::tuple>(each);
          targets.push_back({&unwrapped(target[0]), is_true(target[1]), is_true(target[2])});
        }
        return own.keep(targets) ? py::object(as_aliases(targets)) : py::none();
      });
  py::class_<Backlog, std::shared_ptr<Backlog>>(module, "Backlog", py::module_local())
      .def(py::init<const py::object&, std::shared_ptr<Memories>, std::shared_ptr<Holdings>>())
      .def("__len__", &Backlog::size)
      .def("streams", &Backlog::streams)
      .def("measure", &Backlog::measure)
      .def("take_spoiled", &Backlog::take_spoiled)
      .def("take_next", &Backlog::take_next)
      .def("clear", &Backlog::clear);
}

}  // namespace opscope

// Trace mode: records an op whose arguments and results are all finite.
//
// It writes the very rows that `recorder.py` would, and changes nothing before it is sure. So wherever it gives up,
// even after the op has run, the recorder can take over. A test holds the two to the same recording.
#pragma once

#include "backlog.h"
#include "memories.h"
#include "nodes.h"
#include "rows.h"
#include "sites.h"
#include "tap.h"

namespace opscope {

class TracingTap : public Tap {
 public:
  TracingTap(const py::object& link, std::shared_ptr<Memories> memories)
      : Tap(link),
        memories_(std::move(memories)),
        sites_(link),
        nodes_(link),
        writer_(link.attr("session").attr("writer")),
        backlog_(link.attr("backlog")),
        deferred_(link.attr("backlog").attr("native").attr("table").cast<std::shared_ptr<Backlog>>()),
        lock_(link.attr("session").attr("lock")),
        most_repeats_(as_integer(link.attr("most_repeats"))),
        largest_precaution_(as_integer(link.attr("largest_precaution"))),
        wants_statistics_(is_true(link.attr("wants_statistics"))),
        origin_(now() - as_integer(link.attr("session").attr("now")())) {}

 private:
  struct Operand {
    const at::Tensor* tensor;
    int index;  // within a list
    int64_t producer;
    bool is_returned = false;
  };

  struct Output {
    const at::Tensor* tensor;
    int index;
    bool is_target;
    Range range;
  };

  struct Run {
    Place* place = nullptr;
    c10::SmallVector<Operand, 6> read, written;
    c10::SmallVector<const at::Tensor*, 6> targets;  // the tensors of `written`
    c10::SmallVector<at::Tensor, 1> precautions;     // what each of them held, or undefined
    c10::SmallVector<Output, 3> outputs;
    Digest attributes;
    Deferral deferral;
    int64_t nodes = 0, started = 0, duration = 0;
  };

  static int64_t now() {
    using namespace std::chrono;
    return duration_cast<nanoseconds>(steady_clock::now().time_since_epoch()).count();
  }

  bool take(Call& call, Position& position) override {
    Run run;
    if (!attempt(call, [&] { return begin(call, position, run); })) return false;
    run.started = now();
    try {
      call.run();
    } catch (const std::exception&) {
      const py::error_scope pending;
      if (call.op->indexes) attempt(call, [&] { return tell_of_refusal(call, run), true; });
      throw;
    }
    run.duration = now() - run.started;
    attempt(call, [&] {
      if (!(measure(call, run) && record(call, run))) record_in_python(call, run);
      if (run.deferral.is_urgent) deferred_->drain();
      return true;
    });
    if (session_.holds(NAME("needs_attention"))) opscope::call(link_.attr("run_pending"));
    return true;
  }

  void stood_for(const at::Tensor& stand_in, const at::Tensor& result) override {
    Memory* memory = memories_->find(storage_of(result));
    if (const int64_t seq = memory ? memories_->view(*memory, stand_in) : -1; seq >= 0)
      memories_->add_view(*memory, result, seq);
  }

  bool begin(const Call& call, Position& position, Run& run) {
    if (wants_statistics_ || call.op->allocates || session_.holds(NAME("observers"))) return false;
    py::object behind = py::none();
    if (const auto node = torch::autograd::get_current_node()) {
      behind = nodes_.behind(*node, *memories_);
    } else {
      visit(position);
    }
    if (!session_.holds(NAME("is_in_window"))) return false;
    const bool has_met_device = backlog_.holds(NAME("has_met_device"));
    run.place = &sites_.place(*call.op, position.stack, scope(), behind);
    __builtin_prefetch(run.place->repeats.ptr());
    if (!gather_operands(call, run, has_met_device) || (has_met_device && !deferred_->may_take(call, run)))
      return false;
    if (may_need_backups(run.targets)) {
      const auto [args, kwargs] = call.python_arguments();
      if (is_true(opscope::call(link_.attr("back_up"), call.op->described, args, kwargs)))
        return false;  // it must run in parts
    }
    if (session_.holds(NAME("needs_attention"))) return false;
    run.nodes = at::sequence_number::peek();
    if (run.deferral.is_due) return deferred_->protect(run, largest_precaution_);
    for (const Operand& operand : run.written) {
      const at::Tensor& target = *operand.tensor;
      const bool is_small = holds_floats(target) && static_cast<int64_t>(target.nbytes()) <= largest_precaution_;
      const bool is_wanted = run.place->is_forward && operand.producer >= 0 && is_small;
      if (!is_wanted) continue;
      const AsWithinMode inside;
      run.precautions.resize(&operand - run.written.begin());
      run.precautions.push_back(target.clone());
    }
    return true;
  }

  bool gather_operands(const Call& call, Run& run, bool has_met_device) {
    for (size_t at = 0; at < call.arguments.size(); ++at) {
      const IValue& value = call.arguments[at];
      const Role role = call.role(at);
      auto add = [&](const at::Tensor& tensor, int index) {
        if (is_number(tensor)) return role == Role::kRead && (index >= 0 || add_number(run.attributes, at, tensor));
        const bool is_usual = is_plain(tensor) && (has_met_device || tensor.is_cpu());
        const Memory* memory = is_usual ? memories_->find(storage_of(tensor)) : nullptr;
        if (!memory || memory->is_pythons) return false;
        const Operand operand{&tensor, index, role == Role::kOverwritten ? -1 : memories_->producer(*memory, tensor)};
        if (role != Role::kOverwritten) run.read.push_back(operand);
        if (role == Role::kRead) return true;
        run.written.push_back(operand), run.targets.push_back(&tensor);
        return covers_storage(tensor) && !(call.op->is_copy && tensor.scalar_type() == at::kByte);
      };
      if (role == Role::kAttribute ? !add_attribute(run.attributes, value)
                                   : role != Role::kIgnored && !each_tensor(value, add)) {
        return false;
      }
    }
    return true;
  }

  // Lists what the op returned or wrote, as `Call.results` does, with the range of each that is no view.
  bool measure(const Call& call, Run& run) {
    const c10::ArrayRef<IValue> results = call.results();
    for (size_t at = 0; at < results.size(); ++at) {
      const bool is_flat = each_tensor(results[at], [&](const at::Tensor& tensor, int index) {
        size_t own = 0;
        while (own < run.written.size() && (run.written[own].is_returned || !run.targets[own]->is_same(tensor))) ++own;
        if (own < run.written.size()) run.written[own].is_returned = true;
        run.outputs.push_back({&tensor, results.size() > 1 ? static_cast<int>(at) : index, own < run.written.size()});
        return true;
      });
      if (!is_flat) return false;
    }
    for (size_t own = 0; own < run.written.size(); ++own) {
      if (!run.written[own].is_returned) run.outputs.push_back({run.targets[own], run.written[own].index, true});
    }
    if (run.deferral.op && !deferred_->accepts(call, run)) return false;
    return std::all_of(run.outputs.begin(), run.outputs.end(), [&](Output& output) {
      const at::Tensor& tensor = *output.tensor;
      if (call.op->enters && run.deferral.is_due) return false;  // data is looked at as it enters
      if (!is_plain(tensor) || !(tensor.is_cpu() || run.deferral.is_due) || is_number(tensor)) return false;
      const Memory* memory = memories_->find(storage_of(tensor));
      if (memory ? memory->is_pythons || call.op->enters : call.op->enters && !may_enter(tensor)) return false;
      if (memory && !output.is_target) return !run.read.empty() && (memory->holds_floats || !holds_floats(tensor));
      if (output.is_target && !(memory && covers_storage(tensor))) return false;
      if (run.deferral.is_due) return !holds_floats(tensor) || has_range(tensor.scalar_type());
      return !holds_floats(tensor) || (can_scan(tensor) && (output.range = scanned<Range>(tensor)).is_finite());
    });
  }

  // A large array may be mapped from disk, and is not read whole.
  static bool may_enter(const at::Tensor& tensor) { return covers_storage(tensor) && tensor.nbytes() <= 1 << 26; }

  bool record(const Call& call, Run& run) {
    Hold hold(lock_);
    Place& place = *run.place;
    const py::object epoch = py::reinterpret_borrow<py::object>(steps_[NAME("name_epoch")]);
    const py::handle counted_in = Slots{place.repeats}[NAME("name_epoch")];
    const bool is_counting = counted_in.is(epoch) || as_integer(counted_in) == as_integer(epoch);
    const int64_t count = is_counting ? as_integer(Slots{place.repeats}[NAME("count")]) : 0;
    const bool is_named = count < static_cast<int64_t>(place.by_count.size());
    const int64_t names = is_named ? count + 1 : PyList_Size(Slots{place.repeats}[NAME("names")].ptr());
    if (count >= names && (count < most_repeats_ || !names)) return false;
    const int64_t named = std::min(count, names - 1);  // later ones share the last name, and are numbered
    if (run.outputs.empty() && !sites_.site(hold, place, named, -1, at::ScalarType::Undefined)) return false;
    for (size_t slot = 0; slot < run.outputs.size(); ++slot) {
      if (!sites_.site(hold, place, named, slot, run.outputs[slot].tensor->scalar_type())) return false;
    }
    sites_.compare_attributes(hold, place, named, call, run.attributes);

    const Repeat& repeat = place.by_count[named];
    if (run.deferral.is_due) hold.take();
    const int64_t rows = add_rows(hold, call, run, repeat, count - named);
    if (run.deferral.is_due) deferred_->add(call, run, repeat, local(1).holds(NAME("depth")));
    if (!is_counting) Slots{place.repeats}.set(NAME("name_epoch"), epoch);
    Slots{place.repeats}.set(NAME("count"), py::int_(count + 1));
    const py::int_ op_count(as_integer(session_[NAME("op_count")]) + 1);
    session_.set(NAME("op_count"), op_count);
    nodes_.claim(hold, thread()[NAME("nodes")], call, run.targets, repeat.by_slot[0].site, run.nodes, op_count);
    if (rows > as_integer(writer_[NAME("event_limit")]) && writer_[NAME("due_from")].is_none()) {
      hold.take();
      opscope::call(link_.attr("session").attr("writer").attr("flush"));
    }
    return true;
  }

  // Returns how many the buffer then holds.
  int64_t add_rows(Hold& hold, const Call& call, const Run& run, const Repeat& repeat, int64_t iteration) {
    const bool is_sampled = session_.holds(NAME("is_sampled"));
    if (is_sampled) hold.take();  // before it makes a list
    Rows rows(writer_);
    const double step = as_integer(steps_[NAME("current")]), time = run.started - origin_;
    const Edges edges(run, call.op->by_index);
    std::optional<Edges> tracked;
    if (is_sampled) tracked.emplace(run, call.op->by_index, true);
    for (size_t slot = 0; slot < std::max<size_t>(run.outputs.size(), 1); ++slot) {
      const Site& site = repeat.by_slot[slot];
      const Output* output = run.outputs.empty() ? nullptr : &run.outputs[slot];
      const auto inputs = edges.of(output ? output->index : -1);
      Cells cells{static_cast<double>(site.id),
                  step,
                  time,
                  slot ? kNull : run.duration,
                  static_cast<double>(inputs.size()),
                  -1,
                  kNull,
                  kNull,
                  kNull,
                  kNull,
                  kNull};
      if (output) {
        add_output(rows, cells, *output, inputs).is_foreign |= call.op->enters;
      } else {
        rows.add(cells, inputs, {});
      }
      if (site.differs) rows.add_rare(hold, NAME("attributes"), repeat.attributes->json);
      if (tracked) rows.add_rare(hold, NAME("tracked"), as_list(tracked->of(output ? output->index : -1)));
      if (iteration) rows.add_rare(hold, NAME("iteration"), py::int_(iteration));
    }
    return rows.count();
  }

  Memory& add_output(Rows& rows, Cells cells, const Output& output, c10::IntArrayRef inputs) {
    const at::Tensor& tensor = *output.tensor;
    Memory* memory = memories_->find(storage_of(tensor));
    const bool is_view = memory && !output.is_target;
    cells.dimensions = tensor.dim(), cells.nan = cells.pos_inf = cells.neg_inf = 0;
    if (!is_view && !output.range.is_empty()) cells.low = output.range.low, cells.high = output.range.high;
    const int64_t seq = rows.add(cells, inputs, tensor.sizes());
    if (is_view) {
      memories_->add_view(*memory, tensor, seq);
    } else if (memory) {
      memory->written(seq);
      memory->holds_floats &= holds_floats(tensor);
    } else {
      memory = memories_->add(storage_of(tensor), seq, holds_floats(tensor)).get();
    }
    return *memory;
  }

  // The producers of what each output was computed from, as `Call.inputs_of` has them.
  class Edges {
   public:
    using Seqs = c10::SmallVector<int64_t, 6>;

    Edges(const Run& run, bool by_index, bool only_tracked = false) {
      for (const Operand& operand : run.read) {
        if (only_tracked && !(at::GradMode::is_enabled() && operand.tensor->requires_grad())) continue;
        if (by_index && operand.index >= static_cast<int>(own_.size())) own_.resize(operand.index + 1);
        (by_index && operand.index >= 0 ? own_[operand.index] : shared_).push_back(operand.producer);
      }
    }

    Seqs of(int index) const {
      Seqs seqs = index >= 0 && index < static_cast<int>(own_.size()) ? own_[index] : Seqs();
      seqs.append(shared_.begin(), shared_.end());
      return seqs;
    }

   private:
    std::vector<Seqs> own_;
    Seqs shared_;
  };

  static py::list as_list(c10::IntArrayRef seqs) {
    py::list list;
    for (const int64_t seq : seqs) list.append(seq);
    return list;
  }

  void tell_of_refusal(const Call& call, const Run& run) {
    const auto [args, kwargs] = call.python_arguments();
    opscope::call(link_.attr("refused"), call.op->described, run.place->place, args);
  }

  void record_in_python(Call& call, const Run& run) {
    const auto [args, kwargs] = call.python_arguments();
    py::list precautions = as_aliases(run.deferral.targets);
    for (const at::Tensor& copy : run.precautions) precautions.append(wrapped(copy));
    opscope::call(link_.attr("record"), call.op->described, run.place->place, args, kwargs, call.python_result(),
                  run.started - origin_, run.duration, run.nodes, precautions);
  }

  const std::shared_ptr<Memories> memories_;
  Sites sites_;
  Nodes nodes_;
  const OwnedSlots writer_, backlog_;
  const std::shared_ptr<Backlog> deferred_;
  const SessionLock lock_;
  const int64_t most_repeats_, largest_precaution_;
  const bool wants_statistics_;
  const int64_t origin_;  // of the recording's clock
};

}  // namespace opscope

// Guard mode: adds an op to the journal of the present tape, and asks Python for whatever else that op needs.
#pragma once

#include "journal.h"
#include "ranges.h"
#include "tap.h"

namespace opscope {

class TapingTap : public Tap, public std::enable_shared_from_this<TapingTap> {
 public:
  explicit TapingTap(const py::object& link)
      : Tap(link),
        taper_(link.attr("taper")),
        clock_(link.attr("taper").attr("clock")),
        entries_between_counts_(as_integer(link.attr("entries_between_counts"))),
        bytes_between_counts_(as_integer(link.attr("bytes_between_counts"))) {}

  std::shared_ptr<Journal> begin_journal(py::list entries, py::dict blank) {
    auto journal = std::make_shared<Journal>(std::move(entries), std::move(blank), shared_from_this());
    if (const auto last = journal_.lock()) journal->make_room_as_in(*last);
    journal_ = journal;
    return journal;
  }

 private:
  static constexpr size_t kLatestCounted = 64;
  using Item = Journal::Item;

  struct Opened {
    std::shared_ptr<Journal> journal;
    py::object tape;
    int number = -1;
  };

  bool take(Call& call, Position& position) override {
    Opened opened;
    const auto ends = c10::make_scope_exit([&] { opened.number < 0 || --opened.journal->running; });
    bool is_pythons = false;
    const bool is_ready = attempt(call, [&] { return (is_pythons = !begin(call, position, opened)), true; });
    if (is_pythons) return false;
    if (session_.holds(NAME("needs_attention"))) opscope::call(link_.attr("run_pending"));
    if (!is_ready || opened.number < 0) return call.run(), true;
    try {
      call.run();
    } catch (const std::exception&) {
      const py::error_scope pending;
      attempt(call, [&] { return close(opened), ask("refused", call, opened), true; });
      throw;
    }
    attempt(call, [&] { return end(call, opened), true; });
    return true;
  }

  void stood_for(const at::Tensor& stand_in, const at::Tensor& result) override {
    if (const auto journal = journal_.lock()) journal->replace(stand_in, result);
  }

  // False leaves the op to Python. Otherwise it has an entry, if it is to be taped at all.
  bool begin(const Call& call, Position& position, Opened& opened) {
    const Fields own = local(1);
    const bool is_nested = !own[NAME("nested")].is_none();
    if (is_nested ? !own[NAME("nested_on")].is(taper_[NAME("tape")]) : own.holds(NAME("stretches"))) return false;
    if (!torch::autograd::get_current_node()) {
      visit(position);
      if (!is_nested && taper_.holds(NAME("is_due")) && !taper_.holds(NAME("is_resting")))
        opscope::call(link_.attr("poll"));
    } else if (!is_nested) {
      return false;  // a gradient op that is taped by itself has to find its forward op
    }
    if (taper_.holds(NAME("is_resting")) || !session_.holds(NAME("is_in_window"))) return true;
    opened.tape = py::reinterpret_borrow<py::object>(taper_[NAME("tape")]);
    if (!(opened.journal = journal_.lock())) return false;

    Journal& journal = *opened.journal;
    const size_t arguments = journal.items.size();
    Needs needs;
    if (!add_arguments(call, journal, needs)) {
      journal.items.resize(arguments);
      return false;
    }
    const int circumstances = journal.circumstances(
        {is_nested ? own[NAME("nested")] : py::handle(journal.entries), own[NAME("ident")], scope(),
         steps_[NAME("current")], steps_[NAME("name_epoch")], steps_[NAME("backward_passes")],
         steps_[NAME("has_begun")], local(2)[NAME("depth")], clock_[NAME("scaling")]});
    journal.taped.push_back({call.op, position.stack, circumstances, static_cast<int>(journal.entries.size()), 0, -1,
                             arguments, SIZE_MAX, static_cast<int64_t>(at::sequence_number::peek()),
                             c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled()});
    opened.number = journal.taped.size() - 1;
    ++journal.running;
    if (needs.old_contents || (call.op->picks && needs.reads_floats) || draws(call) ||
        may_need_backups(needs.written) || (call.op->masks && is_true(get(opened.tape, NAME("has_loose_gradients"))))) {
      ask("prepare", call, opened);
    }
    return true;
  }

  struct Needs {
    c10::SmallVector<const at::Tensor*, 4> written;
    bool old_contents = false, reads_floats = false;
  };

  static bool draws(const Call& call) {
    const Op& op = *call.op;
    return op.draws &&
           !(op.dropout >= 0 && call.arguments[op.dropout].isDouble() && !call.arguments[op.dropout].toDouble());
  }

  // Nothing here calls Python, so one entry's items stay together.
  static bool add_arguments(const Call& call, Journal& journal, Needs& needs) {
    for (size_t at = 0; at < call.arguments.size(); ++at) {
      const Role role = call.role(at);
      const bool is_written = role == Role::kUpdated || role == Role::kOverwritten;
      const bool is_read = !call.op->is_view && (role == Role::kRead || (is_written && !call.op->overwrites));
      const bool is_added = add(journal, call.arguments[at], true, [&](const at::Tensor& tensor) {
        const int slot = journal.use(tensor);
        Journal::Block& block = journal.block_under(slot);
        if (journal.needs_python(block, is_read)) return false;
        journal.items.push_back({Item::kTensor, tensor.requires_grad(), is_written, slot});
        journal.has_read_with_gradients |= journal.items.back().requires_grad && c10::GradMode::is_enabled();
        needs.reads_floats |= holds_floats(tensor);
        if (is_written) {
          needs.written.push_back(&tensor);
          needs.old_contents |= block.maker == Journal::kOlder || (block.is_blank && block.mirror);
          block.is_blank &= static_cast<bool>(block.mirror);
        }
        return true;
      });
      if (!is_added) return false;
    }
    return true;
  }

  // `add_tensor` is given each plain tensor. Of other values, only arguments are kept.
  template <class AddTensor>
  static bool add(Journal& journal, const IValue& value, bool is_argument, const AddTensor& add_tensor) {
    const bool is_tensor = value.isTensor();
    if (is_tensor && value.toTensor().defined() && !is_number(value.toTensor())) {
      return is_plain(value.toTensor()) && add_tensor(value.toTensor());
    }
    if (value.isList()) {
      const c10::ArrayRef<IValue> items = value.toListRef();
      if (std::any_of(items.begin(), items.end(),
                      [](const IValue& item) { return item.isTensor() || item.isList(); })) {
        journal.items.push_back({Item::kList, false, false, static_cast<int>(items.size())});
        return std::all_of(items.begin(), items.end(), [&](const IValue& item) {
          return !item.isList() && add(journal, item, is_argument, add_tensor);
        });
      }
    } else if (!(is_tensor || value.isNone() || value.isScalar() || value.isString() || value.isDevice() ||
                 value.isGenerator())) {
      return false;
    }
    journal.items.push_back({Item::kValue, false, false, 0, is_argument ? value : IValue()});
    return true;
  }

  void end(Call& call, const Opened& opened) {
    Journal& journal = *opened.journal;
    const size_t results = journal.items.size();
    bool are_plain = true;
    for (const IValue& result : call.results()) {
      are_plain = are_plain && add(journal, result, false, [&](const at::Tensor& tensor) {
                    const int slot = journal.produced(tensor, opened.number);
                    journal.items.push_back({Item::kTensor, false, false, slot});
                    if (call.op->allocates && storage_of(tensor)->nbytes()) journal.block_under(slot).is_blank = true;
                    return true;
                  });
    }
    are_plain ? void(journal.taped[opened.number].results = results) : journal.items.resize(results);
    close(opened);
    if (!are_plain || may_show_value(call)) ask("conclude", call, opened, call.python_result(), py::bool_(are_plain));
    count_if_due(opened);
  }

  static void close(const Opened& opened) {
    Journal& journal = *opened.journal;
    Journal::Entry& entry = journal.taped[opened.number];
    const py::handle into = journal.list_of(entry);
    entry.end_position = journal.entries.size(), entry.index = PyList_Size(into.ptr());
    checked(PyList_Append(into.ptr(), Py_None));
    journal.closed.push_back(opened.number);
  }

  // Whether the op may have brought in a value that is not finite, or told the program of one.
  static bool may_show_value(const Call& call) {
    const Op& op = *call.op;
    if (op.enters) {
      const at::Tensor& data = call.results()[0].toTensor();
      return holds_floats(data) && !(can_scan(data) && scanned<Range>(data).is_finite());
    }
    if (op.reads_out) {
      const IValue& result = call.results()[0];
      return result.isDouble() ? !std::isfinite(result.toDouble()) : result.isComplexDouble();
    }
    if (!(op.tests || op.compares) || !call.arguments[0].isTensor() || !holds_floats(call.arguments[0].toTensor()))
      return false;
    if (op.tests) return true;
    const IValue& other = call.arguments[1];
    if (!other.isTensor()) return other.isDouble() && std::isinf(other.toDouble());
    return other.toTensor().is_same(call.arguments[0].toTensor()) || is_number(other.toTensor());
  }

  void count_if_due(const Opened& opened) {
    Journal& journal = *opened.journal;
    journal.release_recent_dead();
    bool is_due = journal.taped.size() % entries_between_counts_ == 0;
    if (!is_due && journal.uncounted_bytes > bytes_between_counts_) {
      const size_t before = journal.own_bytes;
      is_due = journal.count_own_bytes(kLatestCounted) > before;
    }
    if (is_due) opscope::call(link_.attr("count"), opened.tape);
  }

  template <class... More>
  void ask(const char* hook, const Call& call, const Opened& opened, const More&... more) {
    const auto [args, kwargs] = call.python_arguments();
    opscope::call(link_.attr(hook), opened.tape, py::int_(opened.number), args, kwargs, more...);
  }

  const OwnedSlots taper_, clock_;
  const size_t entries_between_counts_, bytes_between_counts_;
  std::weak_ptr<Journal> journal_;
};

}  // namespace opscope

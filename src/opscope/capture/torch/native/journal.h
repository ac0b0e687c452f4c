// The native side of one tape. It knows every plain tensor on it, and holds the entries that Python has not needed.
//
// Slots, blocks and entries go by number. `guard/native_tape.py` makes an object of one when it is asked for.
#pragma once

#include "calls.h"
#include "weak_storage.h"

namespace opscope {

class Journal {
 public:
  static constexpr int kOlder = -1;  // as a maker. Lower numbers are those of Python's entries

  struct Block {
    WeakStorage storage;
    c10::Storage held;  // of an older one, until Python takes it over
    size_t size;
    at::ScalarType dtype;
    int maker;
    bool is_borrowed = false;  // it may not be PyTorch's alone
    bool is_blank = false, is_counted = false;
    py::object mirror;
  };

  struct Slot {
    WeakTensor tensor;
    int block;
    int layout = -1;  // where that begins in `layouts_`, if no taped op returned it
    bool is_leaf = false;
  };

  // An argument or a result. The items of a list of tensors follow it.
  struct Item {
    enum Kind : uint8_t { kValue, kTensor, kList };
    Kind kind;
    bool requires_grad, is_written;
    int number;  // of its slot, or of its items
    IValue value;
  };

  struct Entry {
    const Op* op;
    py::handle stack;
    int circumstances, position, end_position, index;  // the last is where it stands in its list, once it does
    size_t arguments, results;
    int64_t nodes;
    bool has_grad, is_inference;
  };

  // What many entries in a row have in common: their list, their thread, their scope, and the fields of a `Moment`.
  using Circumstances = std::array<py::handle, 9>;

  // `keeper` keeps the ops and the stacks.
  Journal(py::list entries, py::dict blank, std::shared_ptr<void> keeper)
      : entries(std::move(entries)), blank_(std::move(blank)), keeper_(std::move(keeper)) {}

  // The next step is likely as long as the last.
  void make_room_as_in(const Journal& last) {
    items.reserve(last.items.size()), taped.reserve(last.taped.size()), closed.reserve(last.taped.size());
    slots_.reserve(last.slots_.size()), blocks_.reserve(last.blocks_.size()), made_.reserve(last.blocks_.size());
    layouts_.reserve(last.layouts_.size()), circumstances_.reserve(last.circumstances_.size());
    by_tensor_.reserve(last.by_tensor_.size()), by_storage_.reserve(last.by_storage_.size());
  }

  const py::list entries;  // the tape's, in which None stands for one of ours
  int running = 0;
  bool has_read_with_gradients = false;

  int use(const at::Tensor& tensor) {
    int number = find(tensor);
    if (number < 0) {
      number = add_slot(tensor, block_of(storage_of(tensor), tensor.scalar_type(), kOlder));
      slots_[number].layout = layouts_.size();
      layouts_.insert(layouts_.end(),
                      {static_cast<int64_t>(tensor.scalar_type()), tensor.storage_offset(), tensor.dim()});
      layouts_.insert(layouts_.end(), tensor.sizes().begin(), tensor.sizes().end());
      layouts_.insert(layouts_.end(), tensor.strides().begin(), tensor.strides().end());
    }
    if (!slots_[number].is_leaf && is_leaf(tensor)) slots_[number].is_leaf = true, leaves_.push_back(number);
    return number;
  }

  int produced(const at::Tensor& tensor, int maker) {
    const int number = find(tensor);
    return number < 0 ? add_slot(tensor, block_of(storage_of(tensor), tensor.scalar_type(), maker)) : number;
  }

  void replace(const at::Tensor& old, const at::Tensor& tensor) {
    if (const int number = find(old); number >= 0) {
      by_tensor_.erase(old.unsafeGetTensorImpl());
      by_tensor_[tensor.unsafeGetTensorImpl()] = number;
      slots_[number].tensor = WeakTensor(tensor.getIntrusivePtr());
    }
  }

  // Its slot, or -1. It has none once it has been given another storage.
  int find(const at::Tensor& tensor) const {
    const auto known = by_tensor_.find(tensor.unsafeGetTensorImpl());
    if (known == by_tensor_.end()) return -1;
    return blocks_[slots_[known->second].block].storage.is(storage_of(tensor)) ? known->second : -1;
  }

  int find_block(const c10::StorageImpl* storage) const {
    const auto known = by_storage_.find(storage);
    return known != by_storage_.end() && blocks_[known->second].storage.is(storage) ? known->second : -1;
  }

  int block_of(c10::StorageImpl* storage, at::ScalarType dtype, int maker) {
    if (const int known = find_block(storage); known >= 0) {
      if (blocks_[known].dtype == at::kByte) blocks_[known].dtype = dtype;  // it came as bytes
      return known;
    }
    const int number = blocks_.size();
    Block& block = blocks_.emplace_back(Block{WeakStorage(storage), {}, storage->nbytes(), dtype, maker});
    by_storage_[storage] = number;
    const c10::DataPtr& data = storage->data_ptr();
    if (maker != kOlder) {
      made_.push_back(number);
    } else if (storage->resizable() && (data.get() == data.get_context() || !data.device().is_cpu())) {
      block.held = c10::Storage(block.storage.lock());
      shared_.push_back(number), uncounted_bytes += block.size;
    } else {
      block.is_borrowed = true;
    }
    return number;
  }

  Block& block_under(int slot) { return blocks_[slots_[slot].block]; }

  // Whether Python has something to do before an op uses it.
  bool needs_python(Block& block, bool is_read) {
    if (!block.mirror) return block.is_borrowed || (is_read && block.is_blank);
    block.is_blank &= !blank_.empty();
    return (is_read && block.is_blank) || is_true(Slots{block.mirror}[NAME("wants_copy")]) ||
           is_true(Slots{block.mirror}[NAME("is_stale")]);
  }

  std::vector<Item> items;
  std::vector<Entry> taped;
  std::vector<int> closed;  // in the order in which they ended, since Python last asked

  int circumstances(const Circumstances& present) {
    auto is_same = [](py::handle one, py::handle other) { return one.is(other); };
    if (circumstances_.empty() || !std::equal(present.begin(), present.end(), circumstances_.back().begin(), is_same)) {
      auto& kept = circumstances_.emplace_back();
      for (size_t at = 0; at < present.size(); ++at) kept[at] = py::reinterpret_borrow<py::object>(present[at]);
    }
    return circumstances_.size() - 1;
  }

  py::handle list_of(const Entry& entry) const { return circumstances_[entry.circumstances][0]; }

  size_t uncounted_bytes = 0, own_bytes = 0;

  // Adds what the program has let go of, among the `most` latest storages that it shared with the tape.
  size_t count_own_bytes(size_t most = SIZE_MAX) {
    const auto kept = std::remove_if(shared_.end() - std::min(most, shared_.size()), shared_.end(), [&](int number) {
      Block& block = blocks_[number];
      block.is_counted = block.held && block.held.use_count() == 1;
      own_bytes += block.is_counted ? block.size : 0;
      return block.is_counted || !block.held;
    });
    shared_.erase(kept, shared_.end());
    uncounted_bytes = 0;
    return own_bytes;
  }

  // A weak reference keeps a dead tensor's few bytes from being reused while they are still in the processor's cache.
  void release_recent_dead() {
    for (; swept_slots_ + kYoungest < slots_.size(); ++swept_slots_) {
      // Several slots may be of one tensor. Its address stays taken until the last of them lets go.
      WeakTensor& tensor = slots_[swept_slots_].tensor;
      if (tensor.expired()) by_tensor_.erase(tensor._unsafe_get_target()), tensor.reset();
    }
    for (; swept_blocks_ + kYoungest < blocks_.size(); ++swept_blocks_) {
      WeakStorage& storage = blocks_[swept_blocks_].storage;
      if (!storage.expired()) continue;
      const auto known = by_storage_.find(storage.address());
      if (known != by_storage_.end() && known->second == static_cast<int>(swept_blocks_)) by_storage_.erase(known);
      storage.reset();
    }
  }

  // The rest is for Python.

  // The values as `Tape.encode` gives them, but with a number for each slot. None if Python has more to do.
  py::object numbered(py::handle values) {
    py::list encoded;
    for (const py::handle value : values) {
      if (THPVariable_Check(value.ptr())) {
        const at::Tensor& tensor = unwrapped(value);
        const int slot = is_plain(tensor) ? use(tensor) : -1;
        if (slot < 0 || needs_python(block_under(slot), true)) return py::none();
        has_read_with_gradients |= tensor.requires_grad() && c10::GradMode::is_enabled();
        encoded.append(py::make_tuple(slot, tensor.requires_grad()));
      } else if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
        const py::object inner = numbered(value);
        if (inner.is_none()) return inner;
        encoded.append(inner);
      } else if (value.is_none() || PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr())) {
        encoded.append(value);
      } else {
        return py::none();
      }
    }
    return std::move(encoded);
  }

  py::object describe_slot(int number) const {
    const Slot& slot = slots_.at(number);
    py::object layout = py::none();
    if (slot.layout >= 0) {
      const int64_t* at = &layouts_[slot.layout];
      const size_t dims = at[2];
      layout = py::make_tuple(wrapped(static_cast<at::ScalarType>(at[0])), at[1], as_tuple({at + 3, dims}),
                              as_tuple({at + 3 + dims, dims}));
    }
    const int block = slot.block;
    const at::Tensor tensor = living(slot);
    return py::make_tuple(tensor.defined() ? wrapped(tensor) : py::none(), block, layout);
  }

  py::object describe_block(int number) const {
    const Block& block = blocks_.at(number);
    const c10::Storage storage(block.storage.lock());
    const auto [size, dtype, maker] = std::tuple(block.size, block.dtype, block.maker);
    const auto [is_blank, is_counted] = std::pair(block.is_blank, block.is_counted);
    const py::object own = storage ? owned(torch::createPyObject(storage)) : py::none();
    return py::make_tuple(own, size, wrapped(dtype), maker, is_blank, is_counted);
  }

  void mirrored(int number, py::object mirror) {
    blocks_.at(number).mirror = std::move(mirror);
    const c10::Storage released = std::move(blocks_[number].held);
  }

  void allocated(int number) { blocks_.at(number).is_blank = true; }

  py::object describe_entry(int number) const {
    const Entry entry = taped.at(number);
    const auto shared = circumstances_[entry.circumstances];
    py::tuple own(shared.size());
    for (size_t at = 0; at < shared.size(); ++at) own[at] = shared[at];
    return py::make_tuple(entry.op->func, entry.stack, own, entry.has_grad, entry.is_inference, entry.position,
                          entry.nodes);
  }

  // Its index in its list, the tape's length when it ended, and its `args`, `kwargs` and results.
  // `as_use(slot, requires_grad, is_written)` and `as_slot(slot)` give what stands for a tensor.
  py::object contents(int number, py::handle as_use, py::handle as_slot) const {
    const Entry entry = taped.at(number);
    const auto& declared = entry.op->schema.arguments();
    std::vector<size_t> starts{entry.arguments};
    while (starts.size() < declared.size()) starts.push_back(after(starts.back()));
    auto use = [&](const Item& item) {
      return call(as_use, py::int_(item.number), py::bool_(item.requires_grad), py::bool_(item.is_written));
    };
    const auto [args, kwargs] = split_arguments(
        entry.op->schema,
        [&](size_t at) {
          return items[starts[at]].kind == Item::kValue && is_default(declared[at], items[starts[at]].value);
        },
        [&](size_t at) { return decoded(starts[at], &declared[at], use); });
    py::list results;
    for (size_t at = entry.results, count = 0; at != SIZE_MAX && count < entry.op->schema.returns().size(); ++count) {
      results.append(decoded(at, nullptr, [&](const Item& item) { return call(as_slot, py::int_(item.number)); }));
      at = after(at);
    }
    const py::object all = results.empty()       ? py::object(py::none())
                           : results.size() == 1 ? py::object(results[0])
                                                 : results;
    return py::make_tuple(entry.index, entry.end_position, args, kwargs, all);
  }

  py::object take_closed() { return as_list(std::exchange(closed, {})); }

  py::object leaves() const { return as_list(leaves_); }

  size_t leaf_count() const { return leaves_.size(); }

  py::object leaves_with_gradients() const {
    std::vector<int> found;
    for (const int leaf : leaves_) {
      if (gradient_of(leaf).defined()) found.push_back(leaf);
    }
    return as_list(found);
  }

  // A backward pass has run. Returns the leaves whose gradients are not plain.
  py::object differentiated(int maker) {
    std::vector<int> odd;
    auto& pairs = gradients_[maker];
    for (size_t at = 0; at < leaves_.size(); ++at) {
      const at::Tensor gradient = gradient_of(leaves_[at]);
      if (!gradient.defined()) continue;
      is_plain(gradient) ? pairs.push_back({leaves_[at], produced(gradient, maker)}) : odd.push_back(leaves_[at]);
    }
    return as_list(odd);
  }

  py::object gradients_of(int maker) {
    py::list pairs;
    for (const auto& [leaf, gradient] : std::vector(gradients_[maker])) pairs.append(py::make_tuple(leaf, gradient));
    return std::move(pairs);
  }

  // The living tensors that require a gradient: the leaves, or else all others.
  py::object differentiable(bool are_leaves, bool only_results) const {
    py::list found;
    for (size_t at = 0; at < (are_leaves ? leaves_.size() : slots_.size()); ++at) {
      const Slot& slot = slots_[are_leaves ? leaves_[at] : at];
      const at::Tensor tensor = only_results && slot.layout >= 0 ? at::Tensor() : living(slot);
      if (tensor.defined() && (are_leaves || (tensor.requires_grad() && !is_leaf(tensor))))
        found.append(wrapped(tensor));
    }
    return std::move(found);
  }

  // Each living storage of floats that a taped op made and Python does not know, as a number and a flat tensor.
  // `is_wanted` is asked about each, and those that the tensors `left_out` fill are passed over.
  template <class IsWanted>
  py::object live_values(py::handle left_out, size_t largest, IsWanted is_wanted) {
    ska::flat_hash_set<const void*> passed_over;
    for (const py::handle given : left_out) {
      const at::Tensor& tensor = unwrapped(given);
      if (is_plain(tensor) && covers_storage(tensor)) passed_over.insert(storage_of(tensor));
    }
    auto is_over = [&](int number) { return blocks_[number].mirror || blocks_[number].storage.expired(); };
    made_.erase(std::remove_if(made_.begin(), made_.end(), is_over), made_.end());
    py::list found;
    for (const int number : std::vector(made_)) {
      const at::ScalarType dtype = blocks_[number].dtype;
      if (!holds_floats(dtype) || passed_over.count(blocks_[number].storage.address())) continue;
      const c10::Storage storage(blocks_[number].storage.lock());
      if (!storage || !storage.nbytes() || storage.nbytes() > largest || !storage.data()) continue;
      const at::Tensor whole = flat(storage, dtype, 0, storage.nbytes());
      if (is_wanted(whole)) found.append(py::make_tuple(number, wrapped(whole)));
    }
    return std::move(found);
  }

  void forget(const at::Tensor& tensor) {
    by_tensor_.erase(tensor.unsafeGetTensorImpl());
    for (Slot& slot : slots_) {
      if (slot.tensor._unsafe_get_target() == tensor.unsafeGetTensorImpl()) slot.tensor.reset();
    }
  }

 private:
  static constexpr size_t kYoungest = 32;

  int add_slot(const at::Tensor& tensor, int block) {
    slots_.push_back({WeakTensor(tensor.getIntrusivePtr()), block});
    return by_tensor_[tensor.unsafeGetTensorImpl()] = slots_.size() - 1;
  }

  static at::Tensor living(const Slot& slot) { return at::Tensor(slot.tensor.lock()); }

  at::Tensor gradient_of(int leaf) const {
    const at::Tensor tensor = living(slots_[leaf]);
    const auto* meta = tensor.defined() ? torch::autograd::impl::get_autograd_meta(tensor) : nullptr;
    return meta && !meta->grad_fn_ ? meta->grad_ : at::Tensor();
  }

  static py::object as_list(const std::vector<int>& numbers) {
    py::list list;
    for (const int number : std::vector(numbers)) list.append(number);
    return std::move(list);
  }

  size_t after(size_t at) const { return at + 1 + (items[at].kind == Item::kList ? items[at].number : 0); }

  template <class OfTensor>
  py::object decoded(size_t at, const c10::Argument* declared, const OfTensor& of_tensor) const {
    const Item item = items[at];
    if (item.kind == Item::kTensor) return of_tensor(item);
    if (item.kind == Item::kValue)
      return declared ? as_python(*declared, item.value) : torch::jit::toPyObject(item.value);
    py::list list;
    for (int index = 1; index <= item.number; ++index) list.append(decoded(at + index, nullptr, of_tensor));
    return std::move(list);
  }

  const py::dict blank_;
  const std::shared_ptr<void> keeper_;
  std::vector<Slot> slots_;
  std::vector<Block> blocks_;
  std::vector<int64_t> layouts_;
  std::vector<std::array<py::object, 9>> circumstances_;
  std::vector<int> leaves_, made_, shared_;
  ska::flat_hash_map<const void*, int> by_tensor_, by_storage_;
  ska::flat_hash_map<int, std::vector<std::pair<int, int>>> gradients_;
  size_t swept_slots_ = 0, swept_blocks_ = 0;
};

}  // namespace opscope

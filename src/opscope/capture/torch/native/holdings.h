// The values that the backlog has yet to look at. It is the native side of `holdings.py`, and holds Python's too.
#pragma once

#include "ranges.h"

namespace opscope {

// While it lives, our own ops go straight to their kernels.
struct StraightToKernels {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_modes{c10::python_ks};
};

// Tensors of one kind can be joined.
using Kind = std::tuple<c10::DeviceType, c10::DeviceIndex, at::ScalarType>;

// What one storage held between two writes.
struct Contents {
  explicit Contents(const c10::Storage& own) : origin(own), storage(own) {}

  void move_to(const c10::Storage& copy, int64_t new_start) {
    for (const at::Tensor& alias : aliases) {
      c10::TensorImpl* impl = alias.unsafeGetTensorImpl();
      impl->set_storage_keep_dtype(copy);
      impl->set_storage_offset(impl->storage_offset() + (new_start - start) / static_cast<int64_t>(impl->itemsize()));
    }
    storage = copy, start = new_start;
  }

  const c10::Storage origin;
  c10::Storage storage;             // which is a copy once the origin has been overwritten
  int64_t start = 0, size = 0;      // in bytes, within a copy
  std::vector<at::Tensor> aliases;  // Python's
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool is_mixed = false;    // it is seen as several dtypes
  bool is_fragile = false;  // the op that wrote it cannot be run again
};

// Stands for a tensor. To hold the program's own would keep autograd from reusing a gradient.
struct View {
  View() = default;
  View(std::shared_ptr<Contents> own, const at::Tensor& tensor)
      : contents(std::move(own)),
        keys(tensor.key_set()),
        dtype(tensor.scalar_type()),
        offset(tensor.storage_offset()),
        sizes(tensor.sizes()),
        strides(tensor.strides()) {}

  // A back end may have a class of its own.
  static bool can_stand_for(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    return is_plain(tensor) && typeid(impl) == typeid(c10::TensorImpl);
  }

  // False if its storage has been freed under it.
  bool fits() const {
    if (std::count(sizes.begin(), sizes.end(), 0)) return true;
    int64_t last = start();
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    return contents->storage.data() && (last + 1) * c10::elementSize(dtype) <= contents->storage.nbytes();
  }

  // It follows the values wherever they are copied to.
  at::Tensor alias() const {
    TORCH_CHECK(fits(), "a tensor's memory was freed before its values were looked at");
    return contents->aliases.emplace_back(tensor_over(contents->storage, keys, dtype, start(), sizes, strides));
  }

  // As `in_memory_order` gives it, and in one dimension if it has no gaps.
  at::Tensor distinct() const {
    c10::SmallVector<std::pair<int64_t, int64_t>, 5> dims;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (strides[dim] && sizes[dim] != 1) dims.emplace_back(strides[dim], sizes[dim]);
    }
    std::sort(dims.rbegin(), dims.rend());
    c10::DimVector own_sizes, own_strides;
    for (const auto& [stride, size] : dims) {
      if (!own_sizes.empty() && own_strides.back() == stride * size) {
        own_sizes.back() *= size, own_strides.back() = stride;
      } else {
        own_sizes.push_back(size), own_strides.push_back(stride);
      }
    }
    if (own_sizes.empty()) own_sizes = {1}, own_strides = {1};
    return tensor_over(contents->storage, keys, dtype, start(), own_sizes, own_strides);
  }

  const c10::StorageImpl* origin() const { return contents->origin.unsafeGetStorageImpl(); }
  int64_t start() const { return offset + contents->start / static_cast<int64_t>(c10::elementSize(dtype)); }

  std::shared_ptr<Contents> contents;
  DispatchKeySet keys;
  at::ScalarType dtype = at::ScalarType::Undefined;
  int64_t offset = 0;
  c10::DimVector sizes, strides;
};

// The session's lock is held for whatever changes it.
class Holdings {
 public:
  struct Target {
    const at::Tensor* tensor;
    bool is_updated, is_wanted;
    View before = {};  // the answer, if it is updated and was copied
  };

  explicit Holdings(int64_t largest_joined) : largest_joined_(largest_joined) {}

  int64_t bytes = 0, limit = 0;

  bool holds(const c10::StorageImpl* storage) const { return slots_.count(storage); }

  bool is_fragile(const c10::StorageImpl* storage) const {
    const auto known = slots_.find(storage);
    return known != slots_.end() && known->second.present && known->second.present->is_fragile;
  }

  // `lives_on` is asked only of a storage that is new here.
  template <class LivesOn>
  std::shared_ptr<Contents> hold(const at::Tensor& tensor, LivesOn lives_on) {
    auto known = slots_.find(storage_of(tensor));
    if (known == slots_.end() || !known->second.is_counted) {
      bytes += lives_on() ? 0 : storage_of(tensor)->nbytes();
      known = slots_.emplace(storage_of(tensor), Slot()).first;
      known->second.is_counted = true;
    }
    return present(known->second, tensor);
  }

  // Copies what an op is about to overwrite, if it is held or wanted. False if that would take too much memory.
  bool keep(c10::SmallVectorImpl<Target>& targets) {
    int64_t size = 0;
    const uint64_t mark = ++marks_;
    for (const Target& target : targets) {
      const auto known = slots_.find(storage_of(*target.tensor));
      if (known == slots_.end() || !known->second.is_counted) {
        size += target.is_wanted ? target.tensor->nbytes() : 0;
      } else if (std::exchange(known->second.mark, mark) != mark) {
        size += storage_of(*target.tensor)->nbytes();
      }
    }
    if (bytes + size > limit) return false;
    bytes += size;
    for (Target& target : targets) {
      const at::Tensor& tensor = *target.tensor;
      const auto known = slots_.find(storage_of(tensor));
      const bool is_held = known != slots_.end() && known->second.is_counted;
      if (target.is_updated && (is_held || (target.is_wanted && covers_storage(tensor)))) {
        target.before = View(present(slots_[storage_of(tensor)], tensor), tensor);
      }
    }
    std::vector<std::shared_ptr<Contents>> at_risk;
    for (const Target& target : targets) {
      const auto known = slots_.find(storage_of(*target.tensor));
      if (known != slots_.end() && known->second.present) at_risk.push_back(std::move(known->second.present));
    }
    move_to_copies(at_risk);
    return true;
  }

  // Gives each copy of this storage that is part of a larger one a storage of its own.
  void separate(const c10::StorageImpl* storage) {
    const auto known = slots_.find(storage);
    if (known == slots_.end()) return;
    const StraightToKernels straight;
    for (const auto& own : std::exchange(known->second.joined, {})) {
      own->move_to(flat(own->storage, at::kByte, own->start, own->size).clone().storage(), 0);
    }
  }

  void clear() {
    const auto released = std::move(slots_);  // which may run Python
    slots_ = {}, bytes = 0;
    slots_.reserve(released.size());
  }

 private:
  struct Slot {
    std::shared_ptr<Contents> present;
    std::vector<std::shared_ptr<Contents>> joined;
    c10::Storage storage;  // which keeps its address from being reused
    uint64_t mark = 0;
    bool is_counted = false;
  };

  static const std::shared_ptr<Contents>& present(Slot& slot, const at::Tensor& tensor) {
    if (!slot.present) {
      slot.present = std::make_shared<Contents>(slot.storage = tensor.storage());
      slot.present->dtype = tensor.scalar_type();
    }
    slot.present->is_mixed |= slot.present->dtype != tensor.scalar_type();
    return slot.present;
  }

  // Small storages are copied together, end to end.
  void move_to_copies(const std::vector<std::shared_ptr<Contents>>& at_risk) {
    const StraightToKernels straight;
    std::map<Kind, std::vector<std::shared_ptr<Contents>>> alike;
    for (const auto& own : at_risk) {
      own->size = own->storage.nbytes();
      if (!own->size || !own->storage.data()) continue;
      const bool is_plain = !own->is_mixed && has_range(own->dtype) && own->size % c10::elementSize(own->dtype) == 0;
      if (at_risk.size() > 1 && is_plain && own->size <= largest_joined_) {
        alike[{own->storage.device_type(), own->storage.device().index(), own->dtype}].push_back(own);
      } else {
        own->move_to(flat(own->storage, at::kByte, 0, own->size).clone().storage(), 0);
      }
    }
    for (const auto& [kind, group] : alike) {
      std::vector<at::Tensor> wholes;
      for (const auto& own : group) wholes.push_back(flat(own->storage, own->dtype, 0, own->size));
      const c10::Storage joined = at::cat(wholes).storage();
      int64_t start = 0;
      for (const auto& own : group) {
        own->move_to(joined, std::exchange(start, start + own->size));
        slots_[own->origin.unsafeGetStorageImpl()].joined.push_back(own);
      }
    }
  }

  const int64_t largest_joined_;
  ska::flat_hash_map<const void*, Slot> slots_;
  uint64_t marks_ = 0;
};

}  // namespace opscope

// Who last wrote each storage. It is the native side of `memory.py`.
#pragma once

#include "tensors.h"
#include "weak_storage.h"

namespace opscope {

struct Memory {
  WeakStorage storage;
  int64_t writer;
  bool holds_floats;
  bool is_foreign = false;
  bool is_pythons = false;  // it has a taint, or is in pieces
  uint64_t viewed = 0;      // what marks the views that were taken since it was written, if there are any
  const void* parameter = nullptr;
  py::object gradient_scope;  // in which that one's gradient is accumulated

  void written(int64_t seq) { writer = seq, viewed = 0; }
};

class Memories {
 public:
  Memory* find(const c10::StorageImpl* storage) const {
    const auto known = by_storage_.find(storage);
    return known != by_storage_.end() && known->second->storage.is(storage) ? known->second.get() : nullptr;
  }

  std::shared_ptr<Memory> share(const c10::StorageImpl* storage) const {
    return find(storage) ? by_storage_.at(storage) : nullptr;
  }

  const std::shared_ptr<Memory>& add(c10::StorageImpl* storage, int64_t seq, bool holds_floats) {
    unswept_bytes_ += storage->device_type() == at::kCPU ? storage->nbytes() : 0;
    if (by_storage_.size() >= next_sweep_ || unswept_bytes_ > kBytesBetweenLooks * by_storage_.size()) sweep();
    std::shared_ptr<Memory> memory = take_if_dead(std::exchange(latest_[++added_ % latest_.size()], storage));
    Memory own{WeakStorage(storage), seq, holds_floats};
    memory.use_count() == 1 ? void(*memory = std::move(own)) : void(memory = std::make_shared<Memory>(std::move(own)));
    return by_storage_[storage] = std::move(memory);
  }

  void add_view(Memory& memory, const at::Tensor& view, int64_t seq) {
    if (views_.size() >= kMostViews) views_.clear();
    if (!memory.viewed) memory.viewed = ++marks_;
    views_[view.unsafeGetTensorImpl()] = {signature(memory, view), seq};
  }

  // The event that took this view, or -1.
  int64_t view(const Memory& memory, const at::Tensor& tensor) const {
    if (!memory.viewed) return -1;
    const auto known = views_.find(tensor.unsafeGetTensorImpl());
    return known != views_.end() && known->second.signature == signature(memory, tensor) ? known->second.seq : -1;
  }

  int64_t producer(const Memory& memory, const at::Tensor& tensor) const {
    const int64_t seq = view(memory, tensor);
    return seq < 0 ? memory.writer : seq;
  }

  void clear() { by_storage_.clear(), views_.clear(); }

 private:
  static constexpr size_t kLeastSweep = 256, kMostViews = 1 << 16;
  // What remains of a dead storage lies among the host's tensors, and keeps their memory from being joined and reused.
  static constexpr size_t kBytesBetweenLooks = 1 << 13;

  // A view is known by its address, which another tensor may take later. Only one of the same elements passes for it.
  struct View {
    uint64_t signature;
    int64_t seq;
  };

  static uint64_t signature(const Memory& memory, const at::Tensor& view) {
    uint64_t hash = mixed(mixed(0, memory.viewed), view.storage_offset());
    for (const int64_t size : view.sizes()) hash = mixed(hash, size);
    for (const int64_t stride : view.strides()) hash = mixed(hash, stride);
    return hash;
  }

  // Most die young, and their few bytes are best reused while they are still in the processor's cache.
  std::shared_ptr<Memory> take_if_dead(const void* storage) {
    const auto known = by_storage_.find(storage);
    if (known == by_storage_.end() || !known->second->storage.expired()) return nullptr;
    std::shared_ptr<Memory> dead = std::move(known->second);
    by_storage_.erase(known);
    return dead;
  }

  void sweep() {
    for (auto at = by_storage_.begin(); at != by_storage_.end();) {
      at = at->second->storage.expired() ? by_storage_.erase(at) : std::next(at);
    }
    unswept_bytes_ = 0;
    next_sweep_ = std::max(2 * by_storage_.size() + kLeastSweep, by_storage_.bucket_count() / 8);
  }

  ska::flat_hash_map<const void*, std::shared_ptr<Memory>> by_storage_;
  ska::flat_hash_map<const void*, View> views_;
  size_t next_sweep_ = kLeastSweep, unswept_bytes_ = 0;
  std::array<const void*, 8> latest_{};
  uint64_t marks_ = 0, added_ = 0;
};

}  // namespace opscope

// What the tap asks of a tensor. Nothing here changes one.
#pragma once

#include "objects.h"

namespace opscope {

using c10::DispatchKey;
using c10::DispatchKeySet;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// Strided, in memory of its own, and with no dispatch of its own. Any other is left to Python.
inline bool is_plain(const at::Tensor& tensor) {
  constexpr DispatchKeySet odd({DispatchKey::Python, DispatchKey::ZeroTensor, DispatchKey::Functionalize,
                                DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper,
                                DispatchKey::Batched});
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const DispatchKeySet keys = impl->key_set();
  return keys.has(DispatchKey::Dense) && !keys.has_any(odd) && impl->has_storage() && !impl->is_meta();
}

// PyTorch has made it of a Python number.
inline bool is_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

inline bool holds_floats(at::ScalarType dtype) { return c10::isFloatingType(dtype) || c10::isComplexType(dtype); }

inline bool holds_floats(const at::Tensor& tensor) { return holds_floats(tensor.scalar_type()); }

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

inline bool covers_storage(const at::Tensor& tensor) { return tensor.nbytes() == storage_of(tensor)->nbytes(); }

// One that a backward pass accumulates into. To ask a view for its `grad_fn` would make PyTorch rebuild its history.
inline bool is_leaf(const at::Tensor& tensor) {
  const auto* meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  return meta && meta->requires_grad_ && !meta->grad_fn_;
}

inline at::Tensor tensor_over(const c10::Storage& storage, DispatchKeySet keys, at::ScalarType dtype, int64_t offset,
                              c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(storage), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

// A stretch of a storage. `start` and `size` are in bytes.
inline at::Tensor flat(const c10::Storage& storage, at::ScalarType dtype, int64_t start, int64_t size) {
  const int64_t item = c10::elementSize(dtype);
  const DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  return tensor_over(storage, keys, dtype, start / item, {size / item}, {1});
}

inline uint64_t mixed(uint64_t hash, uint64_t value) { return ((hash << 5 | hash >> 59) ^ value) * 0x9e3779b97f4a7c15; }

// Stands for a sequence of numbers. It is wide enough that two sequences can be taken never to share one.
struct Digest {
  uint64_t first = 1, second = 2;

  void add(uint64_t value) {
    first = mixed(first, value);
    const auto product = static_cast<unsigned __int128>(second ^ value) * 0xd6e8feb86659fd93;
    second = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
  bool operator==(const Digest& other) const { return first == other.first && second == other.second; }

  struct Hash {
    size_t operator()(const Digest& digest) const { return digest.second; }
  };
};

}  // namespace opscope

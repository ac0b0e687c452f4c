// Passes over the elements of a tensor on the CPU.
//
// A float's bits are turned into an integer of the same order, with NaNs beyond the infinities. One loop then serves
// every width, and compilers can vectorise it.
#pragma once

#include "tensors.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

namespace opscope {

constexpr double kNull = std::numeric_limits<double>::quiet_NaN();

// Of no elements, `low` is above `high`. Both are NaN if any element is.
struct Range {
  double low = INFINITY, high = -INFINITY;

  bool is_empty() const { return low > high; }
  bool is_finite() const { return low > -INFINITY && high < INFINITY; }
  void add(const Range& other) {
    const bool has_nan = std::isnan(low) || std::isnan(other.low);
    *this = has_nan ? Range{kNull, kNull} : Range{std::min(low, other.low), std::max(high, other.high)};
  }
};

struct Counts {
  int64_t nan = 0, pos_inf = 0, neg_inf = 0;
  Range finite;

  void add(const Counts& other) {
    nan += other.nan, pos_inf += other.pos_inf, neg_inf += other.neg_inf;
    finite.add(other.finite);
  }
};

namespace scanning {

constexpr int64_t kLargestSerial = 1 << 15;  // elements, as in PyTorch's own kernels
constexpr int64_t kRun = 1 << 14;            // which a 16-bit counter can count

// It is its own inverse.
template <class Bits>
C10_ALWAYS_INLINE Bits ordered(Bits bits) {
  return bits ^ ((bits >> (8 * sizeof(Bits) - 1)) & std::numeric_limits<Bits>::max());
}

template <class Bits>
struct Tally {
  Bits low = std::numeric_limits<Bits>::max(), high = std::numeric_limits<Bits>::min();
  Bits nan = 0, pos_inf = 0, neg_inf = 0;
};

template <class Bits>
C10_ALWAYS_INLINE Tally<Bits> ends_of(const Bits* data, int64_t count) {
  Bits low = Tally<Bits>().low, high = Tally<Bits>().high;
  for (int64_t at = 0; at < count; ++at) {
    const Bits key = ordered(data[at]);
    low = key < low ? key : low;
    high = key > high ? key : high;
  }
  return {low, high};
}

template <class Bits>
C10_ALWAYS_INLINE Tally<Bits> tally_of(const Bits* data, int64_t count, Bits top) {
  constexpr Bits most = std::numeric_limits<Bits>::max(), least = std::numeric_limits<Bits>::min();
  const Bits bottom = ~top;
  Bits low = most, high = least, bad = 0, pos_inf = 0, neg_inf = 0;
  for (int64_t at = 0; at < count; ++at) {
    const Bits key = ordered(data[at]), is_bad = -static_cast<Bits>((data[at] & most) >= top);
    const Bits for_low = (key & ~is_bad) | (most & is_bad), for_high = (key & ~is_bad) | (least & is_bad);
    low = for_low < low ? for_low : low;
    high = for_high > high ? for_high : high;
    bad -= is_bad, pos_inf += key == top, neg_inf += key == bottom;
  }
  return {low, high, static_cast<Bits>(bad - pos_inf - neg_inf), pos_inf, neg_inf};
}

// Not every compiler can clone a template.
#define LOOPS(Bits)                                                                                            \
  FOR_EACH_PROCESSOR static Tally<Bits> ends(const Bits* data, int64_t count) { return ends_of(data, count); } \
  FOR_EACH_PROCESSOR static Tally<Bits> tally(const Bits* data, int64_t count, Bits top) {                     \
    return tally_of(data, count, top);                                                                         \
  }
LOOPS(int16_t)
LOOPS(int32_t)
LOOPS(int64_t)
#undef LOOPS

template <class Float, class Bits>
struct Format {
  static double value(Bits key) {
    const Bits bits = ordered(key);
    Float number;
    std::memcpy(static_cast<void*>(&number), &bits, sizeof bits);
    return static_cast<double>(number);
  }

  static void scan(const Bits* data, int64_t count, Range& range) {
    const Tally<Bits> found = ends(data, count);
    const Range own{value(found.low), value(found.high)};
    range.add(std::isnan(own.high) ? Range{kNull, kNull} : own);
  }

  static void scan(const Bits* data, int64_t count, Counts& counts) {
    const Float infinity = std::numeric_limits<Float>::infinity();
    Bits top;
    std::memcpy(&top, &infinity, sizeof top);
    for (int64_t at = 0; at < count; at += kRun) {
      const Tally<Bits> found = tally(data + at, std::min(kRun, count - at), top);
      const Range finite = found.low > found.high ? Range() : Range{value(found.low), value(found.high)};
      counts.add({found.nan, found.pos_inf, found.neg_inf, finite});
    }
  }

  template <class Result>
  static Result of(const at::Tensor& tensor) {
    Result result;
    const int64_t size = tensor.numel();
    if (size && size <= kLargestSerial && tensor.is_non_overlapping_and_dense()) {
      scan(static_cast<const Bits*>(tensor.const_data_ptr()), size, result);
    } else if (size) {
      const WithoutInterpreter others_may_run(size > kLargestSerial);
      std::mutex adding;
      auto rows = [&](char** data, const int64_t* strides, int64_t length, int64_t count) {
        Result own;
        for (int64_t row = 0; row < count; ++row) scan_row(data[0] + row * strides[1], strides[0], length, own);
        const std::lock_guard<std::mutex> lock(adding);
        result.add(own);
      };
      // With the dispatcher's threads, as the op itself had.
      at::TensorIteratorConfig().add_const_input(tensor).build().for_each(at::TensorIteratorBase::loop2d_t(rows));
    }
    return result;
  }

  template <class Result>
  static void scan_row(const char* start, int64_t stride, int64_t length, Result& result) {
    if (stride == sizeof(Bits)) return scan(reinterpret_cast<const Bits*>(start), length, result);
    constexpr int64_t kGathered = 256;
    Bits gathered[kGathered];
    for (int64_t at = 0; at < length; at += kGathered) {
      const int64_t count = std::min(kGathered, length - at);
      for (int64_t own = 0; own < count; ++own) std::memcpy(gathered + own, start + (at + own) * stride, sizeof(Bits));
      scan(gathered, count, result);
    }
  }
};

}  // namespace scanning

inline bool has_range(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kDouble;
}

inline bool can_scan(const at::Tensor& tensor) {
  if (!(is_plain(tensor) && tensor.is_cpu() && has_range(tensor.scalar_type())) || tensor.is_neg()) return false;
  int64_t last = tensor.storage_offset();  // its storage may have been freed under it, as FSDP does
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  const c10::StorageImpl* storage = storage_of(tensor);
  return !tensor.numel() || (storage->data() && (last + 1) * tensor.itemsize() <= storage->nbytes());
}

// A `Range` or `Counts`, of a tensor that one `can_scan`.
template <class Result>
Result scanned(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return scanning::Format<float, int32_t>::of<Result>(tensor);
    case at::kDouble: return scanning::Format<double, int64_t>::of<Result>(tensor);
    case at::kHalf: return scanning::Format<at::Half, int16_t>::of<Result>(tensor);
    default: return scanning::Format<at::BFloat16, int16_t>::of<Result>(tensor);
  }
}

// The fields of a `Summary`, or None if the tensor cannot be scanned here.
inline py::object summary_of(py::handle given) {
  const at::Tensor tensor = unwrapped(given);
  if (!can_scan(tensor)) return py::none();
  Counts counts{0, 0, 0, scanned<Range>(tensor)};
  if (!counts.finite.is_finite()) counts = scanned<Counts>(tensor);
  if (counts.finite.is_empty())
    return py::make_tuple(counts.nan, counts.pos_inf, counts.neg_inf, py::none(), py::none());
  return py::make_tuple(counts.nan, counts.pos_inf, counts.neg_inf, counts.finite.low, counts.finite.high);
}

// The joint range of those tensors that can be scanned here, or None, and a list of the others.
inline py::object range_of(py::handle tensors) {
  Range range;
  py::list others;
  for (const py::handle given : tensors) {
    const at::Tensor tensor = unwrapped(given);
    if (can_scan(tensor)) {
      range.add(scanned<Range>(tensor));
    } else {
      others.append(given);
    }
  }
  return py::make_tuple(range.is_empty() ? py::object(py::none()) : py::make_tuple(range.low, range.high), others);
}

}  // namespace opscope

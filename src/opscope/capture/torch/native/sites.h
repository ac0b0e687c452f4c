// Remembers what Python said of each op's place, sites and attributes, which is the same in every step.
#pragma once

#include "calls.h"
#include "lock.h"

namespace opscope {

// The arguments of a call that are no tensors.
struct Attributes {
  py::object pairs, json;
};

// False for a kind of value that is left to Python.
inline bool add_attribute(Digest& digest, const IValue& value) {
  auto put = [&](char tag, auto number) {
    uint64_t bits = 0;
    std::memcpy(&bits, &number, sizeof number);
    return digest.add(tag), digest.add(bits), true;
  };
  if (value.isInt()) return put('i', value.toInt());
  if (value.isNone()) return put('n', false);
  if (value.isDouble()) return put('d', value.toDouble());
  if (value.isBool()) return put('b', value.toBool());
  if (value.isDevice()) return put('v', value.toDevice().type()) && put('v', value.toDevice().index());
  if (value.isComplexDouble())
    return put('c', value.toComplexDouble().real()) && put('c', value.toComplexDouble().imag());
  if (value.isString()) return put('s', std::hash<std::string>()(value.toStringRef()));
  if (!value.isList()) return false;
  const c10::ArrayRef<IValue> items = value.toListRef();
  put('l', items.size());
  return std::all_of(items.begin(), items.end(), [&](const IValue& item) { return add_attribute(digest, item); });
}

// One that PyTorch has made a tensor of.
inline bool add_number(Digest& digest, size_t position, const at::Tensor& number) {
  uint64_t bits[2] = {};
  std::memcpy(bits, number.const_data_ptr(), std::min<size_t>(number.itemsize(), sizeof bits));
  for (const uint64_t part : {uint64_t{position}, static_cast<uint64_t>(number.scalar_type()), bits[0], bits[1]})
    digest.add(part);
  return true;
}

struct Site {
  py::object site;  // null until it is known
  int64_t id = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool has_gauge = false;
  bool differs = false;  // its own attributes are not those of its repeat
  const Attributes* compared = nullptr;
};

// The first, second, ... run of an op at one place within a step.
struct Repeat {
  c10::SmallVector<Site, 1> by_slot;
  std::shared_ptr<const Attributes> attributes;  // of its latest run
  Digest digest;
};

struct Place {
  std::array<const void*, 4> key;
  py::object place, repeats, kept;
  bool is_forward;
  c10::SmallVector<Repeat, 1> by_count;
  Place* next = nullptr;  // that followed it last time, and likely will again
};

class Sites {
 public:
  explicit Sites(const py::object& link)
      : place_(link.attr("place")),
        site_(link.attr("site")),
        skips_gauge_(link.attr("skips_gauge")),
        attributes_(link.attr("attributes")) {}

  // `behind` is the forward op of a gradient op.
  Place& place(const Op& op, py::handle stack, py::handle scope, py::handle behind) {
    const Key key{&op, stack.ptr(), scope.ptr(), behind.ptr()};
    Place* place = last_ && last_->next && last_->next->key == key ? last_->next : &find(key, op, stack, scope, behind);
    if (last_) last_->next = place;
    // By its turn in the next step, a place has long left the processor's cache.
    for (size_t at = 0; at < sizeof(Place); at += 64) __builtin_prefetch(reinterpret_cast<char*>(place->next) + at);
    return *(last_ = place);
  }

  // Null if it has no site yet, or one that is watched or due to be gauged. A slot of -1 is for an op with no output.
  Site* site(Hold& hold, Place& place, size_t count, int slot, at::ScalarType dtype) {
    auto& by_slot = repeat(place, count).by_slot;
    if (by_slot.size() <= static_cast<size_t>(std::max(slot, 0))) by_slot.resize(std::max(slot, 0) + 1);
    Site& known = by_slot[std::max(slot, 0)];
    if (known.site && known.dtype == dtype) return unless_gauged(hold, known);
    hold.take();
    const py::object none = py::none();
    const py::object found = slot < 0 ? call(site_, place.place, py::int_(count), none, none)
                                      : call(site_, place.place, py::int_(count), py::int_(slot), wrapped(dtype));
    if (found.is_none()) return nullptr;
    return unless_gauged(hold, known = Site{found, as_integer(found.attr("id")), dtype, !found.attr("gauge").is_none()});
  }

  void compare_attributes(Hold& hold, Place& place, size_t count, const Call& own, Digest digest) {
    Repeat& known = repeat(place, count);
    if (!known.attributes || !(known.digest == digest)) {
      known.attributes = attributes(hold, own, digest), known.digest = digest;
      for (Site& site : known.by_slot) site.compared = nullptr;
    }
    for (Site& site : known.by_slot) {
      if (!site.site || site.compared) continue;
      site.differs = known.attributes->pairs.not_equal(get(site.site, NAME("attributes")));
      site.compared = known.attributes.get();
    }
  }

 private:
  static constexpr size_t kMostAttributeBytes = 1 << 18;
  using Key = std::array<const void*, 4>;

  struct KeyHash {
    size_t operator()(const Key& key) const {
      uint64_t hash = 0;
      for (const void* part : key) hash = mixed(hash, reinterpret_cast<uintptr_t>(part));
      return hash;
    }
  };

  Place& find(const Key& key, const Op& op, py::handle stack, py::handle scope, py::handle behind) {
    if (const auto known = places_.find(key); known != places_.end()) return *known->second;
    const py::tuple found = call(place_, op.described, stack, scope, behind);
    std::unique_ptr<Place>& place = places_[key];
    if (!place) {
      const py::object own = found[0];
      place.reset(new Place{key, own, own.attr("repeats"), py::make_tuple(scope, behind), is_true(found[1])});
    }
    return *place;
  }

  Site* unless_gauged(Hold& hold, Site& known) {
    if (!known.has_gauge) return &known;
    hold.take();
    return is_true(call(skips_gauge_, known.site)) ? &known : nullptr;
  }

  static Repeat& repeat(Place& place, size_t count) {
    if (place.by_count.size() <= count) place.by_count.resize(count + 1);
    return place.by_count[count];
  }

  // An optimizer gives each weight the same numbers.
  std::shared_ptr<const Attributes> attributes(Hold& hold, const Call& own, Digest digest) {
    digest.add(reinterpret_cast<uintptr_t>(own.op));
    if (const auto known = recent_.find(digest); known != recent_.end()) return known->second;
    hold.take();
    const auto [args, kwargs] = own.python_arguments();
    const py::tuple found = call(attributes_, own.op->described, args, kwargs);
    const size_t size = py::len(found[1]);
    if ((recent_bytes_ += size) > kMostAttributeBytes) recent_.clear(), recent_bytes_ = size;
    return recent_[digest] = std::make_shared<Attributes>(Attributes{found[0], found[1]});
  }

  const py::object place_, site_, skips_gauge_, attributes_;
  ska::flat_hash_map<Key, std::unique_ptr<Place>, KeyHash> places_;
  ska::flat_hash_map<Digest, std::shared_ptr<const Attributes>, Digest::Hash> recent_;
  size_t recent_bytes_ = 0;
  Place* last_ = nullptr;
};

}  // namespace opscope

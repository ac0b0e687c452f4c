// Remembers what Python said of each op's place, sites and attributes, which is the same in every step.
#pragma once

#include "calls.h"

namespace opscope {

// The arguments of a call that are no tensors.
struct Attributes {
  std::string key;
  py::object pairs, json;
};

// Bytes that tell one set of attributes from another.
class AttributeKey {
 public:
  bool add(const IValue& value) {
    if (value.isInt()) return put('i', value.toInt());
    if (value.isNone()) return put('n', false);
    if (value.isDouble()) return put('d', value.toDouble());
    if (value.isBool()) return put('b', value.toBool());
    if (value.isDevice()) return put('v', static_cast<int>(value.toDevice().type())) && put('v', value.toDevice().index());
    if (value.isComplexDouble()) return put('c', value.toComplexDouble());
    if (value.isString()) {
      const std::string& text = value.toStringRef();
      put('s', text.size());
      bytes_.append(text.begin(), text.end());
      return true;
    }
    if (!value.isList()) return false;
    const c10::ArrayRef<IValue> items = value.toListRef();
    return put('l', items.size()) && std::all_of(items.begin(), items.end(), [&](auto& item) { return add(item); });
  }

  bool add_number(size_t position, const at::Tensor& number) {
    put('t', position) && put('t', number.scalar_type());
    const char* data = static_cast<const char*>(number.const_data_ptr());
    bytes_.append(data, data + number.itemsize());
    return true;
  }

  std::string_view bytes() const { return {bytes_.data(), bytes_.size()}; }

 private:
  template <class Value>
  bool put(char tag, Value value) {
    bytes_.push_back(tag);
    bytes_.append(reinterpret_cast<const char*>(&value), reinterpret_cast<const char*>(&value + 1));
    return true;
  }

  c10::SmallVector<char, 128> bytes_;
};

struct Site {
  py::object site;  // null until it is known
  int64_t id = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool differs = false;  // its own attributes are not those of its repeat
  const Attributes* compared = nullptr;
};

// The first, second, ... run of an op at one place within a step.
struct Repeat {
  c10::SmallVector<Site, 1> by_slot;
  std::shared_ptr<const Attributes> attributes;  // of its latest run
};

struct Place {
  py::object place, repeats, kept;
  bool is_forward;
  std::vector<Repeat> by_count;
};

class Sites {
 public:
  explicit Sites(const py::object& link)
      : place_(link.attr("place")), site_(link.attr("site")), attributes_(link.attr("attributes")) {}

  // `behind` is the forward op of a gradient op.
  Place& place(const Op& op, py::handle stack, py::handle scope, py::handle behind) {
    const Key key{&op, stack.ptr(), scope.ptr(), behind.ptr()};
    if (const auto known = places_.find(key); known != places_.end()) return *known->second;
    const py::tuple found = call(place_, op.described, stack, scope, behind);
    std::unique_ptr<Place>& place = places_[key];
    if (!place) {
      const py::object own = found[0];
      place.reset(new Place{own, own.attr("repeats"), py::make_tuple(scope, behind), is_true(found[1])});
    }
    return *place;
  }

  // The rest change the place, so the session's lock is held.

  // Null if it has no site yet, or one that is watched. A slot of -1 is for an op with no output.
  Site* site(Place& place, size_t count, int slot, at::ScalarType dtype) {
    auto& by_slot = repeat(place, count).by_slot;
    if (by_slot.size() <= static_cast<size_t>(std::max(slot, 0))) by_slot.resize(std::max(slot, 0) + 1);
    Site& known = by_slot[std::max(slot, 0)];
    if (known.site && known.dtype == dtype) return &known;
    const py::object none = py::none();
    const py::object found = slot < 0 ? call(site_, place.place, py::int_(count), none, none)
                                      : call(site_, place.place, py::int_(count), py::int_(slot), wrapped(dtype));
    return found.is_none() ? nullptr : &(known = Site{found, as_integer(found.attr("id")), dtype});
  }

  void compare_attributes(Place& place, size_t count, const Call& own, std::string_view key) {
    Repeat& known = repeat(place, count);
    if (!known.attributes || known.attributes->key != key) {
      known.attributes = attributes(own, key);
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

  static Repeat& repeat(Place& place, size_t count) {
    if (place.by_count.size() <= count) place.by_count.resize(count + 1);
    return place.by_count[count];
  }

  // An optimizer gives each weight the same numbers.
  std::shared_ptr<const Attributes> attributes(const Call& own, std::string_view key) {
    std::string whole(key);
    whole.append(reinterpret_cast<const char*>(&own.op), sizeof own.op);
    if (const auto known = recent_.find(whole); known != recent_.end()) return known->second;
    const auto [args, kwargs] = own.python_arguments();
    const py::tuple found = call(attributes_, own.op->described, args, kwargs);
    if ((recent_bytes_ += whole.size()) > kMostAttributeBytes) recent_.clear(), recent_bytes_ = 0;
    return recent_[whole] = std::make_shared<Attributes>(Attributes{std::string(key), found[0], found[1]});
  }

  const py::object place_, site_, attributes_;
  ska::flat_hash_map<Key, std::unique_ptr<Place>, KeyHash> places_;
  ska::flat_hash_map<std::string, std::shared_ptr<const Attributes>> recent_;
  size_t recent_bytes_ = 0;
};

}  // namespace opscope

// Adds events to the writer's buffer, packed as `recording/buffer.py` packs them.
#pragma once

#include "lock.h"
#include "ranges.h"

namespace opscope {

// Its `CELLS`.
struct Cells {
  double site, step, time, duration, input_count, dimensions, nan, pos_inf, neg_inf, low, high;
};

// The rows of one op. The session's lock is held.
class Rows {
 public:
  explicit Rows(const Slots& writer)
      : events_(writer[NAME("events")]),
        buffer_{events_},
        cells_(buffer_[NAME("cells")]),
        inputs_(buffer_[NAME("inputs")]),
        shapes_(buffer_[NAME("shapes")]),
        offset_(as_integer(buffer_[NAME("offset")])) {
    TORCH_CHECK(PyByteArray_Check(cells_.ptr()) && PyByteArray_Check(inputs_.ptr()) &&
                PyByteArray_Check(shapes_.ptr()));
  }

  int64_t count() const { return PyByteArray_GET_SIZE(cells_.ptr()) / sizeof(Cells); }

  // Returns its `seq`.
  int64_t add(const Cells& cells, c10::IntArrayRef inputs, c10::IntArrayRef shape) {
    append(inputs_, inputs.data(), inputs.size() * sizeof(int64_t));
    append(shapes_, shape.data(), shape.size() * sizeof(int64_t));
    append(cells_, &cells, sizeof cells);
    return offset_ + count() - 1;
  }

  int64_t next_seq() const { return offset_ + count(); }

  // Of an event that the writer holds back. With no range, it reads as not measured.
  void set_range(int64_t seq, const Range* range) {
    const bool is_in_order = PyDict_Size(buffer_[NAME("offsets")].ptr()) == 1;
    const int64_t row = is_in_order ? seq - offset_ : as_integer(call(get(events_, NAME("position")), py::int_(seq)));
    if (row < 0 || row >= count()) return;
    const double bad = range ? 0 : kNull;
    const double summary[] = {bad, bad, bad, range ? range->low : kNull, range ? range->high : kNull};
    char* const end = PyByteArray_AS_STRING(cells_.ptr()) + (row + 1) * sizeof(Cells);
    std::memcpy(end - sizeof summary, summary, sizeof summary);
  }

  // Gives the last row one of the columns that are mostly null.
  void add_rare(Hold& hold, PyObject* column, py::handle value) {
    const py::handle rare = buffer_[NAME("rare")];
    if (!PyDict_GetItem(rare.ptr(), column)) hold.take();
    const py::object by_row = owned(PyObject_GetItem(rare.ptr(), column));
    checked(PyDict_SetItem(by_row.ptr(), py::int_(count() - 1).ptr(), value.ptr()));
  }

 private:
  static void append(py::handle bytes, const void* data, size_t size) {
    if (!size) return;
    const Py_ssize_t end = PyByteArray_GET_SIZE(bytes.ptr());
    checked(PyByteArray_Resize(bytes.ptr(), end + size));
    std::memcpy(PyByteArray_AS_STRING(bytes.ptr()) + end, data, size);
  }

  const py::handle events_;
  const Slots buffer_;
  const py::handle cells_, inputs_, shapes_;
  const int64_t offset_;
};

}  // namespace opscope

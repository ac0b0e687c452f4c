// Tells one Python stack from another, by the instructions that its frames are at.
#pragma once

#include "tensors.h"

extern "C" const void* opscope_innermost(PyThreadState* thread);
extern "C" int opscope_instructions(PyThreadState* thread, const void** end, const void** found, int most);

namespace opscope {

// The frames up to the present call of a module. They stand still, so an op's walk can end there.
struct Prefix {
  const void* innermost = nullptr;
  Digest digest;
};

inline thread_local Prefix prefix;

// None if there are too many frames beyond the prefix.
inline std::optional<Prefix> present_stack() {
  constexpr int kMostFrames = 384;
  const void* found[kMostFrames];
  PyThreadState* const thread = PyThreadState_Get();
  Prefix own = prefix;
  const int depth = opscope_instructions(thread, &own.innermost, found, kMostFrames);
  if (depth < 0) return std::nullopt;
  if (!own.innermost) own.digest = {};
  for (int at = depth; at--;) own.digest.add(reinterpret_cast<uintptr_t>(found[at]));
  own.innermost = opscope_innermost(thread);
  return own;
}

// A code object ends in its instructions.
inline bool is_running(py::handle code) {
  const void *end = nullptr, *instruction = nullptr;
  opscope_instructions(PyThreadState_Get(), &end, &instruction, 1);
  const uintptr_t size = Py_TYPE(code.ptr())->tp_basicsize + Py_SIZE(code.ptr()) * Py_TYPE(code.ptr())->tp_itemsize;
  return reinterpret_cast<uintptr_t>(instruction) - reinterpret_cast<uintptr_t>(code.ptr()) < size;
}

}  // namespace opscope

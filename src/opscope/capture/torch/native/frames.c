// Reads the interpreter's own frames. The public API would make an object of each, which costs more than a small op.
// CPython's internal headers are not valid C++.

#define Py_BUILD_CORE
#include <Python.h>

#ifdef Py_GIL_DISABLED
#error "the native tap relies on the interpreter lock"
#endif

#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define INNERMOST(thread) (thread)->current_frame
#define INSTRUCTION(frame) (frame)->instr_ptr
#else
#define INNERMOST(thread) (thread)->cframe->current_frame
#define INSTRUCTION(frame) (frame)->prev_instr
#endif

const void *opscope_innermost(PyThreadState *thread) { return INNERMOST(thread); }

// The address of the instruction that each frame is at, innermost first, until `*end` or else to the outermost, which
// sets that to null. Returns how many, or -1 if there are more.
int opscope_instructions(PyThreadState *thread, const void **end, const void **found, int most) {
  int count = 0;
  const struct _PyInterpreterFrame *frame = INNERMOST(thread);
  for (; frame && frame != *end; frame = frame->previous) {
    if (count == most) return -1;
    found[count++] = INSTRUCTION(frame);
  }
  *end = frame;
  return count;
}

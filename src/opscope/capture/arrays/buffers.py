"""Notices NumPy reading an array. It uses the buffer protocol, which is a C slot that no Python patch reaches."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opscope.capture.failures import pass_on_signal

_GET_BUFFER = 1  # Py_bf_getbuffer
_AS_BUFFER = 20  # the index of tp_as_buffer among the words of a type object
_Slot = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_in_use: list[Any] = []  # another thread may be inside one when it is taken out


@contextmanager
def on_buffer_read(
    array_type: type, notice: Callable[[Any], object], postpone: Callable[[BaseException], None]
) -> Iterator[None]:
    """While it is in place, `memoryview` of an array with no buffer raises SystemError, not its own error."""
    address = _get_slot(array_type, _GET_BUFFER)
    table = ctypes.cast(id(array_type), ctypes.POINTER(ctypes.c_void_p))[_AS_BUFFER]
    slot = ctypes.c_void_p.from_address(table) if address and table else None
    if slot is None or slot.value != address:
        raise RuntimeError("this Python lays out its types in another way")
    original = _Slot(address)

    def get_buffer(array: Any, view: int, flags: int) -> int:
        """Nothing can be raised from here. After a failure NumPy asks `__array__`, where it can."""
        try:
            notice(array)
            try:
                return int(original(array, view, flags))
            except Exception as error:
                pass_on_signal(error)
        except BaseException as interruption:
            postpone(interruption)
        return -1

    _in_use.append(_Slot(get_buffer))
    slot.value = ctypes.cast(_in_use[-1], ctypes.c_void_p).value
    try:
        yield
    finally:
        slot.value = address

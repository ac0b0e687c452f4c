"""Notices a non-finite value leaving JAX: into a Python number, a NumPy array or text."""

import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from opscope.capture.arrays.buffers import on_buffer_read
from opscope.capture.jax import private
from opscope.capture.jax.context import Context
from opscope.capture.jax.value_records import to_host
from opscope.capture.patches import Function, patch
from opscope.capture.sites import OpType
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stop import is_cleaning_up
from opscope.recording.summary import UNMEASURED
from opscope.recording.vocabulary import Kind, Phase

_NAMES = {
    "__float__": "float", "__int__": "int", "__index__": "int", "__bool__": "bool", "__complex__": "complex",
    "__format__": "print", "__str__": "print", "__repr__": "print", "_item": "item", "tolist": "tolist",
}  # fmt: skip
_SAVES = ("__reduce__", "tobytes")


class ReadOuts:
    """Installed only once some array has a non-finite history, so a program with none pays nothing."""

    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session

    def install(self, undo: ExitStack) -> None:
        def host_value(fetch: Function, array: Any) -> Any:
            self._context.raise_postponed()
            self._read(array)
            if not self._context.thread.is_hidden:
                self._context.run_pending()
            return fetch(array)

        with self._session.feature("jax", "what is printed or read into Python", hides_harm=True):
            patch(undo, *private.host_value(), host_value)
        with self._session.bookkeeping("what NumPy reads"):
            undo.enter_context(on_buffer_read(private.ArrayImpl, self._read, self._context.postpone))

    def _read(self, value: Any) -> None:
        context = self._context
        if context.thread.is_hidden or (record := context.records.find(value)) is None:
            return
        if context.updates and context.journal.is_state(value) and is_cleaning_up():
            with self._session.bookkeeping("a read-out"):
                context.updates.settle()  # the program has gone on to save, so the step is over
            context.run_pending()
            record = context.records.find(value) or record
        if record.taint is None or (name := _reader(sys._getframe())) is None or not self._session.is_in_window:
            return
        with context.hidden(), self._session.bookkeeping("a read-out"):
            spot, array = context.locator.here(), to_host(value)
            if spot is None or array is None or record.seq is None:
                return
            if name in _SAVES:
                if context.journal.is_state(value):
                    context.harm.saving()
                for flow in record.taint.flows[:1]:
                    context.follower.returns.left(flow, array, self._session.steps.current)
                return
            name = _NAMES.get(name, "numpy")
            site = context.locator.only_site(spot, OpType(name, name, Kind.READ), Phase.FORWARD, None)
            seq = context.events.add(site, (record.seq,), None, None, UNMEASURED, [])
            context.harm.read_out(record.taint, array, site.place.stack, (seq, site), name)


def _reader(frame: FrameType | None) -> str | None:
    """The method that the program called. None if JAX reads the array for itself, as when it compiles a constant."""
    name = ""
    while frame is not None and frame.f_code.co_filename.startswith((OWN_FOLDER, private.FOLDER)):
        code = frame.f_code
        if not code.co_filename.startswith((OWN_FOLDER, *private.READERS)):
            return None
        name, frame = code.co_name if code.co_name in (*_NAMES, *_SAVES) else name, frame.f_back
    return name

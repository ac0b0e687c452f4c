"""Reads a variable before an eager op writes it, since the op callback comes too late for that."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from opscope.capture.arrays.values import is_number
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.tensors import ValueRecord

# To hold a value makes the op copy it. A larger one is held only if there is reason to doubt the write.
_MOST_HELD_ANYWAY = 2**16


class _Held(threading.local):
    values: dict[ValueRecord, Any] | None = None


class Writes:
    def __init__(self, context: Context) -> None:
        self._context, self._session, self._held = context, context.session, _Held()

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(private.around_variable_ops(self._execute))

    def take(self) -> dict[ValueRecord, Any]:
        """The old values of the variables that this thread's op has just written."""
        values, self._held.values = self._held.values, None
        return values or {}

    def _execute(self, execute: Callable[..., Any], runtime: Any, op_type: str, *arguments: Any) -> Any:
        if ops.writes_variables(op_type):
            thread, session, self._held.values = self._context.locator.thread, self._session, None
            if thread.is_ours and not thread.is_hidden and session.is_in_window and not session.options.keep_going:
                with session.bookkeeping("a variable's old value"):
                    self._held.values = self._old_values(arguments)
        return execute(runtime, op_type, *arguments)

    def _old_values(self, arguments: tuple[Any, ...]) -> dict[ValueRecord, Any]:
        context, values = self._context, {}
        given = [own for own in arguments if type(own) is private.EagerTensor]
        is_doubtful = context.journal.is_armed or context.backlog.is_needed or self._session.is_stopping
        is_doubtful = is_doubtful or any(known and known.taint for known in map(context.tensors.find, given))
        for handle in (own for own in given if private.dtype_of(own) == "resource"):
            known = context.tensors.find(handle) or context.tensors.resource(handle)
            if known.dtype is None or (known.is_large and not is_doubtful):
                continue
            is_initialised = known.seq is not None or private.is_initialised(handle)
            if is_initialised and is_number(private.dtype_name(known.dtype)):
                value = values[known] = private.run_op("ReadVariableOp", 1, [handle], ("dtype", known.dtype))[0]
                known.is_large = math.prod(private.shape_of(value)) > _MOST_HELD_ANYWAY
        return values

"""The dispatch mode. Every op of a thread passes through it, or else those that the native tap leaves to Python."""

import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from torch import Tensor

from opscope.capture.session import Session
from opscope.capture.torch import private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.calls import Call
from opscope.capture.torch.exactness import run_as_without_mode
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.ops import Op, operands
from opscope.capture.torch.parts import parts_of
from opscope.capture.torch.private import mode_count
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.storages import size_of

_NO_KWARGS: dict[str, Any] = {}
_JUST_TENSOR = (Tensor,)


class RecordingMode(private.DispatchMode):
    """Whatever goes wrong in recording an op, the op itself runs exactly once and its result is returned."""

    def __init__(self, session: Session, locator: Locator, recorder: Recorder, backups: Backups) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session, self._locator, self._recorder, self._backups = session, locator, recorder, backups
        self._backlog = recorder.backlog
        private.hide_from_compiler(self.__torch_dispatch__.__code__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so torch.compile goes on compiling

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, run: Callable[[], Any] | None = None
    ) -> Any:
        """The native tap gives the means to `run` the op."""
        kwargs = kwargs or _NO_KWARGS
        session = self._session
        if not session.is_open or (mode_count() and private.is_tracing()):
            return run() if run else func(*args, **kwargs)
        if types and types != _JUST_TENSOR:
            if any(map(private.is_wrapper_subclass, types)):
                return NotImplemented  # the subclass runs it as ops on plain tensors, which come back here
            if private.FAKE_TENSOR in types:
                return run() if run else func(*args, **kwargs)
        op = call = parts = None
        with session.lock:
            try:
                op = self._locator.describe(func)
                if op.is_recorded:
                    place = self._locator.place(op, sys._getframe().f_back)
                    if not session.is_in_window or self._backlog.is_capturing:
                        self._locator.begin_counting_nodes()
                    elif not (op.writes and self._backups.is_on and (parts := self.back_up(op, args, kwargs))):
                        call = self._recorder.begin(op, place, args, kwargs)
            except Exception as error:
                self.failed(func, error)
        if session.needs_attention:
            self.run_pending()
        if op is None:
            return run() if run else func(*args, **kwargs)
        if parts:
            for part in parts:
                self.__torch_dispatch__(func, types, part, kwargs)
            return None
        started = perf_counter_ns()
        try:
            result = run() if run else run_as_without_mode(op, args, kwargs)
        except Exception:
            if call is not None:
                self._note_refusal(call)
            raise
        duration = perf_counter_ns() - started
        with session.lock:
            try:
                if call is not None:
                    call.started, call.duration = started, duration
                    self._recorder.end(call, result)
            except Exception as error:
                self.failed(func, error)
        if session.needs_attention:
            self.run_pending()
        return result

    def run_pending(self) -> None:
        self._session.run_pending()

    def back_up(self, op: Op, args: Any, kwargs: dict[str, Any]) -> list[list[Any]]:
        """If it writes too much for that, this only gives the arguments of its parts."""
        backups, written = self._backups, operands(op, args, kwargs)[1]
        needed = size_of(filter(backups.lacks_contents, written)) if backups.is_update_large else 0
        if needed > backups.budget and (parts := parts_of(op, args, kwargs, backups.budget)):
            return parts
        if backups.size and backups.size + needed > backups.budget:
            backups.settle(
                may_be_spoilt=self._recorder.memories.has_unintended,
                is_unrepaired=bool(self._recorder.tracker.harm.spoilt_state),
            )
        for tensor in written:
            backups.will_write(tensor)
        return []

    def _note_refusal(self, call: Call) -> None:
        with self._session.lock, private.unobserved():
            try:
                self._recorder.lookups.failed(call.op, call.place, call.args)
                self._recorder.tracker.refusals.op_failed(call)
            except Exception as error:
                self.failed(call.op.type.kernel, error)

    def failed(self, func: Any, error: Exception) -> None:
        self._recorder.has_missed_ops = True
        self._session.failed(str(func), error)

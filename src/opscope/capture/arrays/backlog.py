"""Eager ops on an accelerator that have run, and have yet to be recorded: to look at a result is to wait for it.

The sum of each result is started on the device at once. Many sums are fetched together, and then the ops are recorded
in their order. Only a result whose sum is not finite is copied to the host.
"""

import functools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from opscope.capture.moment import Clock, Moment
from opscope.capture.session import Session

_FOR_TESTS = "OPSCOPE_CPU_AS_ACCELERATOR"
_MOST_OPS = 1024
_MOST_ELEMENTS = 2**25  # that are kept alive


class Sums(Protocol):
    def has_accelerator(self) -> bool: ...

    def start(self, array: Any) -> Any:
        """Its sum, on its device and without a wait. None if it has none."""

    def fetch(self, sums: Sequence[Any]) -> Sequence[float]: ...


class Backlog:
    """`hidden` keeps what is done with the framework out of the recording."""

    def __init__(
        self, session: Session, clock: Clock, sums: Sums, hidden: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.finite: set[int] = set()  # while ops are being recorded, the ids of the arrays that need no look
        self._session, self._clock, self._sums, self._hidden = session, clock, sums, hidden
        self._ops: list[tuple[Moment, Callable[[], object]]] = []
        self._started: list[tuple[Any, Any]] = []
        self._elements = 0

    @functools.cached_property
    def is_needed(self) -> bool:
        """Ask once an op has run. Whoever wants values or statistics of each op has to wait for each."""
        session = self._session
        wants_values = session.options.watch or session.options.detail == "stats" or session.observers
        return not wants_values and (bool(os.environ.get(_FOR_TESTS)) or self._sums.has_accelerator())

    def add(self, record: Callable[[], object], arrays: Iterable[Any]) -> None:
        """Callers hold the session's lock, and have marked the results so that asking about one settles it."""
        for array in arrays:
            if (total := self._sums.start(array)) is not None:
                self._started.append((array, total))
                self._elements += math.prod(array.shape)
        self._ops.append((self._clock.now(), record))
        if len(self._ops) >= _MOST_OPS or self._elements >= _MOST_ELEMENTS:
            self.settle()

    def settle(self) -> None:
        if not self._ops:
            return
        with self._session.bookkeeping("a batch of ops"), self._hidden(), self._clock.turned_back():
            ops, started = self._ops, self._started
            self._ops, self._started, self._elements = [], [], 0
            try:
                totals = self._sums.fetch([total for _, total in started]) if started else ()
                self.finite = {id(own) for (own, _), total in zip(started, totals, strict=True) if math.isfinite(total)}
                for moment, record in ops:
                    self._clock.turn_to(moment)
                    record()
            finally:
                self.finite = set()

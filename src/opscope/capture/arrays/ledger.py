"""When the rows of a step are written: at once in trace mode, and in guard mode only if the step does harm."""

from collections import deque
from collections.abc import Callable
from typing import Any

from opscope.capture.session import Session

_MOST_HELD = 100_000  # a longer step loses its start

_Held = deque[tuple[Callable[..., object], tuple[Any, ...]]]


class Ledger:
    """Callers hold the session's lock. The step before is held too, as an update is judged once its step is over."""

    def __init__(self, session: Session) -> None:
        self._session, self._writer, self._guards = session, session.writer, session.options.guards
        self._held: dict[int, _Held] = {}
        self._harmful_step: int | None = None

    @property
    def is_holding(self) -> bool:
        return self._guards and self._harmful_step != self._session.steps.current

    def do(self, write: Callable[..., object], *arguments: Any) -> None:
        if not self.is_holding:
            write(*arguments)
            return
        step = self._session.steps.current
        if step not in self._held:
            self._held = {own: held for own, held in self._held.items() if own == step - 1}
            self._held[step] = deque(maxlen=_MOST_HELD)
        self._held[step].append((write, arguments))

    def add_event(self, *row: Any) -> int:
        """As the writer's, except that the row may be held."""
        if not self.is_holding:
            return self._writer.add_event(*row)
        seq = self._writer.reserve(1)
        self.do(self._writer.add_reserved_event, seq, *row)
        return seq

    def release(self, born_in: int) -> None:
        """Harm was done. Write what is held from that step on, and the rest of this step as it comes."""
        held, self._held, self._harmful_step = self._held, {}, self._session.steps.current
        for step in (step for step in held if step >= born_in):
            for write, arguments in held[step]:
                write(*arguments)

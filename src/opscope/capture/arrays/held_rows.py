"""When the rows of a step are written: at once in trace mode, and in guard mode only if the step does harm."""

from collections import deque
from collections.abc import Callable
from typing import Any

from opscope.capture.arrays.values import Array
from opscope.capture.session import Session

# A longer step loses its start.
_MOST_HELD = 100_000
_MOST_HELD_BYTES = 2**28


class _Held(deque[tuple[Callable[..., object], tuple[Any, ...], int]]):
    size = 0


class HeldRows:
    """Callers hold the session's lock. The step before is held too, as an update is judged once its step is over."""

    def __init__(self, session: Session) -> None:
        self._session, self._writer, self._guards = session, session.writer, session.options.guards
        self._held: dict[int, _Held] = {}
        self._harmful_step: int | None = None

    @property
    def is_holding(self) -> bool:
        return self._guards and self._harmful_step != self._session.steps.current

    def do(self, write: Callable[..., object], *arguments: Any, size: int = 0) -> None:
        """`size` is that of the arrays which it keeps alive."""
        if not self.is_holding:
            write(*arguments)
            return
        step = self._session.steps.current
        if step not in self._held:
            self._held = {own: held for own, held in self._held.items() if own == step - 1}
            self._held[step] = _Held()
        held = self._held[step]
        held.append((write, arguments, size))
        held.size += size
        while len(held) > _MOST_HELD or (held.size > _MOST_HELD_BYTES and len(held) > 1):
            held.size -= held.popleft()[2]

    def do_with(self, write: Callable[[Array | None], object], array: Array | None) -> None:
        """What is held is a copy, since the memory may be the program's to change or unmap."""
        if array is not None and self.is_holding:
            self.do(write, array.copy(), size=array.nbytes)
        else:
            self.do(write, array)

    def add_event(self, *row: Any) -> int:
        """As the writer's, except that the row may be held."""
        if not self.is_holding:
            return self._writer.add_event(*row)
        seq = self._writer.reserve(1)
        self.do(self._writer.add_reserved_event, seq, *row)
        return seq

    def release(self, first_step: int) -> None:
        """Harm was done. Write what is held from that step on, and the rest of this step as it comes."""
        held, self._held, self._harmful_step = self._held, {}, self._session.steps.current
        for step in (step for step in held if step >= first_step):
            for write, arguments, _ in held[step]:
                write(*arguments)

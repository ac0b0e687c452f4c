"""What the native tap asks of guard mode, for the few ops that need more than an entry."""

from collections.abc import Callable
from typing import Any

from opscope.capture.allowance import allowance
from opscope.capture.torch.guard import tape as taping
from opscope.capture.torch.guard.entries import Taped
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.native_tape import NativeTape
from opscope.capture.torch.guard.taper import Open, Taper
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.links import Link
from opscope.capture.torch.ops import Op


class TapingLink(Link):
    entries_between_counts, bytes_between_counts = 4 * taping.ENTRIES_BETWEEN_COUNTS, taping.BYTES_BETWEEN_COUNTS

    def __init__(self, tracer: Tracer, taper: Taper, mode: TapingMode, poll: Callable[[], None]) -> None:
        super().__init__(tracer.session, tracer.locator, taper.tape.backups, mode)
        self.taper, self.locals = taper, (taper.thread, taper.own, allowance)
        self._taping_mode, self._poll = mode, poll

    def _needs_python(self, op: Op, func: Any) -> bool:
        return op.asserted > 0

    def failed(self, name: str, error: Exception) -> None:
        self.taper.failed(error)

    def poll(self) -> None:
        self._poll()

    def count(self, tape: NativeTape) -> None:
        self.taper.count(tape)

    def prepare(self, tape: NativeTape, number: int, args: Any, kwargs: dict[str, Any]) -> None:
        self._taping_mode.prepare(*_opened(tape, number), args, kwargs)

    def conclude(self, tape: NativeTape, number: int, args: Any, _: Any, result: Any, has_results: bool) -> None:
        opened, action = _opened(tape, number)
        if not has_results:
            with self.session.lock:
                opened.entry.results = tape.produced(result, opened.entry)
        self._taping_mode.conclude(opened, action.op, args, result)

    def refused(self, tape: NativeTape, number: int, args: Any, kwargs: dict[str, Any]) -> None:
        self.taper.refused(_opened(tape, number)[0], [*args, *kwargs.values()])


def _opened(tape: NativeTape, number: int) -> tuple[Open, Taped]:
    opened = Open(tape, *tape.entry_at(number))
    assert isinstance(opened.entry.action, Taped)
    return opened, opened.entry.action

"""Numbers the stacks that an overview refers to, so that each stack and each frame is held once."""

from opscope.analysis.catalog import MissingRow
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.results import Call

_DEEPEST = 80
_CUT = Call("", None, "…", "python", None)


class StackTable:
    def __init__(self) -> None:
        self._calls: dict[Call, int] = {}
        self._stacks: dict[tuple[int, ...], int] = {}
        self._numbers: dict[tuple[str, int], int] = {}
        self._texts: dict[tuple[str, int], list[str]] = {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls)

    @property
    def stacks(self) -> list[list[int]]:
        return list(map(list, self._stacks))

    def number(self, process: Process, stack: int) -> int:
        """A stack that is very deep, as in recursion, keeps its two ends."""
        if (process.own, stack) not in self._numbers:
            calls = self._calls_in(process, stack)
            if len(calls) > _DEEPEST:
                calls[_DEEPEST // 2 : -_DEEPEST // 2] = [_CUT]
            numbers = tuple(self._calls.setdefault(call, len(self._calls)) for call in calls)
            self._numbers[process.own, stack] = self._stacks.setdefault(numbers, len(self._stacks))
        return self._numbers[process.own, stack]

    def _calls_in(self, process: Process, stack: int) -> list[Call]:
        """Empty if a damaged segment took a part of it."""
        try:
            process.load("frames", frames := process.row("stacks", stack)["frames"])
            return [self.call(process, frame) for frame in frames]
        except MissingRow:
            return []

    def call(self, process: Process, frame: int) -> Call:
        row = process.row("frames", frame)
        file, lines = process.row("files", row["file"]), self.text(process, row["file"])
        text = lines[row["line"] - 1].strip() if 0 < (row["line"] or 0) <= len(lines) else None
        return Call(file["path"], row["line"], row["function"], file["owner"], text)

    def text(self, process: Process, file: int) -> list[str]:
        if (process.own, file) not in self._texts:
            self._texts[process.own, file] = process.lines(file)
        return self._texts[process.own, file]

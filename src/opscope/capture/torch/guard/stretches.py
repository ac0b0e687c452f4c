"""Bounds the memory that a taped update keeps, by checking it in *stretches*, each on a tape of its own."""

from collections.abc import Callable
from typing import Any

from opscope.capture.torch.guard.tape import Tape
from opscope.capture.torch.ops import Op, operands
from opscope.capture.torch.parts import parts_of
from opscope.capture.torch.storages import size_of


class Stretches:
    """Of one update. `end_tape` is None inside a backward pass, whose replay needs the tape whole."""

    def __init__(self, end_tape: Callable[[], object] | None) -> None:
        self._end_tape = end_tape
        self._read_bytes = 0  # since the last count of what the update has replaced
        self._replaced_bytes = 0

    def make_room(self, tape: Tape, op: Op, args: Any, kwargs: dict[str, Any]) -> list[list[Any]]:
        """Before an op. If that is too large, this only gives the arguments of its parts."""
        backups, (read, written) = tape.backups, operands(op, args, kwargs)
        needed = size_of(tensor for tensor in written if not tape.has_old_contents(tensor))
        if needed > backups.budget and (parts := parts_of(op, args, kwargs, backups.budget)):
            return parts
        self._read_bytes += size_of(read)
        if self._read_bytes > 2 * backups.budget:
            tape.count_own_bytes()
            self._read_bytes, self._replaced_bytes = 0, max(tape.own_bytes, backups.replaced_bytes())
        kept = tape.overwritten_bytes + backups.size + self._replaced_bytes
        if kept and kept + needed > backups.budget:
            if self._end_tape is None:
                backups.keeps_on_host = True
            else:
                self._replaced_bytes = 0
                self._end_tape()
        return []

"""The rows of the steps table. A step's figures come at different times, so its row waits for a later step's."""

import math
from collections.abc import Callable
from typing import Any

from opscope.recording.writer import Writer

# A function stands for a number that is still on a device. It is called once the next step has waited for that anyway.
Figure = float | bool | None | Callable[[], float | None]

_SCALED = ("loss", "gradient_norm")


class StepLog:
    def __init__(self, writer: Writer, now: Callable[[], int]) -> None:
        self._writer, self._now = writer, now
        self._step = -1
        self._row: dict[str, Any] | None = None
        self._has_loss = self._is_scaled = False

    def loss(self, step: int, loss: float | None) -> None:
        with self._writer.lock:
            if self._row is None or step != self._step or self._has_loss:
                self._begin(step)
            self.note(step, loss=loss)
            self._has_loss = True

    def note(self, step: int, **figures: Figure) -> None:
        """The first figure of each name stays. One that comes after its row was written is lost."""
        with self._writer.lock:
            if step > self._step:
                self._begin(step)
            if self._row is not None and step == self._step:
                self._row = {name: own for name, own in figures.items() if own is not None} | self._row

    def scaled(self, step: int, scale: Figure) -> None:
        """The step's loss and gradient norm are noted with this loss scale in them."""
        with self._writer.lock:
            self.note(step, loss_scale=scale)
            self._is_scaled |= step == self._step

    def write(self, before: float = math.inf) -> None:
        """The row that is waiting, if its step is `before` this one."""
        with self._writer.lock:
            if self._row is None or self._step >= before:
                return
            figures, self._row = self._row, None
            row = {name: figure() if callable(figure) else figure for name, figure in figures.items()}
            if self._is_scaled and (scale := row.get("loss_scale")):
                row |= {name: row[name] / scale for name in _SCALED if row.get(name) is not None}
            self._writer.add("steps", **row)

    def _begin(self, step: int) -> None:
        self.write()
        self._step, self._row = step, {"step": step, "time": self._now()}
        self._has_loss = self._is_scaled = False


def norm_from_squares(total: float) -> float | None:
    """None if the squares overflowed, which finite gradients can do."""
    return None if total == math.inf else math.sqrt(total)

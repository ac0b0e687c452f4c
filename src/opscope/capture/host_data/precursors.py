"""Gathers what NumPy and pandas have shown, and picks what bears on data that entered with a NaN or an Inf."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from opscope.capture.host_data import float_errors
from opscope.capture.host_data.columns import Columns
from opscope.capture.host_data.lines import Lines, as_stack, lines_at
from opscope.capture.lineage import Flow
from opscope.capture.patches import after_import
from opscope.capture.stacks import Stacks
from opscope.recording.arrays import decode
from opscope.recording.vocabulary import Precursor

_MOST_ERRORS = 256
_MOST_WRITTEN = 32
_MOST_COLUMNS = 3


class FloatError(NamedTuple):
    message: str
    lines: Lines
    step: int
    example: int | None = None  # that a loader was fetching


class Precursors:
    """An adapter that knows its framework's loader replaces `example_at`, and adds the errors of its `workers`."""

    def __init__(self, undo: ExitStack, step: Callable[[], int]) -> None:
        self.example_at: Callable[[FrameType], int | None] = lambda _: None
        self.workers: Callable[[], Iterable[FloatError]] = tuple
        self._step, self._columns = step, Columns(step)
        self._errors: dict[tuple[Any, ...], FloatError] = {}
        float_errors.listen(undo, self._heard)
        after_import(undo, "pandas", lambda pandas: self._columns.install(undo, pandas))

    def rows(
        self, entrance: Flow, batch: list[tuple[str, bytes, tuple[int, ...]]], stacks: Stacks
    ) -> Iterator[dict[str, Any]]:
        """For the precursors table. `batch` has the dtype, data and shape of each tensor of the failing batch."""
        arrays = (decode(dtype, shape, data) for dtype, data, shape in batch if dtype.startswith(("float", "bfloat")))
        with np.errstate(all="ignore"):
            columns = {own.name: (own, is_matched) for own, is_matched in self._columns.behind(arrays)}
        for column, is_matched in list(columns.values())[:_MOST_COLUMNS]:
            kind = Precursor.ASSIGNED_COLUMN if column.is_assigned else Precursor.CONVERTED_COLUMN
            figures = {"step": column.step, "nan": column.nan, "inf": column.inf, "matched": is_matched}
            yield {"kind": kind, "stack": as_stack(column.lines, stacks).id, "text": column.name, **figures}
        earlier = [error for error in list(self._errors.values()) if error.step <= entrance.step]
        in_workers = [error._replace(step=entrance.step) for error in self.workers()]
        for message, lines, step, example in earlier[-_MOST_WRITTEN:] + in_workers[-_MOST_ERRORS:]:
            stack = as_stack(lines, stacks).id
            yield {"kind": Precursor.FLOAT_ERROR, "stack": stack, "step": step, "text": message, "example": example}

    def _heard(self, message: str, frame: FrameType) -> None:
        error = FloatError(message, lines_at(frame), self._step(), self.example_at(frame))
        key = message, *error.lines[-4:], error.example
        self._errors.pop(key, None)
        self._errors[key] = error
        if len(self._errors) > _MOST_ERRORS:
            self._errors.pop(next(iter(self._errors)), None)

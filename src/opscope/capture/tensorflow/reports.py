"""What the body of a loop hands to Python as it runs: its watched values, and the iterations that went bad."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.capture.arrays.triage import pattern_of
from opscope.capture.arrays.values import Array, are_finite
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.plan import Body, Plan, Value, Variable
from opscope.capture.tensorflow.rewriter import Extra
from opscope.recording.summary import Summary

# Each holds a copy of the variables that the loop writes.
_MOST_KEPT = 24


@dataclass(eq=False)
class Report:
    """All that is needed to replay one run of a body."""

    probes: Array | None  # of this run alone, from the body's first cell
    held: dict[Extra, Any]
    inner: dict[Body, list["Report"]] = field(default_factory=dict)
    iteration: int = 0
    passes: int = 0  # backward passes in the earlier iterations
    is_repeat: bool = False
    dropped: list[int] = field(default_factory=list)  # the `passes` of the repeats before it that were not kept
    # When and how each value inside version 1 control flow first did.
    went_bad: dict[Value, tuple[float, Summary]] = field(default_factory=dict)

    @functools.cached_property
    def old_values(self) -> dict[Variable, Any]:
        """Of the variables that the run wrote."""
        values: dict[Variable, Any] = {}
        for bundle, tensor in ((own, tensor) for own, tensor in self.held.items() if isinstance(own, tuple)):
            attributes = "num", len(bundle), "T", bundle[0].dtype
            parts = private.run_op("Unpack", len(bundle), [tensor], attributes) if len(bundle) > 1 else [tensor]
            values.update(zip(bundle, parts, strict=True))
        return values


class Watched(NamedTuple):
    value: Value
    tensor: Any  # None for a variable that is not initialised
    iteration: int | None
    passes: int


class Reports:
    """Gathers those of one call. Of iterations in a row whose probes are bad alike, the first and last are kept."""

    def __init__(self, plan: Plan) -> None:
        self.watched: list[Watched] = []
        self._plan = plan
        self._pending: dict[Body, list[Report]] = {}
        self._patterns: dict[Body, set[object]] = {}
        self._measured: set[tuple[Value, int]] = set()

    def add(self, body: Body, extras: list[Extra], tensors: list[Any]) -> None:
        probes, so_far = map(private.array_of, tensors[:2])
        passes = sum(int(so_far[own.cells.start - body.cells.start]) for own in self._plan.passes_within(body))
        report = Report(probes, dict(zip(extras, tensors[2:], strict=True)), self.take(body), int(so_far[0]), passes)
        for watched in wanted_values(body, report):
            if watched.value.site.wants or (watched.value, passes) not in self._measured:
                self._measured.add((watched.value, passes))
                self.watched.append(watched)
        if are_finite(probes):
            return
        kept, patterns = self._pending.setdefault(body, []), self._patterns.setdefault(body, set())
        pattern = pattern_of(probes, ())
        is_new_row = bool(kept and self._plan.passes_within(body)) and kept[-1].iteration != report.iteration - 1
        report.is_repeat = (pattern in patterns and not is_new_row) or len(kept) >= _MOST_KEPT
        patterns.add(pattern)
        if report.is_repeat and kept and kept[-1].is_repeat:
            last = kept.pop()
            report.dropped = last.dropped
            report.dropped.append(last.passes)
        kept.append(report)

    def take(self, outer: Body) -> dict[Body, list[Report]]:
        """The reports of the loops within `outer`, which has just ended."""
        inner = [body for body in self._pending if body is not outer and body.cells.start in outer.cells]
        for body in inner:
            del self._patterns[body]
        return {body: self._pending.pop(body) for body in inner}


def wanted_values(top: Body, report: Report) -> list[Watched]:
    """The values of one run that the user asked for, except those of branches that were not taken."""
    probes, iteration = report.probes, report.iteration if top.is_repeated else None
    return [
        Watched(value, tensor, iteration, report.passes)
        for value, tensor in report.held.items()
        if isinstance(value, Value) and value.is_wanted
        if probes is not None and probes[value.body.cells.start - top.cells.start]
    ]

"""State in bfloat16 or float16 is given increments that are too small to change it."""

import itertools
import statistics
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Weight
from opscope.analysis.training.run import FEWEST_STEPS, CannotLook, Run, named
from opscope.analysis.training.values import SUMS, Op, Value, downstream
from opscope.analysis.wording import number, percent
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Gauge

_MOST_LOST, _NEARLY_ALL = 0.7, 0.9
_IN_A_ROW = 10  # for a single number
_MOST_OPS_BETWEEN = 10
_WARMING_UP = 2.0  # an increment that has grown so much is still growing


def update_rounded_away(run: Run) -> Iterator[Finding]:
    if run.step_count < 2 * FEWEST_STEPS:
        raise CannotLook("there were too few steps")
    lost = {op: _stuck(rows, is_weight=op in run.update_ops) for op, rows in run.readings(Gauge.ROUNDING).items()}
    stuck = {op: rows for op, rows in lost.items() if rows and _is_state(run, op)}
    for op, rows in sorted(stuck.items(), key=lambda item: (item[0] not in run.update_ops, -_share(item[1]))):
        alike = {own for own in stuck if own.stack == op.stack}
        weights = [own for own in run.weights.values() if any(map(alike.__contains__, _writers(own)))]
        increment, gap = (number(statistics.median(row[key] for row in rows), ".2g") for key in ("value", "usual"))
        text = (
            f"The increments to {named(weights) if weights else 'this state'} are rounded away. In the worst tensor, "
            f"{percent(_share(rows))} of them changed nothing from step {rows[0]['step']} to step {rows[-1]['step']}: "
            f"a typical one is {increment}, where neighbouring numbers of {op.dtype} are {gap} apart."
        )
        remedy = "Keep that state in float32. For weights, cast only for the forward pass, as mixed precision does."
        yield run.finding(rows[-1], "certain" if _share(rows) >= _NEARLY_ALL else "suspected", text, remedy)


def _writers(weight: Weight) -> set[Op]:
    return {own.op for value in weight.values for own in value.sources()}


def _share(rows: list[Row]) -> float:
    return float(statistics.median(row["hits"] / row["size"] for row in rows))


def _stuck(rows: list[Row], *, is_weight: bool) -> list[Row]:
    """The readings that show it. They thin out, so the end of a run that has converged counts for little."""
    rows = [row for row in rows if row["size"] and None not in (row["hits"], row["value"], row["usual"])]
    if all(row["size"] == 1 for row in rows):
        spells = [list(own) for is_lost, own in itertools.groupby(rows, lambda row: row["hits"]) if is_lost]
        return max((own for own in spells if len(own) >= _IN_A_ROW), key=len, default=[])
    if len(rows) < 2 * FEWEST_STEPS or min(_share(rows[FEWEST_STEPS:]), _share(rows[-FEWEST_STEPS:])) < _MOST_LOST:
        return []
    return [] if is_weight and rows[-1]["value"] > _WARMING_UP * rows[len(rows) // 2]["value"] else rows[FEWEST_STEPS:]


def _is_state(run: Run, op: Op) -> bool:
    """Whether its result is what it adds to the next time, and no mere moment of an optimizer."""
    if (value := next(filter(None, map(_earlier_run, run.by_op.get(op, [])[-FEWEST_STEPS:])), None)) is None:
        return False
    later = downstream(value, lambda own: own.size == value.size and own.step == value.step and not own.is_activation)
    is_weight = any(own.op in run.update_ops for own in (value, *value.sources()))
    is_moment = not is_weight and any(own.op in run.update_ops for own in later)
    return not (is_moment or _is_compensated(value, later))


def _earlier_run(value: Value) -> Value | None:
    """Of the same op, from whose result this one comes element by element."""
    found = {value}
    for _ in range(_MOST_OPS_BETWEEN):
        passing = (own for own in found if own is value or own.is_pointwise or own.source)
        found = {own for each in passing for own in each.inputs if own.size == value.size}
        if earlier := next((own for own in found if own.op is value.op), None):
            return earlier
    return None


def _is_compensated(new: Value, later: set[Value]) -> bool:
    """Kahan's sum takes the old value from the new, and carries what was lost to the next step."""
    old, copies = set().union(*(own.origin.copies() for own in new.inputs[:1])), new.copies()
    differences = (own for own in later if own.kind in SUMS and old.intersection(own.inputs) - copies)
    return any(user.kind in SUMS for own in differences if copies.intersection(own.inputs) for user in own.users)

"""An activation or a clamp is flat for all that it is given, so the weights behind it get no gradient."""

import itertools
from collections.abc import Container, Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.run import FEWEST_STEPS, Run, named
from opscope.analysis.training.values import Op, Value, downstream, in_order
from opscope.analysis.wording import number, percent
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Gauge, Kind

_LEAST_SHARE, _LEAST_SHARE_OF_UNITS = 0.9, 0.85
_WHOLE_LAYER = 0.999
_LEARNT, _NO_LOSS = 0.1, 0.02  # of the first loss
# All that lies between a hinge and the loss.
_AFTER_A_HINGE = (
    Kind.MUL,
    Kind.DIV,
    Kind.POW,
    Kind.ADD,
    Kind.SUM,
    Kind.MEAN,
    Kind.VIEW,
    Kind.CAST,
    Kind.MOVE,
    Kind.WHERE,
    Kind.CLAMP,
    Kind.EXTREMUM,
)


def dead_units(run: Run) -> Iterator[Finding]:
    passes = run.require_passes(FEWEST_STEPS)
    spells = {op: _last_flat_ones(op, rows) for op, rows in run.readings(Gauge.FLAT).items()}
    dead = {op: rows for op, rows in spells.items() if len({row["step"] for row in rows}) >= FEWEST_STEPS}
    losses = [abs(loss) for loss in run.losses.values()]
    loss_left = losses[-1] / losses[0] if losses and losses[0] else 1.0
    latest = {one.mark.op.stack: one for one in passes if dead}.values()
    trained = {weight for one in latest for weight in _trained_by(one, dead)}
    for one in latest:
        blocked = {value for value in one.trained if value.op in dead}
        alive = one.differentiated_without(blocked)
        starved = {own for own in one.trained - alive if own in one.weights and one.weights[own] not in trained}
        for value in in_order(blocked & alive):
            rows, later = dead[value.op], downstream(value, one.trained.__contains__)
            behind = [
                one.weights[own] for own in in_order(starved) if value in downstream(own, one.trained.__contains__)
            ]
            share = min(row["hits"] / row["size"] for row in rows[-FEWEST_STEPS:])
            is_hidden = any(own.kind == Kind.MATMUL for own in later)
            is_hinge = value.kind == Kind.CLAMP and all(
                own.kind in _AFTER_A_HINGE or own.primitive == "neg" for own in later
            )
            is_right = loss_left < (_LEARNT if share < _WHOLE_LAYER else 0 if is_hidden else _NO_LOSS)
            if behind and not is_hinge and not is_right:
                yield _finding(run, value, rows, share, named(behind))


def _last_flat_ones(op: Op, rows: list[Row]) -> list[Row]:
    whole = [row for row in rows if row["size"] and row["units"] and None not in (row["hits"], row["flat_units"])]
    return list(itertools.takewhile(lambda row: _is_flat(row, op.kind), whole[::-1]))[::-1]


def _is_flat(row: Row, kind: str) -> bool:
    """A sparse layer has many zeros too, but they are at other units for each example."""
    has_dead_units = (
        kind != Kind.CLAMP or row["flat_units"] >= _LEAST_SHARE_OF_UNITS * row["units"] or row["units"] == 1
    )
    return bool(row["hits"] >= _LEAST_SHARE * row["size"] and has_dead_units)


def _trained_by(one: Pass, dead: Container[Op]) -> set[Weight]:
    alive = one.differentiated_without({value for value in one.trained if value.op in dead})
    return {weight for value, weight in one.weights.items() if value in alive}


def _finding(run: Run, value: Value, rows: list[Row], share: float, weights: str) -> Finding:
    is_whole = share >= _WHOLE_LAYER
    text = f"{value.op.name} is flat at {'all' if is_whole else percent(share)} of its inputs, in each of the {len(rows)} steps that were measured from step {rows[0]['step']} on."
    if (
        (given := value.inputs[0].origin if value.inputs else None)
        and given.low is not None
        and given.high is not None
        and given.size == value.size
    ):
        text += f" In step {value.step} they lay between {number(given.low, '.3g')} and {number(given.high, '.3g')}."
    text += f" The gradient has no other way to {weights}."
    is_from_start = rows[0]["step"] <= 1
    remedy = (
        "Scale the inputs or change the initial values, so that they begin where it has a slope."
        if is_from_start
        else "Lower the learning rate, or use a function that keeps a slope, such as a leaky ReLU or a softplus."
    )
    return run.finding(value, "certain" if is_whole else "suspected", text, remedy)

"""An activation or a clamp is flat for all that it is given, so the weights behind it get no gradient."""

import itertools
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.run import FEWEST_STEPS, Run, named
from opscope.analysis.training.values import Op, Value, in_order
from opscope.analysis.wording import number, percent
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Gauge, Kind

_LEAST_SHARE, _LEAST_SHARE_OF_UNITS, _WHOLE_LAYER = 0.9, 0.85, 0.999
_LEARNT, _NO_LOSS = 0.1, 0.02  # of the first loss
# All that lies between a hinge and the loss.
_AFTER_A_HINGE = (
    *(Kind.MUL, Kind.DIV, Kind.POW, Kind.ADD, Kind.CLAMP, Kind.WHERE),
    *(Kind.SUM, Kind.MEAN, Kind.EXTREMUM, Kind.VIEW, Kind.CAST, Kind.MOVE),
)
_FROM_THE_START = "Scale the inputs or change the initial values, so that they begin where it has a slope."
_ON_THE_WAY = "Lower the learning rate, or use a function that keeps a slope, such as a leaky ReLU or a softplus."


def dead_units(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    spells = {op: _last_flat_ones(op, rows) for op, rows in run.readings(Gauge.FLAT).items()}
    dead = {op: rows for op, rows in spells.items() if len({row["step"] for row in rows}) >= FEWEST_STEPS}
    alive = {
        one: one.differentiated_without({value for value in one.trained if value.op in dead})
        for one in (run.latest_passes if dead else ())
    }
    trained = {weight for one in alive for value, weight in one.weights.items() if value in alive[one]}
    for one, reached in alive.items():
        for value in in_order(own for own in reached & one.trained if own.op in dead):
            behind = (one.weights[own] for own in in_order(one.behind(value) & one.trained & one.weights.keys()))
            share = min(row["hits"] / row["size"] for row in dead[value.op][-FEWEST_STEPS:])
            if (starved := [own for own in behind if own not in trained]) and not _is_content(run, one, value, share):
                yield _finding(run, value, dead[value.op], share, starved)


def _last_flat_ones(op: Op, rows: list[Row]) -> list[Row]:
    def is_flat(row: Row) -> bool:
        # A sparse layer has many zeros too, but at other units for each example.
        is_sparse = (
            op.kind == Kind.CLAMP and row["units"] > 1 and row["flat_units"] < _LEAST_SHARE_OF_UNITS * row["units"]
        )
        return row["hits"] >= _LEAST_SHARE * row["size"] and not is_sparse

    whole = [row for row in rows if row["size"] and row["units"] and None not in (row["hits"], row["flat_units"])]
    return list(itertools.takewhile(is_flat, whole[::-1]))[::-1]


def _is_content(run: Run, one: Pass, value: Value, share: float) -> bool:
    """Whether it is flat because there is nothing left to learn, as a satisfied hinge or a sure and right answer is."""
    if value.kind == Kind.CLAMP and all(
        own.kind in _AFTER_A_HINGE or own.primitive == "neg" for own in one.after(value)
    ):
        return True
    losses = [abs(loss) for loss in run.losses.values()]
    least = _LEARNT if share < _WHOLE_LAYER else 0 if one.has_layer_after(value) else _NO_LOSS
    return bool(losses) and losses[-1] < least * losses[0]


def _finding(run: Run, value: Value, rows: list[Row], share: float, starved: list[Weight]) -> Finding:
    is_whole, first = share >= _WHOLE_LAYER, rows[0]["step"]
    text = (
        f"{value.op.name} is flat at {'all' if is_whole else percent(share)} of its inputs, in each of the {len(rows)} "
        f"steps that were measured from step {first} on."
    )
    given = next((own.origin for own in value.inputs if own.size == value.size), None)
    if given and given.low is not None and given.high is not None:
        text += f" In step {value.step} they lay between {number(given.low, '.3g')} and {number(given.high, '.3g')}."
    if not is_whole and value.kind == Kind.CLAMP:
        text += f" {rows[-1]['flat_units']} of its {rows[-1]['units']} units were flat for the whole of the last batch."
    text += f" The gradient has no other way to {named(starved)}."
    return run.finding(value, "certain" if is_whole else "suspected", text, _ON_THE_WAY if first else _FROM_THE_START)

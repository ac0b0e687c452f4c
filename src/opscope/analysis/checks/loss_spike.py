"""One step's loss is orders of magnitude above the others, because of a tiny divisor or an outlier in the data."""

import statistics
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.run import CannotLook, Run
from opscope.analysis.training.values import Value, in_order, reachable
from opscope.analysis.wording import element, number
from opscope.recording.vocabulary import Gauge, Kind

_FIRST_STEPS, _RECENT_STEPS = 5, 20
_OVER_TYPICAL, _OVER_RECENT, _OVER_FIRST = 30, 8, 2
_FAR = 8  # outside an op's own history
_STEPS_AROUND = 30
_MOST_SPIKES = 3
_DIVIDING = (Kind.DIV, Kind.RECIPROCAL, Kind.RSQRT)
_BOUND_IT = (
    "Give the divisor a floor on the scale of its usual values, or leave out the examples for which it vanishes."
)
_CLEAN_IT = "Find that example, and mend, clip or drop it. Clipping the gradient limits what any one batch can do."


def loss_spike(run: Run) -> Iterator[Finding]:
    if len(run.losses) <= _FIRST_STEPS:
        raise CannotLook("the loss of too few steps is known")
    unexplained = []
    for at, (step, typical) in enumerate(_spikes(run.losses)):
        if at == _MOST_SPIKES:
            break
        marks = [own for own in run.loader.graph([step]).values() if own.op.marks_loss and own.inputs]
        if marks and (cause := _cause(run, Pass(marks[0], {}))):
            value, text, remedy = cause
            spike = f"The loss is {number(run.losses[step], '.3g')} at step {step}, after about {number(typical, '.3g')} in the steps before."
            yield run.finding(value, "suspected", f"{spike} {text}", remedy)
            return
        unexplained.append(str(step))
    run.left_out = (
        f"the loss jumps at step {', '.join(unexplained)}, but no divisor or input explains that"
        if unexplained
        else None
    )


def _spikes(by_step: dict[int, float]) -> Iterator[tuple[int, float]]:
    steps, losses = list(by_step), list(by_step.values())
    first = statistics.median(map(abs, losses[:_FIRST_STEPS]))
    for at in range(_FIRST_STEPS, len(losses)):
        if losses[at] > _OVER_FIRST * first and losses[at] > _OVER_RECENT * losses[at - 1]:
            recent = losses[max(at - _RECENT_STEPS, 0) : at]
            typical = statistics.median(recent)
            if min(recent) > 0 and losses[at] > max(
                _OVER_TYPICAL * typical, _OVER_RECENT * max(recent[-_FIRST_STEPS:])
            ):
                yield steps[at], typical


def _cause(run: Run, one: Pass) -> tuple[Value, str, str] | None:
    around = (
        f"step BETWEEN {one.step - _STEPS_AROUND} AND {one.step + _STEPS_AROUND} AND step != {one.step} GROUP BY site"
    )
    rows = run.catalog.select(
        "events", around, columns="site, quantile_disc(greatest(abs(min), abs(max)), 0.9) AS usual"
    )
    usual = {row["site"]: row["usual"] for row in rows if row["usual"]}

    def is_far(value: Value) -> bool | None:
        return (
            None if value.magnitude is None or value.op.id not in usual else value.magnitude > _FAR * usual[value.op.id]
        )

    def suspects(value: Value) -> list[Value]:
        return [
            own
            for own in one.inputs_of(value)
            if own.op.is_float and not own.is_from_gradient and is_far(own) is not False
        ]

    trail = reachable([one.loss], suspects)
    gauged = {
        row["seq"]: row
        for gauge in (Gauge.DIVISOR, Gauge.INPUT)
        for own in run.readings(gauge).values()
        for row in own
        if row["value"] is not None and row["usual"] is not None
    }
    for value in in_order(own for own in trail if not one.is_given(own)):
        if (row := gauged.get(value.seq)) and row["gauge"] == Gauge.DIVISOR:
            text = f"Here {element('the divisor', row['element'] or ())} is {number(row['value'], '.3g')}, and was at least {number(row['usual'], '.3g')} before."
            return value, text, _BOUND_IT
        if row:
            text = f"The batch enters here with {number(row['value'], '.3g')} at {list(row['element'] or ())}, and stayed within {number(row['usual'], '.3g')} before."
            return value, text, _CLEAN_IT
        if is_far(value):
            return _explained(one, value, usual[value.op.id], trail)
    return None


def _explained(one: Pass, value: Value, usual: float, trail: set[Value]) -> tuple[Value, str, str] | None:
    """`value` is the first that is far outside its history."""
    reached = f"reaches {number(value.magnitude or 0, '.3g')}, where it usually stays within {number(usual, '.3g')}"
    if value.kind in _DIVIDING and value.inputs:
        divisor = value.inputs[-1].origin
        is_tiny = len(value.inputs) > 1 or value.kind != Kind.DIV
        least = (
            min(abs(divisor.low), abs(divisor.high))
            if divisor.low and divisor.high and divisor.low * divisor.high > 0
            else None
        )
        if is_tiny and (value.kind != Kind.DIV or value.inputs[0] not in trail or least is not None):
            return (
                value,
                f"This {value.op.name} {reached}"
                + (f": its divisor falls to {number(least, '.3g')}." if least else "."),
                _BOUND_IT,
            )
    unmeasured = [
        own
        for own in in_order(reachable([value], lambda own: [each for each in one.inputs_of(own) if each in trail]))
        if not one.is_given(own)
    ]
    data = [
        own
        for own in unmeasured
        if not own.is_activation and not own.is_constant and (own is value or own.source is None)
    ]
    if (
        not data
        and value.is_activation
        and not any(own in trail and not own.is_activation and own.size != 1 for own in value.inputs)
    ):
        return None
    entry = next(iter(data), value)
    return entry, f"The batch that enters here holds an outlier: {value.op.name} {reached}.", _CLEAN_IT

"""One step's loss is orders of magnitude above the others, because of a tiny divisor or an outlier in the data."""

import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass
from opscope.analysis.training.run import CannotLook, Run
from opscope.analysis.training.values import Value, in_order, reachable
from opscope.analysis.wording import element, number
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Gauge, Kind

_FIRST_STEPS, _RECENT_STEPS = 5, 20
_OVER_TYPICAL, _OVER_LATEST, _OVER_FIRST = 30, 8, 2
_FAR = 8  # outside an op's own history
_STEPS_AROUND = 30
_MOST_SPIKES = 3
_BOUND_IT = "Give the divisor a floor on the scale of its usual values, or leave out the examples where it vanishes."
_CLEAN_IT = "Find that example, and mend, clip or drop it. Clipping the gradient limits what any one batch can do."


class _Cause(NamedTuple):
    value: Value
    text: str
    remedy: str


def loss_spike(run: Run) -> Iterator[Finding]:
    if len(run.losses) <= _FIRST_STEPS:
        raise CannotLook("the loss of too few steps is known")
    spikes = dict(itertools.islice(_spikes(run.losses), _MOST_SPIKES))
    for step, typical in spikes.items():
        marks = [own for own in run.loader.graph([step]).values() if own.op.marks_loss and own.inputs]
        if marks and (cause := _cause(run, one := Pass(marks[0], {}))):
            text = f"The loss is {_short(run.losses[step])} at step {step}, after about {_short(typical)}. {cause.text}"
            yield run.finding(_in_own_code(one, cause.value), "suspected", text, cause.remedy)
            return
    if spikes:
        run.left_out = f"the loss jumps at step {min(spikes)}, but no divisor or input explains that"


def _in_own_code(one: Pass, value: Value) -> Value:
    """Where a trainer fetches the batch, the user's first line that is given it says more than the trainer's call."""
    uses = [value, *in_order(one.after(value))]
    return next((own for own in uses if own.op.caller[0] != one.mark.op.caller[0]), value)


def _spikes(by_step: dict[int, float]) -> Iterator[tuple[int, float]]:
    """Each with the typical loss before it. A jump from near zero back to where the run began is none."""
    steps, losses = list(by_step), list(by_step.values())
    first = statistics.median(map(abs, losses[:_FIRST_STEPS]))
    for at in range(_FIRST_STEPS, len(losses)):
        if losses[at] > max(_OVER_FIRST * first, _OVER_LATEST * max(losses[at - _FIRST_STEPS : at])):
            recent = losses[max(at - _RECENT_STEPS, 0) : at]
            if min(recent) > 0 and losses[at] > _OVER_TYPICAL * (typical := statistics.median(recent)):
                yield steps[at], typical


def _cause(run: Run, one: Pass) -> _Cause | None:
    """Back from the loss, through what is far outside its own history or was not measured, to the first that is."""
    around = f"step BETWEEN {one.step - _STEPS_AROUND} AND {one.step + _STEPS_AROUND} AND step != {one.step}"
    columns = "site, quantile_disc(greatest(abs(min), abs(max)), 0.9) AS usual"
    usual = {
        row["site"]: row["usual"] for row in run.catalog.select("events", f"{around} GROUP BY site", columns=columns)
    }

    def is_far(value: Value) -> bool | None:
        limit = usual.get(value.op.id)
        return value.magnitude > _FAR * limit if limit and value.magnitude is not None else None

    def suspects(value: Value) -> list[Value]:
        floats = (own for own in one.inputs_of(value) if own.op.is_float and not own.is_from_gradient)
        return [own for own in floats if is_far(own) is not False]

    gauged = {row["seq"]: row for row in run.catalog.select("readings", f"step = {one.step} AND element IS NOT NULL")}
    for value in in_order(own for own in reachable([one.loss], suspects) if not one.is_given(own)):
        if (row := gauged.get(value.seq)) and None not in (row["value"], row["usual"]):
            return _in_compiled_code(value, row)
        if is_far(value):
            unmeasured = [own for own in in_order(reachable([value], suspects)) if not one.is_given(own)]
            return _by_its_range(value, usual[value.op.id], suspects(value), unmeasured)
    return None


def _in_compiled_code(value: Value, row: Row) -> _Cause:
    now, usual = _short(row["value"]), _short(row["usual"])
    if row["gauge"] == Gauge.DIVISOR:
        return _Cause(value, f"Here {element('divisor', row['element'])} is {now}; it was at least {usual}.", _BOUND_IT)
    return _Cause(value, f"{element('batch', row['element'])} enters here as {now}; it was within {usual}.", _CLEAN_IT)


def _by_its_range(value: Value, usual: float, suspects: list[Value], unmeasured: list[Value]) -> _Cause | None:
    reaches = f"{value.op.name} reaches {_short(value.magnitude or 0)}, where it usually stays within {_short(usual)}"
    has_divisor = value.kind == Kind.DIV and len(value.inputs) + ("x" in value.attributes) == 2
    if has_divisor or value.kind in (Kind.RECIPROCAL, Kind.RSQRT):
        divisor = value.inputs[-1].origin
        has_one_sign = divisor.low is not None and divisor.high is not None and divisor.low * divisor.high > 0
        least = f": its divisor falls to {_short(min(divisor.low or 0, divisor.high or 0, key=abs))}" * has_one_sign
        if has_one_sign or value.inputs[0] not in suspects:
            return _Cause(value, f"This {reaches}{least}.", _BOUND_IT)
    data = [own for own in unmeasured if not (own.is_activation or own.is_constant or own.source)]
    if data or any(not own.is_activation and own.size != 1 for own in suspects):
        return _Cause(next(iter(data), value), f"The batch that enters here holds an outlier: {reaches}.", _CLEAN_IT)
    return None


def _short(value: float) -> str:
    return number(value, ".3g")

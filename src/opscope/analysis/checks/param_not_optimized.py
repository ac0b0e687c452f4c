"""A weight gets a gradient at every step, and is never written."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.run import FEWEST_STEPS, CannotLook, Run, it_or_them, named
from opscope.analysis.training.values import SUMS, Value, downstream
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind


class _Idle(NamedTuple):
    weight: Weight
    one: Pass
    value: Value


def param_not_optimized(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    written = [weight for weight in run.weights.values() if weight.is_written]
    if not written and "stopped_after" in run.facts and len(run.marks("zerograd")) < FEWEST_STEPS:
        raise CannotLook("the program was stopped before its first update")
    idle = _idle_weights(run, {weight.name for weight in written})
    stale = _replaced_by(run, idle)
    if meant := [own for own in idle if stale or _is_meant_to_train(run, own, trains=bool(written))]:
        yield _finding(run, meant, stale)


def _idle_weights(run: Run, written_names: set[str]) -> list[_Idle]:
    seen: defaultdict[Weight, dict[int, _Idle]] = defaultdict(dict)
    for one in run.passes:
        for value in one.differentiated & one.weights.keys():
            seen[one.weights[value]][one.step] = _Idle(one.weights[value], one, value)
    lasting = (
        next(iter(seen[weight].values())) for weight in run.weights.values() if len(seen[weight]) >= FEWEST_STEPS
    )
    return [
        own
        for own in lasting
        # In JAX, each function that is differentiated has a weight of its own for one array.
        if not (own.weight.is_written or (own.weight.has_gradient is None and own.weight.name in written_names))
        and (own.weight.is_declared or _is_shared_by_examples(own))
    ]


def _is_shared_by_examples(idle: _Idle) -> bool:
    """Unlike an input whose gradient is taken."""
    rows, copies = (idle.value.shape or ())[:1], idle.value.copies()
    return any(
        (user.kind == Kind.MATMUL and user.inputs[1:][-1:] == [own])
        or ((user.size or 0) > (own.size or 0) and (user.shape or ())[:1] != rows)
        for own in copies
        for user in own.users
        if user in idle.one.cone and user.is_forward
    )


def _replaced_by(run: Run, idle: list[_Idle]) -> list[Weight]:
    """The weights of their form that an optimizer holds in their place, and that nothing reads."""

    def form(value: Value) -> tuple[int, ...] | None:
        return value.shape and (value.shape[1:] or value.shape)  # a new head may have other classes

    read = {one.weights[value] for one in run.passes for value in one.cone & one.weights.keys()}
    unread = (own for own in run.weights.values() if own.is_held and own.has_gradient is False and own not in read)
    forms = {form(own.value) for own in idle}
    return [own for own in unread if own.values and form(own.values[0]) in forms]


def _is_meant_to_train(run: Run, idle: _Idle, *, trains: bool) -> bool:
    weight, one, value = idle
    if run.is_pytorch:
        return weight.is_held or (trains and not run.was_loaded(weight))
    if weight.is_held and _is_gradient_part_of_a_loss(run, idle):
        return False
    if weight.is_held:
        is_gradient_used = any(own.is_from_gradient and not own.is_backward for own in run.values.values())
        return trains or not is_gradient_used or _next_value(value) is not None
    # To ask for no gradient is a usual way to freeze the layers that come first.
    readers = {user for own in value.copies() for user in own.users}
    trained = (own for own in one.cone & one.weights.keys() if one.weights[own].is_written)
    return any(not readers.isdisjoint(one.after(own)) for own in trained) and not run.was_loaded(weight)


def _is_gradient_part_of_a_loss(run: Run, idle: _Idle) -> bool:
    """As that of an input is, in a physical law or a penalty."""
    passes = [own for own in run.all_passes if own.step == idle.one.step]
    asked = [own.mark.seq for own in passes if own.mark.op.stack == idle.weight.holder_stack]
    return bool(asked) and any(own.is_backward and own.seq > asked[-1] for one in passes for own in one.cone)


def _next_value(weight: Value) -> Value | None:
    alike = downstream(weight, lambda own: own.size == weight.size and not own.is_backward)
    return next((own for own in alike if own.kind in SUMS and own.is_from_gradient), None)


def _finding(run: Run, idle: list[_Idle], stale: list[Weight]) -> Finding:
    (weight, one, value), them = idle[0], it_or_them(idle)
    defined, names = weight.rows[-1]["stack"], named(own.weight for own in idle)
    holders = (own.holder_stack for own in (*stale, weight, *reversed(run.weights.values())))
    holder = next((own for own in holders if own is not None), None)
    text = f"The loss depends on {names}, but nothing wrote to {them} in {count(run.step_count, 'step')}."
    made = f" {weight.name} was made at {run.line(defined)}." if defined is not None else ""
    if stale:
        text += f"{made} This holds {named(stale)} for training instead, which no forward op reads."
        remedy = "Take the weights to train only after the model has been changed, copied or moved."
        return run.finding(one.mark, "certain", text, remedy, stack=holder)
    if run.is_pytorch and weight.is_held:
        text += f" This optimizer holds {them}, and never made an update."
        return run.finding(one.mark, "certain", text, "Call its step() after each backward pass.", stack=holder)
    if not run.is_pytorch and (dropped := (within_call := _next_value(value)) or _next_value(value.origin)):
        text += f" A new value is computed at {run.line(dropped.op.stack)}, but the next step is given the old one."
        stack = (value if within_call and value.primitive == "argument" else dropped).op.stack
        return run.finding(one.mark, "certain", text, "Keep what the update returns, for the next step.", stack=stack)
    remedy = f"Include {them} in the update, and register any layer that a plain list or dict holds. Or freeze {them}."
    if run.is_pytorch:
        text += f"{made} No optimizer holds {them}."
        return run.finding(one.mark, "suspected", text, remedy, stack=defined if holder is None else holder)
    fate = ", and never applied" if weight.is_held else " for others only"
    text += f" The gradient is taken at {run.line(holder)}{fate}."
    update = next((own.op.stack for own in run.updates), holder)
    return run.finding(one.mark, "suspected", text, remedy, stack=update if defined is None else defined)

"""A weight gets a gradient at every step, and is never written."""

from collections import defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.run import FEWEST_STEPS, CannotLook, Run, named
from opscope.analysis.training.values import SUMS, Value, downstream
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind


def param_not_optimized(run: Run) -> Iterator[Finding]:
    passes = run.require_passes(FEWEST_STEPS)
    seen: defaultdict[Weight, dict[int, tuple[Pass, Value]]] = defaultdict(dict)
    for one in passes:
        for value in one.differentiated & one.weights.keys():
            seen[one.weights[value]][one.step] = one, value
    written_names = {weight.name for weight in run.weights.values() if weight.is_written}
    if (
        not written_names
        and "stopped_after" in run.facts
        and not any(op.primitive == "zerograd" and len(own) > 1 for op, own in run.by_op.items())
    ):
        raise CannotLook("the program was stopped before its first update")
    idle = {
        weight: next(iter(by_step.values()))
        for weight, by_step in sorted(seen.items(), key=lambda item: item[0].rows[0]["weight"])
        if len(by_step) >= FEWEST_STEPS
        and not weight.is_written
        and not (weight.has_gradient is None and weight.name in written_names)
    }
    idle = {weight: where for weight, where in idle.items() if weight.is_declared or _is_used_as_weight(*where)}
    read = {one.weights[value] for one in passes for value in one.cone & one.weights.keys()}
    unread = [own for own in run.weights.values() if own.is_held and own.has_gradient is False and own not in read]
    shapes = {value.shape[1:] for _, value in idle.values() if value.shape} | {
        value.shape for _, value in idle.values()
    }
    # The weights that these have replaced, or were copied from.
    stale = [
        own
        for own in unread
        if own.values and (own.name in {each.name for each in idle} or own.values[0].shape in shapes)
    ]
    meant = {
        weight: where
        for weight, where in idle.items()
        if stale or _is_meant_to_train(run, weight, *where, trains=bool(written_names))
    }
    if meant:
        yield _finding(run, meant, stale)


def _is_used_as_weight(one: Pass, value: Value) -> bool:
    """Unlike an input whose gradient is taken, it is shared by the examples."""
    uses = downstream(value, lambda own: own in one.cone and own.source is not None) | {value}
    for own in uses:
        for user in (each for each in own.users if each in one.cone and each not in uses and each.is_forward):
            if user.kind == Kind.MATMUL and user.inputs[-1] is own and len(user.inputs) > 1:
                return True
            if (user.size or 0) > (own.size or 0) and (user.shape or ())[:1] != (value.shape or ())[:1]:
                return True
    return False


def _is_meant_to_train(run: Run, weight: Weight, one: Pass, value: Value, *, trains: bool) -> bool:
    if run.facts.get("framework") == "torch":
        return weight.is_held or (trains and not run.was_loaded(weight))
    if not weight.is_held:  # so it gets no gradient, which is a usual way to freeze what comes first
        trained = (own for own, each in one.weights.items() if each.is_written and own in one.cone)
        readers = {
            user for own in downstream(value, lambda own: own.source is not None) | {value} for user in own.users
        }
        is_within = any(not readers.isdisjoint(downstream(own, one.cone.__contains__)) for own in trained)
        return is_within and not run.was_loaded(weight)
    return (
        trains
        or _dropped_update(value) is not None
        or not any(own.is_from_gradient and not own.is_backward for own in run.values.values())
    )


def _dropped_update(weight: Value) -> Value | None:
    alike = downstream(weight, lambda own: own.size == weight.size and not own.is_backward)
    return next((own for own in alike if own.kind in SUMS and own.is_from_gradient), None)


def _finding(run: Run, idle: dict[Weight, tuple[Pass, Value]], stale: list[Weight]) -> Finding:
    weight, (one, value) = next(iter(idle.items()))
    is_torch, them = run.facts.get("framework") == "torch", "them" if len(idle) > 1 else "it"
    text = (
        f"The loss depends on {named(idle)}, but nothing wrote to {them} in {count(run.facts.get('steps', 0), 'step')}."
    )
    if (defined := weight.rows[-1]["stack"]) is not None and is_torch:
        text += f" {weight.name} was made at {run.line(defined)}."
    holders = [
        own.holder_stack for own in (*stale, weight, *list(run.weights.values())[::-1]) if own.holder_stack is not None
    ]
    stack = next(iter(holders), defined)
    if stale:
        text += f" The program holds {named(stale)} for training instead, which no forward op reads."
        return run.finding(
            one.mark,
            "certain",
            text,
            "Build the optimizer after the model has been changed, copied or moved.",
            stack=stack,
        )
    if is_torch and weight.is_held:
        return run.finding(
            one.mark,
            "certain",
            f"{text} This optimizer holds {them}, and never made an update.",
            "Call its step() after each backward pass.",
            stack=stack,
        )
    if not is_torch and (dropped := _dropped_update(value)):
        text += f" A new value is computed at {run.line(dropped.op.stack)}, but the next step is given the old one."
        stack = value.op.stack if value.primitive == "argument" else dropped.op.stack
        return run.finding(
            one.mark, "certain", text, "Keep what the update returns, and pass that to the next step.", stack=stack
        )
    text += (
        f" No optimizer holds {them}."
        if is_torch
        else " No update is applied."
        if weight.is_held
        else " No gradient is asked for."
    )
    remedy = f"Give {them} to the optimizer, and register any layer that a plain list or dict holds. If it is meant, freeze {them}."
    return run.finding(one.mark, "suspected", text, remedy, stack=stack)

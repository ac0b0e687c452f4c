"""A gradient that one update has used is applied again by the next, or is cleared before any update has read it."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import FEWEST_STEPS, CannotLook, Run
from opscope.analysis.training.values import Op, Value, in_order, reachable
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind, Phase

_CLIPPING = (Kind.MUL, Kind.DIV, Kind.CLAMP)
_LONGEST_WAY = 8  # from one link of a running sum to the next
_LEAST_SHARE_DROPPED = 1 / 3


def grad_clearing(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    calls = _marks(run, "step")
    if len({value.step for value in (*run.updates, *calls)}) < 2:
        raise CannotLook("fewer than two updates were seen")
    yield from _stale(run, calls)
    yield from _dropped(run, calls)


def _marks(run: Run, primitive: str) -> list[Value]:
    return in_order(own for op, values in run.by_op.items() if op.primitive == primitive for own in values)


def _stale(run: Run, calls: list[Value]) -> Iterator[Finding]:
    # Each value on the way to an update, within the step of that update.
    applied = reachable(
        run.updates,
        lambda value: [
            own for own in value.inputs if own.is_from_gradient and own.step == value.step and not value.is_backward
        ],
    )
    applied_to: defaultdict[Op, list[tuple[Value, Value]]] = defaultdict(list)
    for total in run.values.values():
        if (
            total.kind == Kind.ADD
            and total.is_from_gradient
            and total.op not in run.update_ops
            and _may_be_buffer(run, total)
        ):
            for way in filter(None, (_way_back(total, own) for own in total.inputs[: 1 if total.is_backward else 2])):
                readers = [
                    user
                    for own in way
                    for user in own.users
                    if user in applied and user not in way and user is not total
                ]
                used = next((own for own in readers if own.seq < total.seq and own.step <= total.step), None)
                if used and _is_followed_by_update(run, used, total) and _is_a_gradient(total, way[0]):
                    applied_to[total.op].append((total, used))
    repeats = max(applied_to.values(), key=len, default=[])
    if len({total.step for total, _ in repeats}) >= 2 and any(_is_applied(total, applied) for total, _ in repeats):
        total, used = repeats[0]
        text = f"The gradient that the update of step {used.step} used was still in its buffer when the next was added to it"
        text += f", so each update applies the earlier gradients again. That was seen in {count(len(repeats), 'step')} of the {len(run.steps)} that were read."
        clearing = _marks(run, "zerograd")
        backward = max(
            (one.mark for one in run.all_passes if one.mark.seq < total.seq), key=lambda own: own.seq, default=total
        )
        own_clearing = [own for own in clearing if len(run.by_op[own.op]) < len(repeats)]
        at = (
            own_clearing[0]
            if own_clearing and len({own.op.stack for own in clearing}) == 1
            else backward
            if total.is_backward
            else total
        )
        yield run.finding(
            at,
            "certain",
            text,
            "Clear the gradients once for each update: after it, or before its first backward pass.",
        )


def _may_be_buffer(run: Run, total: Value) -> bool:
    """An optimizer's own state may well be a plain sum."""
    is_by_hand = run.facts.get("framework") == "jax" and total.op.caller[1] is None
    return total.op.phase != Phase.OPTIMIZER or is_by_hand


def _way_back(total: Value, value: Value) -> list[Value] | None:
    """From an input of a sum to the gradient that it holds unscaled. A framework's own buffer may be clipped in place."""
    way = [value]
    while len(way) < _LONGEST_WAY and value.size == total.size:
        if value.low == value.high == 0 and not value.is_backward:
            return None
        is_clipped = total.is_backward and value.kind in _CLIPPING and not value.is_backward and value.inputs
        earlier = value.inputs[0] if is_clipped else value.source
        if earlier is None:
            return way if value.is_from_gradient and (value.kind == Kind.ADD or value.is_backward) else None
        way.append(value := earlier)
    return None


def _is_a_gradient(total: Value, carried: Value) -> bool:
    """Whether the other term is, and not its square."""
    for term in (own for own in total.inputs if own is not carried):
        for _ in range(_LONGEST_WAY):
            if term.is_backward:
                return True
            from_gradient = [own for own in term.inputs if own.is_from_gradient and own.size == term.size]
            is_linear = term.source or (term.kind in _CLIPPING and term.primitive != "square" and len(term.inputs) <= 2)
            if len(from_gradient) != 1 or not is_linear:
                break
            term = from_gradient[0]
    return False


def _is_followed_by_update(run: Run, used: Value, total: Value) -> bool:
    """Whether a weight was written from it before the sum went on."""
    later = reachable(
        [used],
        lambda own: [
            user for user in own.users if user.seq < total.seq and user.is_from_gradient and not user.is_backward
        ],
    )
    return any(own.op in run.update_ops for own in later)


def _is_applied(total: Value, applied: set[Value]) -> bool:
    later = reachable(
        [total], lambda own: [user for user in own.users if user.size == total.size and user.is_from_gradient]
    )
    return not applied.isdisjoint(later)


def _dropped(run: Run, calls: list[Value]) -> Iterator[Finding]:
    marks = [one.mark for one in run.all_passes]
    starts, ends = [mark.seq for mark in marks], in_order([*calls, *run.updates])
    gradients: list[list[Value]] = [[] for _ in marks]
    for value in run.values.values():
        if value.is_backward and value.is_loaded and (at := bisect.bisect(starts, value.seq)):
            gradients[at - 1].append(value)
    used = reachable([*run.updates, *marks], lambda value: value.inputs)
    clearing, loaded = _marks(run, "zerograd"), set(run.steps)
    by_loss: defaultdict[int, list[tuple[Value, Value | None]]] = defaultdict(list)
    for mark, own in zip(marks, gradients, strict=True):
        end = next((value for value in ends[bisect.bisect(ends, mark.seq, key=lambda value: value.seq) :][:1]), None)
        if end and loaded.issuperset(range(mark.step, end.step + 1)) and own and not any(value.is_bad for value in own):
            cleared = [value for value in clearing if mark.seq < value.seq < end.seq] or _overwritten(own, end)
            is_read = any(user.kind == Kind.READ for value in reachable(own, _outside_backward) for user in value.users)
            is_lost = used.isdisjoint(own) and cleared and not (is_read and run.updates)
            by_loss[mark.op.stack].append((mark, cleared[0] if is_lost else None))
    for passes in by_loss.values():
        lost = [(mark, cleared) for mark, cleared in passes if cleared]
        is_periodic = len(lost) >= max(FEWEST_STEPS, _LEAST_SHARE_DROPPED * len(passes))
        if is_periodic and not run.facts.get("skipped_updates", 0) >= len(lost) / 2:
            text = f"This throws away the gradients of the backward pass at {run.line(lost[0][0].op.stack)} before any update has read them"
            text += f": {len(lost)} of the {len(passes)} passes that were read came to nothing."
            yield run.finding(lost[0][1], "certain", text, "Clear the gradients only after the update that uses them.")


def _outside_backward(value: Value) -> list[Value]:
    return [user for user in value.users if not user.is_backward and user.step == value.step and user.is_from_gradient]


def _overwritten(gradients: list[Value], end: Value) -> list[Value]:
    """The assignments that put them into variables, where they should have been added."""
    return [
        own
        for own in in_order(reachable(gradients, _outside_backward))
        if own.primitive == "assignvariableop" and own.seq < end.seq
    ]

"""A gradient that one update has used is applied again by the next, or is cleared before any update has read it."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import FEWEST_STEPS, CannotLook, Run
from opscope.analysis.training.values import Op, Value, in_order, reachable
from opscope.recording.vocabulary import Kind, Phase

_SCALING = (Kind.MUL, Kind.DIV, Kind.CLAMP)
_LONGEST_WAY = 8  # from one link of a running sum to the next
_LEAST_SHARE_DROPPED = 1 / 3


def grad_clearing(run: Run) -> Iterator[Finding]:
    run.require_passes(FEWEST_STEPS)
    if len({value.step for value in (*run.updates, *run.marks("step"))}) < 2:
        raise CannotLook("fewer than two updates were seen")
    yield from _applied_again(run)
    yield from _thrown_away(run)


def _applied_again(run: Run) -> Iterator[Finding]:
    first_updates = _first_updates(run)
    repeats: defaultdict[Op, list[tuple[Value, Value]]] = defaultdict(list)
    for total in (own for own in reversed(first_updates) if own.kind == Kind.ADD and _is_buffer(run, own)):
        for way in filter(None, (_way_back(total, own) for own in total.inputs[: 1 if total.is_backward else 2])):
            updates = (first_updates[own] for own in way if own in first_updates)
            if (earlier := next((own for own in updates if own.seq < total.seq), None)) and _adds_gradient(total, way):
                repeats[total.op].append((total, earlier))
    most = max(repeats.values(), key=len, default=[])
    if len(steps := {total.step for total, _ in most}) >= 2:
        total, earlier = most[0]
        text = (
            f"The gradient that the update of step {earlier.step} used was still in its buffer when the next was added "
            f"to it, so it was applied again. That happened in {len(steps)} of the {len(run.steps)} steps read."
        )
        remedy = "Clear the gradients once for each update: after it, or before its first backward pass."
        yield run.finding(_place_to_clear(run, total, len(most)), "certain", text, remedy)


def _first_updates(run: Run) -> dict[Value, Value]:
    """For each gradient, or value made from one, the first update that it went into. The latest comes first."""
    found: dict[Value, Value] = {}
    for value in (own for own in reversed(run.values.values()) if own.is_from_gradient):
        updates = [value] if value.op in run.update_ops else [found[user] for user in value.users if user in found]
        if updates:
            found[value] = min(updates, key=lambda own: own.seq)
    return found


def _is_buffer(run: Run, total: Value) -> bool:
    """Unlike a weight, or the state of an optimizer, which may well be a plain sum."""
    is_by_hand = run.facts.get("framework") == "jax" and total.op.caller[1] is None
    return total.op not in run.update_ops and (total.op.phase != Phase.OPTIMIZER or is_by_hand)


def _way_back(total: Value, term: Value) -> list[Value] | None:
    """The term and its sources, if it is an unscaled sum of gradients, or whatever PyTorch's own buffer held."""
    way = list(itertools.islice(term.sources(), _LONGEST_WAY))
    if term.size != total.size or not term.is_from_gradient or term.low == term.high == 0:
        return None
    is_same_sum = (way[-1].kind, way[-1].op.stack) == (Kind.ADD, total.op.stack)
    return way if total.is_backward or is_same_sum or way[-1].is_backward else None


def _adds_gradient(total: Value, way: list[Value]) -> bool:
    """And not its square."""
    term = next((own for own in total.inputs if own is not way[0]), None)
    while term and not term.is_backward:
        factors = [own for own in term.inputs if own.is_from_gradient and own.size == term.size and own.seq < term.seq]
        is_linear = term.source is not None or (term.kind in _SCALING and term.primitive != "square")
        term = factors[0] if is_linear and len(factors) == 1 else None
    return term is not None


def _place_to_clear(run: Run, total: Value, repeats: int) -> Value:
    """The program's one `zero_grad`, if that runs too seldom. Else the backward pass, or its own sum."""
    clearing = run.marks("zerograd")
    if len({own.op.stack for own in clearing}) == 1 and len(clearing) < repeats:
        return clearing[0]
    marks = [one.mark for one in run.all_passes if one.mark.seq < total.seq and total.is_backward]
    return marks[-1] if marks else total


def _thrown_away(run: Run) -> Iterator[Finding]:
    by_loss: defaultdict[int, list[Value | None]] = defaultdict(list)
    for mark, clearing in _fates(run):
        by_loss[mark.op.stack].append(clearing)
    for stack, fates in by_loss.items():
        lost = [own for own in fates if own]
        is_scalers = run.facts.get("skipped_updates", 0) >= len(lost) / 2
        if len(lost) >= max(FEWEST_STEPS, _LEAST_SHARE_DROPPED * len(fates)) and not is_scalers:
            text = (
                f"This throws away the gradients of the backward pass at {run.line(stack)} before any update has read "
                f"them. That happened to {len(lost)} of the {len(fates)} passes read."
            )
            yield run.finding(lost[0], "certain", text, "Clear the gradients only after the update that uses them.")


def _fates(run: Run) -> Iterator[tuple[Value, Value | None]]:
    """Each loss that is followed to the next update, and what cleared its gradients if nothing used them."""
    marks, ends = [one.mark for one in run.all_passes], in_order([*run.marks("step"), *run.updates])
    used, calls, loaded = reachable([*run.updates, *marks], lambda own: own.inputs), run.marks("zerograd"), {*run.steps}
    gradients: defaultdict[int, list[Value]] = defaultdict(list)
    for value in run.values_of(lambda op: op.phase == Phase.BACKWARD):
        gradients[_count_before(marks, value) - 1].append(value)
    for at, mark in enumerate(marks):
        own, (end, *_) = gradients[at], [*ends[_count_before(ends, mark) :][:1], None]
        if not (end and own and loaded.issuperset(range(mark.step, end.step + 1))) or any(each.is_bad for each in own):
            continue
        later = in_order(reachable(own if used.isdisjoint(own) else (), _users_within_step))
        assignments = [each for each in later if each.primitive == "assignvariableop"]
        clearing = calls[_count_before(calls, mark) : _count_before(calls, end)] or assignments
        is_only_measured = run.updates and any(each.kind == Kind.READ for each in later)
        yield mark, clearing[0] if later and clearing and not is_only_measured else None


def _count_before(values: list[Value], value: Value) -> int:
    return bisect.bisect(values, value.seq, key=lambda own: own.seq)


def _users_within_step(value: Value) -> list[Value]:
    return [user for user in value.users if user.step == value.step and user.is_from_gradient]

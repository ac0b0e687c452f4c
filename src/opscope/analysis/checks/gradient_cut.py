"""A weight that is meant to be trained gets no gradient, or a term of the loss passes none on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.round_trips import RoundTrips
from opscope.analysis.training.run import FEWEST_STEPS, Run, it_or_them, named
from opscope.analysis.training.values import DETACHING, STEPPED, SUMS, Value, downstream, in_order, reachable
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind

_KEEP_IT = "Keep the value a tensor, on the gradient's graph, all the way to the loss."


def gradient_cut(run: Run) -> Iterator[Finding]:
    trips = RoundTrips(run.require_passes(FEWEST_STEPS))
    yield from list(_of_weights(run, trips)) or _of_terms(run, trips)


def _of_weights(run: Run, trips: RoundTrips) -> Iterator[Finding]:
    reached = {one.weights[value].name for one in run.passes for value in one.differentiated & one.weights.keys()}
    steps: defaultdict[int, dict[Weight, set[int]]] = defaultdict(lambda: defaultdict(set))
    cuts: dict[int, Value] = {}
    for one in run.passes:
        for value, weight in one.weights.items():
            if not weight.is_held or (weight.name in reached and weight.has_gradient is not False):
                continue
            if (cut := _cut_after(run, one, value, trips)) and _is_starved(run, one, value, cut):
                steps[cut.op.stack][weight].add(one.step)
                cuts.setdefault(cut.op.stack, cut)
    for stack, cut in cuts.items():
        if weights := [weight for weight, own in steps[stack].items() if len(own) >= FEWEST_STEPS]:
            them = it_or_them(weights)
            text = (
                f"{named(weights)} got no gradient in {count(run.step_count, 'step')}, though the loss is computed "
                f"from {them} and {run.line(weights[0].holder_stack)} means to train {them}. {_how(cut)}"
            )
            yield run.finding(cut, "certain", text, f"{_KEEP_IT} To freeze {them}, leave {them} out of the optimizer.")


def _is_starved(run: Run, one: Pass, value: Value, cut: Value) -> bool:
    weight = one.weights[value]
    if cut.primitive in DETACHING and value in cut.sources():
        return False  # the weight itself is detached, which is how one is frozen
    if weight.has_gradient:
        return cut.primitive in STEPPED and bool(cut.tracked)  # so the gradient is there, and is zero
    if cut.primitive in (*DETACHING, "nograd") and (run.was_loaded(weight) or _is_a_target(one, value)):
        return False
    if weight.has_gradient is None:
        return _is_updated_without_gradient(value)
    return not weight.is_written  # as an average of other weights is


def _is_updated_without_gradient(weight: Value) -> bool:
    """A custom rule can give a gradient where the ops show none. A mask, which freezes it, adds bare zeros."""
    step = min((own.step for own in weight.users), default=weight.step)

    def alike(values: list[Value]) -> list[Value]:
        return [own for own in values if own.size == weight.size and own.step == step and not own.is_activation]

    sums = [own for own in reachable([weight], lambda own: alike(own.users)) if own.kind in SUMS]
    terms = reachable(sums, lambda own: alike(own.inputs))
    is_masked = all(any(not own.inputs for own in total.inputs if own.size == weight.size) for total in sums)
    return not is_masked and not any(own.is_backward and own.is_from_gradient for own in terms)


def _is_a_target(one: Pass, weight: Value) -> bool:
    """Whether its model's result is what a trained one is compared with, and is no trained layer's input."""
    results = downstream(weight, lambda own: own in one.cone and own not in one.trained) | {weight}
    users = {user for value in results if value.op.is_float for user in one.trained.intersection(value.users)}
    operands = (each for user in users if user.op.is_layer for own in user.inputs for each in own.sources())
    if not one.weights.keys().isdisjoint(operands) or any(map(one.has_layer_after, users)):
        return False
    return any(
        (user.kind in (Kind.SUB, Kind.LOSS, Kind.MUL) or user.primitive == "squareddifference")
        and any(own in one.trained and own.size == value.size for own in user.inputs)
        and not one.has_layer_after(user)
        for value in results
        for user in one.trained.intersection(value.users)
    )


def _cut_after(run: Run, one: Pass, weight: Value, trips: RoundTrips) -> Value | None:
    """Where what is computed from a weight leaves the graph, if it still comes to the loss."""

    def is_before_loss(value: Value) -> bool:
        return value.step == one.step and value.seq < one.mark.seq and value.is_forward

    if weight not in one.cone:
        return trips.crossing(one, downstream(weight, is_before_loss), one.cone)
    tracked = _tracked_from([weight], one.cone.__contains__)
    leaving = {user for own in tracked for user in own.users if user in one.cone and not user.is_constant} - tracked
    if leaving:
        return _start_of_block(run, in_order(leaving)[-1])
    return next((own for own in in_order(tracked) if own.is_activation), None)  # it ran outside a tape


def _tracked_from(weights: Iterable[Value], within: Callable[[Value], bool]) -> set[Value]:
    def carries(user: Value, value: Value) -> bool:
        return value in user.differentiable_inputs() and (user.tracked is None or value.seq in user.tracked)

    return reachable(weights, lambda value: (user for user in value.users if within(user) and carries(user, value)))


def _start_of_block(run: Run, cut: Value) -> Value:
    """Of `no_grad`, for an op that would otherwise have passed the gradient."""
    marks = [own for own in run.marks("nograd") if own.step == cut.step and own.seq < cut.seq]
    if not (marks and cut.op.passes_gradient):
        return cut
    since = filter(None, map(run.values.get, range(marks[-1].seq, cut.seq + 1)))
    return cut if any(own.tracked for own in since) else marks[-1]


def _of_terms(run: Run, trips: RoundTrips) -> Iterator[Finding]:
    by_cut: defaultdict[int, dict[int, tuple[Value, Value]]] = defaultdict(dict)
    for one in run.passes:
        for total in (own for own in in_order(one.terms) if own.kind in SUMS and own in one.differentiated):
            for term in (total, *total.inputs):
                is_cut = term in one.from_weights and term not in one.trained
                if cut := _cut_of_term(run, one, term) if is_cut else _trip(one, term, trips):
                    by_cut[cut.op.stack][one.step] = cut, total
    for (cut, total), *_ in (own.values() for own in by_cut.values() if len(own) >= FEWEST_STEPS):
        text = (
            f"A term of the loss (added at {run.line(total.op.stack)}) is computed from trained weights but passes "
            f"them no gradient, so it changes the loss that you see and nothing that is learnt. {_how(cut)}"
        )
        yield run.finding(cut, "suspected", text, _KEEP_IT)


def _cut_of_term(run: Run, one: Pass, term: Value) -> Value | None:
    behind = reachable(
        [term], lambda own: () if own in one.trained else one.from_weights.intersection(one.inputs_of(own))
    )
    weights = [own for own in one.behind(term) if own in one.weights and one.weights[own].is_written]
    # The value of a surrogate is taken out of a loss in this way, and only its gradient is kept.
    is_surrogate = any(own in one.trained and own.size == 1 for own in behind)
    # A custom rule gives a gradient to an op that has none, and then the term itself has gradient ops.
    is_custom = any(own.primitive in STEPPED for own in behind) and term.op.stack in run.differentiated_stacks
    if is_surrogate or is_custom:
        return None
    tracked = _tracked_from(weights, one.cone.__contains__)
    cuts = [own for own in in_order(behind) if own not in tracked and not tracked.isdisjoint(own.inputs)]
    return _start_of_block(run, cuts[-1]) if cuts else None


def _trip(one: Pass, term: Value, trips: RoundTrips) -> Value | None:
    """For a term that comes from Python, or a sum that is given a number."""
    entries = {term} if term in one.from_weights else one.behind(term)
    if not any(map(trips.is_entry, entries)):
        return None
    results = reachable(
        one.trained & one.weights.keys(),
        lambda value: (own for own in value.users if own.step == one.step and own.seq < term.seq),
    )
    return trips.crossing(one, results, entries)


def _how(cut: Value) -> str:
    if cut.kind == Kind.READ:
        return f"The value leaves the framework here, by {cut.op.name}; that it comes back into the loss is inferred."
    if cut.kind == Kind.INPUT:
        return "This makes a new tensor with the same numbers, which has no history."
    if cut.primitive == "nograd":
        return "No gradient is tracked in this block."
    if cut.primitive in DETACHING:
        return f"{cut.op.name} stops the gradient here."
    if cut.primitive.startswith("assign"):
        return "No gradient goes through a variable that is written, such as a metric's total."
    if not cut.op.passes_gradient:
        return f"{cut.op.name} has no gradient."
    return f"The gradient is not tracked through {cut.op.name} here."

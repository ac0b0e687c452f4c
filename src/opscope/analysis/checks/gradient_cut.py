"""A weight that is meant to be trained gets no gradient, or a term of the loss passes none on."""

from collections import defaultdict
from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.passes import Pass, Weight
from opscope.analysis.training.run import FEWEST_STEPS, Run, named
from opscope.analysis.training.values import DETACHING, STEPPED, SUMS, Value, downstream, in_order, reachable
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind

_SCALING = (Kind.MUL, Kind.DIV)
_GATHERING = (Kind.VIEW, Kind.CAST, Kind.MOVE, Kind.SUM, Kind.MEAN)
_KEEP_IT = "Keep the value a tensor, on the gradient's graph, all the way to the loss."


def gradient_cut(run: Run) -> Iterator[Finding]:
    passes = run.require_passes(FEWEST_STEPS)
    varying = _varying_numbers(passes)
    cuts = list(_of_weights(run, passes, varying))
    yield from cuts or _of_terms(run, passes, varying)


def _of_weights(run: Run, passes: list[Pass], varying: set[int]) -> Iterator[Finding]:
    reached = {one.weights[value] for one in passes for value in one.differentiated & one.weights.keys()}
    reached_names = {weight.name for weight in reached}
    by_cut: defaultdict[int, dict[Weight, set[int]]] = defaultdict(lambda: defaultdict(set))
    shown: dict[int, Value] = {}
    for one in passes:
        for value, weight in one.weights.items():
            if not weight.is_held or (weight.name in reached_names and weight.has_gradient is not False):
                continue
            if (cut := _cut_after(run, one, value, varying)) and _is_starved(run, one, value, weight, cut):
                by_cut[cut.op.stack][weight].add(one.step)
                shown.setdefault(cut.op.stack, cut)
    for stack, steps in by_cut.items():
        if weights := [weight for weight, own in steps.items() if len(own) >= FEWEST_STEPS]:
            text = f"{named(weights)} got no gradient in {count(run.facts.get('steps', 0), 'step')}"
            text += (
                f", though the forward pass reads {'them' if len(weights) > 1 else 'it'} and the program means to train"
            )
            text += (
                f" {'them' if len(weights) > 1 else 'it'} ({run.line(weights[0].holder_stack)}). {_how(shown[stack])}"
            )
            remedy = f"{_KEEP_IT} If those weights are meant to be frozen, leave them out of the optimizer."
            yield run.finding(shown[stack], "certain", text, remedy)


def _is_starved(run: Run, one: Pass, value: Value, weight: Weight, cut: Value) -> bool:
    if cut.primitive in DETACHING and value in cut.sources():
        return False  # the weight itself is detached, which is how one is frozen
    if weight.has_gradient:
        return cut.primitive in STEPPED and bool(cut.tracked)  # so the gradient is there, and is zero
    is_on_purpose = cut.primitive in (*DETACHING, "nograd")
    if is_on_purpose and (run.was_loaded(weight) or _is_a_target(one, value)):
        return False
    if weight.has_gradient is None:
        return _is_updated_without_gradient(value)
    return not weight.is_written  # as an average of other weights is


def _is_updated_without_gradient(weight: Value) -> bool:
    """A custom rule can give a gradient where the ops show none."""

    def alike(values: list[Value]) -> list[Value]:
        return [own for own in values if own.size == weight.size and own.step == step]

    step = min((own.step for own in weight.users), default=weight.step)
    later = reachable([weight], lambda own: [user for user in alike(own.users) if not user.is_activation])
    sums = [own for own in later if own.kind in SUMS]
    return bool(sums) and not any(
        own.is_backward and own.is_from_gradient for own in reachable(sums, lambda own: alike(own.inputs))
    )


def _is_a_target(one: Pass, weight: Value) -> bool:
    """Whether its model's result is what a trained one is compared with."""
    for value in downstream(weight, lambda own: own in one.cone and own not in one.trained) | {weight}:
        for user in (own for own in value.users if own in one.trained):
            others = [own for own in user.inputs if own in one.trained and own.size == value.size]
            is_compared = user.kind in (Kind.SUB, Kind.LOSS, Kind.MUL) or user.primitive == "squareddifference"
            if (
                others
                and is_compared
                and not any(own.kind == Kind.MATMUL for own in downstream(user, one.cone.__contains__))
            ):
                return True
    return False


def _cut_after(run: Run, one: Pass, weight: Value, varying: set[int]) -> Value | None:
    """Where what is computed from a weight leaves the graph, if it still comes to the loss."""

    def is_before_loss(value: Value) -> bool:
        return value.step == one.step and value.seq < one.mark.seq and value.is_forward

    tracked = reachable(
        [weight], lambda own: [user for user in own.users if is_before_loss(user) and _carries(user, own)]
    )
    leaving = in_order({user for own in tracked for user in own.users if is_before_loss(user) and user not in tracked})
    if weight in one.cone:
        cuts = [own for own in leaving if own in one.cone and not own.is_constant]
        reader = next((own for own in in_order(tracked) if own.is_activation and own in one.cone), None)
        return _no_grad_around(run, cuts[-1]) if cuts else reader
    reads = [
        own for own in in_order(downstream(weight, is_before_loss)) if own.kind == Kind.READ and not own.op.marks_loss
    ]
    return next((own for own in reads[::-1] if _comes_back(one, own, varying)), None)


def _carries(user: Value, value: Value) -> bool:
    return value in user.differentiable_inputs() and (user.tracked is None or value.seq in user.tracked)


def _no_grad_around(run: Run, cut: Value) -> Value:
    """The start of the block, for an op that would otherwise have passed the gradient."""
    if cut.op.passes_gradient and cut.tracked == []:
        marks = (own for op, values in run.by_op.items() if op.primitive == "nograd" for own in values)
        return max(
            (own for own in marks if own.step == cut.step and own.seq < cut.seq), key=lambda own: own.seq, default=cut
        )
    return cut


def _varying_numbers(passes: list[Pass]) -> set[int]:
    """The sites at which a number from Python comes into a loss, and is another in each step."""
    seen: defaultdict[int, dict[int, object]] = defaultdict(dict)
    for one in passes:
        for value in one.computed:
            is_entry = value.kind == Kind.INPUT or (value.kind == Kind.FILL and value.size == 1)
            if is_entry and value.op.is_float:
                seen[value.op.id][one.step] = value.low, value.high
            elif value.kind in SUMS and value.size == 1 and len(value.inputs) == 1:
                seen[value.op.id][one.step] = repr(value.attributes)
    return {site for site, by_step in seen.items() if len(set(by_step.values())) == len(by_step) >= FEWEST_STEPS}


def _comes_back(one: Pass, read: Value, varying: set[int]) -> bool:
    """The way through Python is not recorded, so this goes by what enters the loss after the read."""
    if (
        not read.inputs
        or not (given := read.inputs[0]).op.is_float
        or any(own in one.differentiated for own in given.sources())
    ):
        return False
    entries = [own for own in one.computed if own.op.id in varying and own.seq > read.seq]
    if given.size == 1:
        return any(own.size == 1 for own in entries)
    terms = _terms(one)
    return any(own in terms or (own.shape or ())[:1] == (given.shape or ())[:1] for own in entries)


def _terms(one: Pass) -> set[Value]:
    """The single numbers that are scaled and summed to give the loss."""

    def parts(value: Value) -> list[Value]:
        inputs = one.inputs_of(value)
        if value.kind in _SCALING:
            scaled = [own for own in inputs if own in one.from_weights] or [
                own for own in inputs if not own.is_constant
            ]
            return scaled if len(scaled) == 1 and scaled[0].size == 1 else []
        is_stack = value.kind in _GATHERING and all(
            own.size == 1 or own.primitive in ("stack", "pack") or own.kind == Kind.INPUT for own in inputs
        )
        return inputs if is_stack or value.primitive == "neg" or (value.kind in SUMS and value.size == 1) else []

    return reachable([one.loss], parts)


def _of_terms(run: Run, passes: list[Pass], varying: set[int]) -> Iterator[Finding]:
    by_cut: defaultdict[int, dict[int, tuple[Value, Value]]] = defaultdict(dict)
    with_gradient = {
        run.loader.ops[op.forward_site].stack for op in run.loader.ops.values() if op.forward_site in run.loader.ops
    }
    for one in passes:
        terms = _terms(one)
        for total in (own for own in in_order(terms) if own.kind in SUMS and own in one.trained):
            for term in (own for own in total.inputs if own not in one.trained):
                cut = (
                    _cut_of_term(run, one, term, with_gradient)
                    if term in one.from_weights
                    else _read_before(run, one, term, varying)
                )
                if cut:
                    by_cut[cut.op.stack][one.step] = cut, total
            if total.op.id in varying and (cut := _read_before(run, one, total, varying)):
                by_cut[cut.op.stack][one.step] = cut, total
    for by_step in by_cut.values():
        if len(by_step) >= FEWEST_STEPS:
            cut, total = next(iter(by_step.values()))
            text = (
                f"A term of the loss (added at {run.line(total.op.stack)}) is computed from trained weights, but passes"
            )
            text += f" them no gradient, so it changes the loss that you see and nothing that is learnt. {_how(cut)}"
            yield run.finding(cut, "suspected", text, _KEEP_IT)


def _cut_of_term(run: Run, one: Pass, term: Value, with_gradient: set[int]) -> Value | None:
    behind = reachable(
        [term],
        lambda own: [] if own in one.trained else [each for each in one.inputs_of(own) if each in one.from_weights],
    )
    weights = [own for own in reachable([term], one.inputs_of) if own in one.weights and one.weights[own].is_written]
    # A surrogate's own value is taken out of the loss in this way, and only its gradient is kept.
    is_surrogate = any(own in one.trained and own.size == 1 for own in behind)
    is_custom = any(own.op.stack in with_gradient and own.primitive in STEPPED for own in behind)
    if not weights or is_surrogate or is_custom:
        return None
    tracked = reachable(weights, lambda own: [user for user in own.users if user in one.cone and _carries(user, own)])
    cuts = [own for own in in_order(behind) if own not in tracked and not tracked.isdisjoint(own.inputs)]
    return _no_grad_around(run, cuts[-1]) if cuts else None


def _read_before(run: Run, one: Pass, entry: Value, varying: set[int]) -> Value | None:
    """The read-out of a model's result, from which Python may have computed a term that it adds."""
    if not any(
        own.op.id in varying for own in (reachable([entry], one.inputs_of) if entry not in one.trained else [entry])
    ):
        return None
    reads = (own for op, values in run.by_op.items() if op.kind == Kind.READ and not op.marks_loss for own in values)
    for read in in_order(own for own in reads if own.step == one.step and own.seq < entry.seq and own.inputs)[::-1]:
        is_logged = read.inputs[0].size == 1 and any(own in one.differentiated for own in read.inputs[0].sources())
        if not is_logged and not reachable(read.inputs, one.inputs_of).isdisjoint(one.trained):
            return read
    return None


def _how(cut: Value) -> str:
    if cut.kind == Kind.READ:
        return f"The value leaves the framework here, by {cut.op.name}; that it comes back into the loss is inferred."
    if cut.primitive == "nograd":
        return "No gradient is tracked in this block."
    if cut.primitive in DETACHING:
        return f"{cut.op.name} stops the gradient here."
    if not cut.op.passes_gradient:
        return f"{cut.op.name} has no gradient."
    return f"The gradient is not tracked through {cut.op.name} here."

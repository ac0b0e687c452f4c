"""Where a large value got its size: the lines that multiplied it most, on the way from where it was ordinary."""

import math
from collections import defaultdict

from opscope.analysis.why.causes.leads import Clues, Finding, Lead, Offence, span
from opscope.analysis.why.causes.python_numbers import python_number
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind

ORDINARY = 10.0
_MOST_OPS = 5000
_LEAST_SHARE, _LEAST_GAIN = 0.2, 0.7  # of the value's orders of magnitude, and in orders
_WORTH_A_BRANCH = 100.0
_MOST_LINES = 2
_PRODUCTS = (Kind.MUL, Kind.MATMUL)


def explain_large(lead: Lead) -> Clues:
    """Goes by the largest operand, as far as something that the other rules know: state, data or a constant."""
    own, ends = lead.tensor, list[Lead]()
    orders = math.log10(max(own.magnitude, ORDINARY))
    floor = min(ORDINARY, own.magnitude / ORDINARY)
    gains = defaultdict[int, list[tuple[Tensor, float]]](list)
    for _ in range(_MOST_OPS):
        tensors = sorted((own for own in own.inputs if own.constant is None), key=lambda own: -own.magnitude)
        largest = tensors[0].magnitude if tensors else 0.0
        if own.magnitude > largest:
            gains[own.site["stack"]].append((own, math.log10(own.magnitude / max(largest, min(1.0, own.magnitude)))))
        if tiny := _tiny_divisor(lead, own, largest):
            ends.insert(0, tiny)
            break
        if own.kind in _PRODUCTS and len(tensors) > 1 and tensors[1].magnitude > _WORTH_A_BRANCH:
            ends += [lead.to(tensors[1], Offence.LARGE, tensors[1].magnitude)] * _is_a_source(tensors[1])
        if not tensors or largest <= floor:
            break
        if _is_a_source(own := tensors[0]):
            ends.insert(0, lead.to(own, Offence.LARGE, largest))
            break
    totals = {stack: sum(gain for _, gain in ops) for stack, ops in gains.items()}
    worst = sorted(totals, key=totals.__getitem__)[-_MOST_LINES:]
    stacks = [stack for stack in gains if stack in worst and totals[stack] >= max(_LEAST_GAIN, _LEAST_SHARE * orders)]
    # What multiplies two values that have both grown only passes their growth on.
    clues = [clue for stack in stacks if not _passes_on(gains[stack]) for clue in _amplifier(gains[stack])]
    return [*clues, *ends]


def _is_a_source(own: Tensor) -> bool:
    named = own.upstream.model_state | own.upstream.members.keys()
    is_named = any(
        each.seq in named or not named.isdisjoint(each.input_seqs[: each.carries]) for each in own.carried_from()
    )
    return is_named or own.root.is_from_last_iteration or not own.root.inputs or own.root.kind == Kind.INPUT


def _tiny_divisor(lead: Lead, own: Tensor, largest: float) -> Lead | None:
    divides = own.kind in (Kind.DIV, Kind.RECIPROCAL, Kind.RSQRT, Kind.ADDCDIV) and own.operands
    if not (divides and isinstance(divisor := own.operands[-1], Tensor) and own.magnitude > _WORTH_A_BRANCH * largest):
        return None
    least = (largest if own.kind == Kind.DIV else 1) / own.magnitude
    return lead.to(divisor, Offence.TINY, least**2 if own.kind == Kind.RSQRT else least)


def _passes_on(ops: list[tuple[Tensor, float]]) -> bool:
    own = max(ops, key=lambda pair: pair[1])[0]
    is_product = own.kind in _PRODUCTS and sum(source.magnitude > _WORTH_A_BRANCH for source in own.sources) > 1
    return is_product or (own.kind == Kind.POW and any(source.magnitude > _WORTH_A_BRANCH for source in own.sources))


def _amplifier(ops: list[tuple[Tensor, float]]) -> Clues:
    own, total = max(ops, key=lambda pair: pair[1])[0], sum(gain for _, gain in ops)
    if len(ops) > 2:
        first, last = ops[-1][0], ops[0][0]
        steps = [own.event["step"] for own in (first, last)]
        when = f", from step {steps[0]} on" if steps[0] != steps[1] else ""
        text = (
            f"The growth builds up here: {own.label} is on its way {len(ops)} times{when}, and multiplies it by "
            f"{number(10 ** min(total, 308), '.2g')} in all, as far as {number(last.peak)}."
        )
        return [Finding(own, text, "Normalise or damp the values between the repeats.")]
    given = [source for source in own.operands if isinstance(source, Tensor)]
    constants = [term for term in (*own.operands, own.number("value")) if isinstance(term, float)]
    if own.kind == Kind.WHERE and constants:
        return [Finding(own, f"{own.label} writes the number {number(max(constants, key=abs))}.")]
    before = span(max(given, key=lambda source: source.magnitude).bounds) if given else None
    text = f"{own.label} takes values {before} as far as {number(own.peak)}" if before else f"{own.label} makes it"
    if constants and own.kind in (Kind.MUL, Kind.DIV, Kind.ADD, Kind.SUB):
        return python_number(own, constants[0], f"{text}, with the number {number(constants[0])}.")
    return [Finding(own, f"{text}.")]

"""How an op comes to give zero, or a value too close to it."""

from dataclasses import replace

from opscope.analysis.dtypes import LIMITS, smallest_normal
from opscope.analysis.why.causes.leads import Clues, Finding, Fit, Lead, Offence, span
from opscope.analysis.why.causes.python_numbers import python_number
from opscope.analysis.why.syntax import floats_in
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind

_KEEPING = ("abs", "neg", "tanh", "sin", "sign", "square", "log1p", "expm1", "coalesce", "gelu", "silu", "leakyrelu")
_SATURATING = ("sigmoid", "logistic", "softplus", "softmax", "safesoftmax", "exp", "exp2")
_RANDOM_MASKS = ("bernoulli", "nativedropout")
_ORDINARY = 100.0
STABLE_FORM = "Stay in log space: use log_softmax, logsigmoid, logsumexp or a loss that takes logits."


def explain_zero(lead: Lead) -> Clues | None:
    own = lead.tensor
    if any(word in own.primitive for word in ("scatter", "segment", "indexadd", "bincount")):
        return _segment(lead)
    if own.primitive in _SATURATING and len(own.sources) == 1:
        return _underflow(lead, own.sources[0])
    if own.primitive in _RANDOM_MASKS:
        return [Finding(own, f"{own.label} sets elements to zero at random.")]
    if own.primitive == "logsoftmax" and lead.offence is Offence.ZERO:
        remedy = (
            None if own.dtype == "float64" else f"Compute it in a wider dtype than {own.dtype}, or clamp it below 0."
        )
        text = f"{own.label} rounds to exactly 0 in {own.dtype} for a class that is far ahead of the others"
        return [Finding(own, f"{text}: its inputs are {span(own.inputs[0].bounds if own.inputs else None)}.", remedy)]
    match own.kind:
        case Kind.MUL | Kind.DIV:
            return _product(lead)
        case Kind.ADD | Kind.SUB:
            return _sum_of_two(lead)
        case Kind.VARIANCE:
            return [lead.over(source, Offence.EQUAL) for source in own.sources[:1]]
        case Kind.MATMUL:
            return _matrix_product(lead)
        case Kind.SUM | Kind.MEAN | Kind.NORM | Kind.EXTREMUM:
            return _reduction(lead)
        case Kind.CLAMP if own.primitive not in _KEEPING:
            return _clamp(lead)
        case Kind.ATTENTION if masks := [mask for mask in own.inputs if mask.event["neg_inf"] or mask.dtype == "bool"]:
            text = f"{own.label} gives zeros for a query whose keys are all masked, and it was given a mask."
            offence = Offence.ZERO if masks[0].dtype == "bool" else Offence.MASKED
            return [Finding(own, text, "Leave each query at least one key."), lead.over(masks[0], offence)]
        case Kind.LOG:
            return [lead.to(source, Offence.VALUE, 1.0) for source in own.sources[:1]]
    if own.kind in (Kind.SQRT, Kind.POW) or own.primitive in _KEEPING or "sparse" in own.primitive:
        return _kept(lead, own.sources[0]) if own.sources else None
    return None


def rounds_to_zero(constant: float, dtype: str) -> bool:
    return dtype in LIMITS and 0 < constant <= LIMITS[dtype].smallest / 2


def _kept(lead: Lead, source: Tensor) -> Clues:
    """The op takes zero to zero."""
    if lead.offence is Offence.TINY:
        return [lead.to(source, Offence.TINY, abs(lead.value or 0) ** (2 if lead.tensor.kind == Kind.SQRT else 0.5))]
    return [lead.to(source)] if lead.fit(source) else _product_underflow(lead, [source])


def _underflow(lead: Lead, source: Tensor) -> Clues:
    own = lead.tensor
    if source.event["neg_inf"]:
        return [lead.to(source, Offence.MASKED)]
    result = "underflows to 0" if lead.offence is Offence.ZERO else "comes close to 0"
    found = Finding(own, f"{own.label} {result} in {own.dtype}: its inputs are {span(source.bounds)}.", STABLE_FORM)
    return [found, *([lead.to(source, Offence.LARGE, source.magnitude)] if source.magnitude > _ORDINARY else [])]


def _product(lead: Lead) -> Clues | None:
    own = lead.tensor
    factors = own.operands[:-1] if own.kind == Kind.DIV else own.operands
    if numbers := [factor for factor in factors if isinstance(factor, float) and abs(factor) <= abs(lead.value or 0)]:
        return python_number(own, numbers[0], f"{own.label} multiplies by the number {number(numbers[0])}.")
    tensors = [factor for factor in factors if isinstance(factor, Tensor)]
    if lead.offence is Offence.TINY and len(own.operands) == 2 and len(tensors) == 1:
        return [lead.to(tensors[0], Offence.TINY, min(map(abs, tensors[0].bounds or (0.0,))))]
    if source := lead.likeliest(tensors):
        return [lead.to(source)]
    if len(able := [factor for factor in tensors if lead.fit(factor) is Fit.YES]) > 1:
        text = f"Each factor of {own.label} holds zeros, and the recording does not show which gave this one."
        return [Finding(own, text, is_inconclusive=True), *(replace(lead.to(each), is_tentative=True) for each in able)]
    if own.kind == Kind.DIV and isinstance(divisor := own.operands[-1], Tensor) and divisor.event["pos_inf"]:
        return [Finding(own, f"{own.label} divides by Inf, which gives 0.")]
    return None if any(map(lead.fit, tensors)) else _product_underflow(lead, tensors)


def _product_underflow(lead: Lead, factors: list[Tensor]) -> Clues:
    own = lead.tensor
    least = [(min(map(abs, factor.bounds)), factor) for factor in factors if factor.bounds]
    if not least or own.dtype not in LIMITS or lead.offence is not Offence.ZERO:
        return []
    value, source = min(least, key=lambda pair: pair[0])
    text = (
        f"{own.label} underflows to 0 in {own.dtype}, from operands that are not zero but as small as {number(value)}."
    )
    return [
        Finding(own, text, "Rescale these values, or work with their logarithms."),
        lead.to(source, Offence.TINY, value),
    ]


def _sum_of_two(lead: Lead) -> Clues | None:
    own = lead.tensor
    tensors = [term for term in own.operands if isinstance(term, Tensor)]
    numbers = [term for term in own.operands if isinstance(term, float)]
    if len(tensors) == 1 and (lost := lost_epsilon(own)):
        return [lost, lead.to(tensors[0])]
    if len(tensors) == 1 and len(numbers) == 1:
        (source,), (constant,) = tensors, numbers
        if not constant or (lead.offence is Offence.TINY and abs(constant) <= 2 * abs(lead.value or 0)):
            return [lead.to(source)]
        return [lead.to(source, Offence.VALUE, constant if own.kind == Kind.SUB else -constant)]
    if len(tensors) != 2:
        return None
    if own.kind == Kind.ADD and all(term.bounds and term.bounds[0] >= 0 for term in tensors):
        return [replace(lead.to(term), is_tentative=True) for term in tensors]
    if zeros := [term for term in tensors if term.bounds == (0, 0)]:  # as a new bias is
        return [lead.to(next((term for term in tensors if term not in zeros), zeros[0]))]
    first, second = tensors
    if own.kind == Kind.SUB and first.root is second.root and not _is_all_pairs(own, first, second):
        text = f"{own.label} gives exactly 0 where two elements of one tensor are equal."
        return [Finding(own, text), lead.to(first.root, Offence.EQUAL)]
    if own.kind == Kind.SUB and first.root is second.root:
        text = f"{own.label} takes a tensor from itself, so where an element meets itself the result is exactly 0."
        return [
            Finding(own, text, "Leave out the pairs of an element with itself, or add an epsilon to their distance.")
        ]
    if own.kind == Kind.SUB and (equal := _spread_of(first, second)):
        return [lead.over(equal, Offence.EQUAL)]
    terms = "are equal" if own.kind == Kind.SUB else "cancel"
    how = "exactly 0" if lead.offence is Offence.ZERO else "nearly 0"
    text = (
        f"{own.label} gives {how} where its operands {terms}: they are {span(first.bounds)} and {span(second.bounds)}."
    )
    return [Finding(own, text)]


def _is_all_pairs(difference: Tensor, first: Tensor, second: Tensor) -> bool:
    """Whether it is taken between each element of a tensor and each other one, by broadcasting."""
    return first.size == second.size == first.root.size and (difference.size or 0) > (first.size or 0)


def _spread_of(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor x, if these are its maximum and its minimum, or itself and its mean."""

    def reduced(own: Tensor) -> Tensor:
        for _ in range(3):
            if (own := own.root).kind in (Kind.EXTREMUM, Kind.MEAN, Kind.SUM) and own.sources:
                return own.sources[0].root
            tensors = [term for term in own.operands if isinstance(term, Tensor)]
            own = tensors[0] if own.kind == Kind.DIV and len(tensors) == 1 else own
        return own

    return found if (found := reduced(second)) is not second.root and found in (reduced(first), first.root) else None


def lost_epsilon(own: Tensor) -> Finding | None:
    """A constant that was added or clamped to, and that is lost in the op's dtype."""
    if own.dtype not in LIMITS:
        return None
    catalog = own.upstream.catalog
    # TensorFlow has rounded them by the time that the op sees them.
    frames = catalog.inner_frames(own.site["id"]) if catalog.part.facts.get("framework") == "tensorflow" else []
    spelled_out = floats_in(catalog.excerpt(frames[-1])) if frames else []
    for constant in filter(None, (*map(own.number, own.attributes), *spelled_out)):
        if rounds_to_zero(constant, own.dtype):
            text = f"{number(constant, '.3g')} rounds to 0 in {own.dtype}"
            remedy = "Do this step in float32, or use an epsilon of at least 1e-4."
        elif 0 < abs(constant - 1) <= LIMITS[own.dtype].spacing / 4:
            text = f"{number(abs(constant - 1), '.3g')} is lost beside 1 in {own.dtype}"
            remedy = f"Work with logits instead, or use an epsilon above {LIMITS[own.dtype].spacing:.1g}."
        else:
            continue
        return Finding(own, f"The epsilon in {own.label} does nothing: {text}.", remedy, lost_epsilon=text)
    return None


def _clamp(lead: Lead) -> Clues | None:
    own = lead.tensor
    tensors = [source for source in own.sources if source.constant is None]
    if len(tensors) != 1 or not tensors[0].bounds:
        return None
    if lost := lost_epsilon(own):
        return [lost, lead.to(tensors[0])]
    if tensors[0].bounds[0] >= 0:
        return [lead.to(tensors[0])]
    if lead.offence is Offence.ZERO and own.range and own.range[0] == 0:
        which = "each of the elements that were then reduced" if lead.is_whole else "a negative input"
        return [Finding(own, f"{own.label} turns {which} into exactly 0: its inputs are {span(tensors[0].bounds)}.")]
    return None


def _reduction(lead: Lead) -> Clues | None:
    own = lead.tensor
    if not own.inputs:
        return None
    source = own.inputs[0]
    if source.size == 0:
        return [lead.to(source, Offence.EMPTY)]
    if "prod" in own.primitive:
        return [lead.to(source)] if lead.fit(source) else _product_underflow(lead, [source])
    if not lead.fit(source):
        least = min(map(abs, source.bounds or (1.0,)))
        is_underflow = own.kind == Kind.NORM and source.dtype in LIMITS and least**2 < smallest_normal(source.dtype)
        return _product_underflow(lead, [source]) if is_underflow else None
    is_least = "min" in own.primitive
    return [lead.to(source) if is_least or (source.size == own.size) else lead.over(source)]


def _matrix_product(lead: Lead) -> Clues | None:
    """A row of zeros gives one, whatever the weights are."""
    factors = lead.tensor.sources[-2:] if "add" in lead.tensor.primitive else lead.tensor.sources[:2]
    if zeros := [own for own in factors if own.bounds == (0, 0)]:
        return [lead.over(zeros[-1])]
    states = lead.tensor.upstream.model_state
    given = [own for own in factors if not any(each.seq in states for each in own.carried_from())]
    return [lead.over(source)] if (source := lead.likeliest(given or factors)) else None


def _segment(lead: Lead) -> Clues | None:
    own = lead.tensor
    if "bincount" not in own.primitive:
        values = [source for source in own.sources if source.bounds != (0, 0)]
        if not values or ("segment" not in own.primitive and len(values) == len(own.sources)):
            return None
        if lead.fit(values[-1]) is Fit.YES:
            text = f"{own.label} leaves 0 where a segment is empty, or gets only zeros"
            return [Finding(own, f"{text}: its terms are {span(values[-1].bounds)}.")]
    text = f"{own.label} leaves 0 for an empty segment: no index points to it."
    return [Finding(own, text, "Handle the empty segments: mask them, or divide by count.clamp_min(1).")]

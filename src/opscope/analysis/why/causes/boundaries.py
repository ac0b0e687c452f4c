"""How an op comes to give a negative number, one value in particular, or values that are all equal."""

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why.causes.leads import Clues, Finding, Fit, Lead, Offence, span
from opscope.analysis.why.causes.python_numbers import python_number
from opscope.analysis.why.causes.zeros import STABLE_FORM, lost_epsilon
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.vocabulary import Kind

_SATURATING = ("sigmoid", "logistic", "tanh", "softmax", "safesoftmax", "erf")
_ROUNDINGS = 64  # of the operands, within which a result is put down to rounding


def explain_negative(lead: Lead) -> Clues | None:
    own = lead.tensor
    tensors = [term for term in own.operands if isinstance(term, Tensor)]
    negative = [term for term in tensors if lead.fit(term)]
    constant = next((term for term in own.operands if isinstance(term, float)), None)
    if own.kind == Kind.MATMUL:
        where = f"{own.site['module']} ({own.label})" if own.site["module"] else own.label
        text = f"The negative number is a plain output of {where}, which is {span(own.bounds)}."
        return [Finding(own, text, "Pass that output through softplus or exp before it is used as a positive number.")]
    if own.kind == Kind.SUB or (own.kind == Kind.ADD and len(tensors) > 1):
        return _difference(lead)
    if own.kind in (Kind.MUL, Kind.DIV, Kind.ADD) and constant is not None and constant < 0 and not negative:
        return python_number(own, constant, f"{own.label} is given the negative number {number(constant)}.")
    keeps_sign = own.kind in (Kind.MUL, Kind.DIV, Kind.ADD, Kind.SUM, Kind.MEAN, Kind.EXTREMUM, Kind.CLAMP)
    if (
        keeps_sign
        and own.primitive != "neg"
        and len(negative) == 1
        and not (own.kind != Kind.ADD and (constant or 0) < 0)
    ):
        return [lead.to(negative[0], Offence.NEGATIVE)]
    return None


def _difference(lead: Lead) -> Clues | None:
    own = lead.tensor
    if len(own.operands) != 2 or own.range is None:
        return None
    first, second = (span(term.bounds) if isinstance(term, Tensor) else number(term) for term in own.operands)
    scale = max(term.magnitude if isinstance(term, Tensor) else abs(term) for term in own.operands)
    least = own.range[0]
    if own.dtype in LIMITS and 0 < -least < _ROUNDINGS * LIMITS[own.dtype].spacing * scale:
        text = (
            f"{own.label} cancels: its operands reach {number(scale)}, and the result of {number(least)} is no more "
            f"than their rounding in {own.dtype}."
        )
        return [Finding(own, text, "Clamp that result with clamp_min(eps), or subtract before you square and sum.")]
    if own.kind == Kind.SUB and isinstance(own.operands[0], float) and isinstance(term := own.operands[1], Tensor):
        return [lead.to(term, Offence.VALUE, term.bounds[1])] if term.bounds else None
    negative = [term for term in own.operands if isinstance(term, Tensor) and lead.fit(term)]
    found = Finding(own, f"{own.label} goes below zero, to {number(least)}: its operands are {first} and {second}.")
    return [found, lead.to(negative[0], Offence.NEGATIVE)] if own.kind == Kind.ADD and len(negative) == 1 else [found]


def explain_value(lead: Lead) -> Clues | None:
    own, value = lead.tensor, lead.value or 0.0
    tensors = [term for term in own.operands if isinstance(term, Tensor)]
    constant = next((term for term in own.operands if isinstance(term, float)), None)
    if len(tensors) == 1 and (before := _inverse(own, value, constant)) is not None:
        number_set = python_number(own, constant) if constant is not None else []
        return [*number_set, lead.to(tensors[0], Offence.VALUE if before else Offence.ZERO, before)]
    if abs(value) == 1 and tensors and own.primitive in (*_SATURATING, "exp"):
        if own.primitive == "exp" and lead.to(tensors[0], Offence.ZERO).fit(tensors[0]) is Fit.YES:
            return [lead.to(tensors[0], Offence.ZERO)]
        text = (
            f"{own.label} rounds to exactly {number(value)} in {own.dtype}: its inputs are {span(tensors[0].bounds)}."
        )
        remedy = (
            "Work from its input instead, as a loss that takes logits does." if own.primitive == "tanh" else STABLE_FORM
        )
        return [
            Finding(own, text, remedy if own.dtype in ("float32", "float64") else f"Do this step in float32. {remedy}")
        ]
    if value == 1 and own.kind == Kind.POW and isinstance(own.operands[0], float) and tensors:
        return [lead.to(tensors[0], Offence.ZERO)]
    if own.kind == Kind.CLAMP and own.range and value in own.range and own.primitive != "abs":
        text = f"{own.label} lets {lead.what} through: its result is {span(own.range)}."
        given = [lead.to(source) for source in tensors if lead.fit(source) is Fit.YES]
        return [lost_epsilon(own) or Finding(own, text, "Move that bound inwards by an epsilon."), *given[:1]]
    if own.dtype in LIMITS and 0 < abs(value) - 1 < _ROUNDINGS * LIMITS[own.dtype].spacing:
        return [
            Finding(own, f"{own.label} gives {number(value)}, which is past 1 by no more than rounding in {own.dtype}.")
        ]
    if own.kind == Kind.EXTREMUM and (source := lead.likeliest(own.sources[:1])):
        return [lead.to(source)]
    return None


def _inverse(own: Tensor, value: float, constant: float | None) -> float | None:
    """What the op's one tensor held, for it to give `value`."""
    if own.primitive == "neg":
        return -value
    if own.primitive == "square" or (own.kind == Kind.POW and constant == 2):
        ends = own.inputs[0].bounds or (0.0, 0.0)
        return max(ends, key=abs) if own.range and value == own.range[1] else None
    if constant is None or len(own.operands) != 2 or own.number("alpha") not in (None, 1):
        return None
    is_first = isinstance(own.operands[0], Tensor)
    match own.kind:
        case Kind.ADD:
            return value - constant
        case Kind.SUB:
            return value + constant if is_first else constant - value
        case Kind.MUL if constant:
            return value / constant
        case Kind.DIV if is_first:
            return value * constant
    return None


def explain_equal(lead: Lead) -> Clues | None:
    """The ranges can follow it only while the whole of a tensor is one number."""
    own = lead.tensor
    if own.bounds == (0, 0):
        return [lead.to(own, Offence.ZERO)]
    before = (
        own.sources[0].bounds
        if own.kind == Kind.CLAMP and own.sources and own.primitive not in ("abs", "neg")
        else None
    )
    if before and own.range and (before[0] < own.range[0] or before[1] > own.range[1]):
        change = f"it takes values {span(before)} to ones {span(own.range)}"
        return [Finding(own, f"{own.label} makes the values beyond a bound equal: {change}.")]
    if not (own.bounds and own.bounds[0] == own.bounds[1]):
        return None
    tensors = [source for source in own.sources if source.constant is None]
    alike = [source for source in tensors if source.bounds and source.bounds[0] == source.bounds[1]]
    return [lead.to(alike[0])] if alike and len(alike) == len(tensors) else None

"""Where a -Inf, an empty selection or the answer of a comparison comes from."""

import math

from opscope.analysis.why.causes.leads import Clues, Finding, Lead, Offence, span
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.phrases import count
from opscope.recording.vocabulary import Kind

_COMPARISONS = {
    name: symbol
    for symbol, names in {
        "==": "eq equal",
        "!=": "ne notequal",
        ">": "gt greater",
        ">=": "ge greaterequal",
        "<": "lt less",
        "<=": "le lessequal",
    }.items()
    for name in names.split()
}
_NEGATIONS = ("not", "bitwisenot", "logicalnot", "invert")


def explain_masked(lead: Lead) -> Clues | None:
    own = lead.tensor
    masked = [source for source in own.inputs if lead.fit(source) and source.constant is None]
    leads: Clues = [lead.to(source) for source in masked]
    share = _share(own)
    if own.kind == Kind.EXTREMUM and not masked and any(word in own.primitive for word in ("scatter", "segment")):
        text = f"{own.label} leaves -Inf for an empty segment, to which no index points ({share})."
        return [Finding(own, text, "Replace the results of empty segments, with where(count > 0, result, 0).")]
    if len(masked) > 1 and own.kind == Kind.ADD:
        shares = " and ".join(map(_share, masked[:2]))
        return [Finding(own, f"{own.label} joins two masks: -Inf in {shares} make {share}."), *leads]
    if masked and not (own.kind == Kind.WHERE and _density(own) > _density(masked[0])):
        return leads[:2]
    if own.kind == Kind.LOG and own.sources:
        return [Finding(own, f"{own.label} of zero makes -Inf ({share})."), lead.to(own.sources[0], Offence.ZERO)]
    if own.kind == Kind.WHERE:
        return [Finding(own, f"{own.label} masks with -Inf here ({share})."), *chosen_by(lead, -math.inf), *leads]
    if own.kind in (Kind.CAST, Kind.MUL, Kind.ADD) and (sources := [each for each in own.sources if each.bounds]):
        given = min(sources, key=lambda source: source.bounds or ())
        if own.event["neg_inf"] and given.magnitude > 1 and -math.inf not in own.operands:
            text = f"{own.label} overflows to -Inf in {own.dtype} ({share}): its inputs are {span(given.bounds)}."
            return [Finding(own, text, "Mask with finfo(dtype).min of the dtype that the scores have.")]
    return [Finding(own, f"{own.label} writes -Inf here ({share}).")]


def chosen_by(lead: Lead, constant: float) -> Clues:
    """The condition for which a `where` gave this constant."""
    own = lead.tensor
    conditions = [source for source in own.inputs if source.dtype == "bool"][:1]
    branches = [source.constant for source in own.sources]
    if own.primitive.startswith("maskedfill"):
        is_true = True
    elif len(branches) == 2 and constant in branches:
        is_true = (branches[0] == constant) != (
            own.primitive == "selectn"
        )  # which has its branches the other way round
    else:
        return [lead.over(condition, Offence.COMPARED) for condition in conditions]
    return [Lead(condition, Offence.VALUE if is_true else Offence.ZERO, is_true, True) for condition in conditions]


def explain_answer(lead: Lead) -> Clues | None:
    """Of an op that gives booleans."""
    own = lead.tensor
    is_known, is_true = lead.offence is not Offence.COMPARED, bool(lead.value)
    tensors = [source for source in own.operands if isinstance(source, Tensor)]
    if own.primitive in _NEGATIONS and tensors:
        flipped = lead.to(tensors[0], Offence.ZERO if is_true else Offence.VALUE, float(not is_true))
        return [flipped if is_known else lead.to(tensors[0])]
    if (symbol := _COMPARISONS.get(own.primitive)) is None:
        return [lead.to(source, Offence.COMPARED) for source in tensors[:2] if source.dtype == "bool"]
    constant = own.operands[1] if len(own.operands) == 2 and isinstance(own.operands[1], float) else None
    test = f"{symbol} {number(constant, 'g')}" if constant is not None else symbol
    where = "for each of the elements that count" if lead.is_whole else "for this element"
    text = (
        f"The comparison {test} is {str(is_true).lower()} {where}."
        if is_known
        else f"The comparison {test} decides it."
    )
    if is_known and constant is not None and tensors and symbol == ("==" if is_true else "!="):
        is_ignored_label = lead.is_whole and constant < 0 and "int" in (tensors[0].dtype or "")
        remedy = f"Drop or mend the examples whose labels are all {constant:g}." if is_ignored_label else None
        return [Finding(own, text, remedy), lead.to(tensors[0], Offence.VALUE if constant else Offence.ZERO, constant)]
    return [Finding(own, text), *(lead.to(source, Offence.COMPARED) for source in tensors[:2])]


def explain_empty(lead: Lead) -> Clues | None:
    own = lead.tensor
    if empty := [source for source in own.inputs if source.size == 0]:
        return [lead.to(empty[0])]
    if not own.inputs:
        return None
    text = f"{own.label} selects nothing from a tensor of shape {own.inputs[0].shape}."
    return [Finding(own, text), *(lead.over(mask, Offence.ZERO) for mask in own.inputs[:2] if mask.dtype == "bool")]


def _density(own: Tensor) -> float:
    return float((own.event["neg_inf"] or 0) / (own.size or 1))


def _share(own: Tensor) -> str:
    return f"{own.event['neg_inf'] or 0:,} of {count(own.size or 0, 'element')}"

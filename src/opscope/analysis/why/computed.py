"""Mechanisms for an op that made a non-finite value from finite inputs. The first that fits is the answer.

Each says only what the op's recorded values bear out. If none fits, the answer shows the values.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opscope.analysis.why import growth
from opscope.analysis.why.birth import Birth, Value
from opscope.analysis.why.causes.leads import Clues, Lead, Offence
from opscope.analysis.why.causes.trail import follow
from opscope.analysis.why.causes.zeros import rounds_to_zero
from opscope.analysis.why.domains import outside_domain
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.why.gradients import explain_gradient
from opscope.analysis.why.matrices import explain_matrix
from opscope.analysis.wording import number, op_and_line
from opscope.recording.vocabulary import Kind, Phase

INDEX_REMEDY = "Look for a label or an id that is too large, or for a padding value such as -100 that is not masked."
_IGNORE_INDEX = -100
_CAN_OVERFLOW = (
    *(Kind.EXP, Kind.POW, Kind.MUL, Kind.ADD, Kind.SUB, Kind.DIV, Kind.ADDCDIV, Kind.RECIPROCAL, Kind.CAST, Kind.MOVE),
    *(Kind.MATMUL, Kind.SUM, Kind.MEAN, Kind.VARIANCE, Kind.NORM, Kind.GAMMA),
)


def explain_computed(birth: Birth) -> Explanation:
    mechanisms = (
        explain_gradient,
        _own_epsilon,
        _domain,
        _variance,
        _empty_reduction,
        _index,
        _loss,
        _attention,
        explain_matrix,
    )
    for mechanism in (*mechanisms, _overflow):
        if found := mechanism(birth):
            return found
    what = f"the gradient of {birth.forward['op']}" if birth.forward else birth.op
    if birth.kind in (Kind.FILL, Kind.WHERE):
        text = (
            f"{what} sets its result to NaN, which is how such a function reports an argument outside its domain, or a "
            "failure. Its inputs were finite, and the recording does not show which it was."
        )
        return Explanation("domain", text)
    text = f"{what} made a non-finite value from finite inputs: {birth.equation()}. The values do not show why."
    return Explanation("unknown", text)


def _own_epsilon(birth: Birth) -> Explanation | None:
    own = birth.setting("eps")
    if own == 0 and birth.flow["nan"]:
        text = f"division by zero: {birth.op} has eps = 0, so nothing keeps its divisor above zero ({birth.share()})."
        return Explanation("domain", text, "Give it an eps above zero.")
    if own is not None and rounds_to_zero(own, birth.dtype) and birth.site["phase"] == Phase.OPTIMIZER:
        lost = f"{number(own, '.3g')} rounds to 0 in {birth.dtype}"
        return _epsilon_underflow(birth, lost, birth.site["id"], None)
    return None


def _epsilon_underflow(birth: Birth, lost: str, site: int, remedy: str | None) -> Explanation:
    result = "log of zero" if birth.kind == Kind.LOG else "division by zero"
    text = f"epsilon underflow: {lost}, which leaves a {result}: {birth.equation()}."
    if birth.site["phase"] == Phase.OPTIMIZER:
        remedy = "Keep the weights in float32 and use autocast, or give the optimizer an eps of at least 1e-4."
    return Explanation("epsilon_underflow", text, remedy, [f"The epsilon is in {op_and_line(birth.catalog, site)}."])


def _domain(birth: Birth) -> Explanation | None:
    if (outside := outside_domain(birth)) is None:
        return None
    for found in follow(outside.clues).findings if outside.given.first == 0 else ():
        if found.lost_epsilon:
            lost = _epsilon_underflow(birth, found.lost_epsilon, found.tensor.site["id"], found.remedy)
            return replace(lost, details=[], clues=outside.clues)
    return Explanation("domain", f"{outside.name}: {birth.equation()}.", outside.remedy, clues=outside.clues)


def _variance(birth: Birth) -> Explanation | None:
    """A normalisation takes the root of a variance that it is given."""
    given = next((own for own in birth.inputs if own.name in ("running_var", "variance") and own.row["min"]), None)
    if birth.kind != Kind.NORMALIZE or not birth.flow["nan"] or given is None or given.row["min"] >= 0:
        return None
    text = f"sqrt of a negative number: {birth.op} is given a variance below zero, {given} ({birth.share()})."
    return Explanation("domain", text, "Keep the variance positive.", clues=birth.follow(given, Offence.NEGATIVE))


def _empty_reduction(birth: Birth) -> Explanation | None:
    given = birth.input(0)
    if given is None or given.size is None or not birth.result or not birth.result.size:
        return None
    if given.size == 0:
        result = "0 / 0" if birth.flow["nan"] else "infinite"
        text = f"empty reduction: {birth.op} of an empty tensor, of shape {given.row['shape']}, is {result}."
        remedy = "Skip this term when the selection is empty, or divide a sum by count.clamp_min(1)."
        return Explanation("empty_reduction", text, remedy, clues=birth.follow(given, Offence.EMPTY))
    correction = 1 if (setting := birth.setting("correction")) is None else setting
    samples = given.size // birth.result.size
    if birth.kind == Kind.VARIANCE and samples <= correction and birth.flow["nan"]:
        text = (
            f"{birth.op} of a single sample: with {samples} element (shape {given.row['shape']}) there are no degrees "
            f"of freedom, so it divides 0 by 0 ({birth.share()})."
        )
        return Explanation("empty_reduction", text, "Pass correction=0, or drop or skip batches of one.")
    return None


def _index(birth: Birth) -> Explanation | None:
    indices = [value for value in birth.inputs[1:] if value.is_integer and value.row["min"] is not None]
    if birth.kind != Kind.MOVE or not birth.flow["nan"] or not indices or not (shape := birth.inputs[0].row["shape"]):
        return None
    low, high = indices[0].row["min"], indices[0].row["max"]
    if low >= 0 and high < min(shape):
        return None
    text = (
        f"index out of range: {birth.op} gives NaN where it reads outside an array of shape {shape}: "
        f"{birth.equation(indices)}."
    )
    clues = birth.follow(indices[0], Offence.VALUE, low if low < 0 else high)
    return Explanation("index_out_of_range", text, INDEX_REMEDY, clues=clues)


def _loss(birth: Birth) -> Explanation | None:
    scores, target = birth.input(0), birth.input(1)
    if scores is None or target is None:
        return None
    if birth.kind == Kind.CROSS_ENTROPY and birth.flow["nan"] and (found := _no_target(birth, target)):
        return found
    if birth.kind == Kind.CTC and not birth.flow["nan"]:
        needs = f"a target needs more frames than its input has{_lengths(birth)}"
        text = f"no alignment: {needs}, so its CTC loss is inf ({birth.share()})."
        return Explanation("no_alignment", text, "Filter out such samples, or pass zero_infinity=True.")
    low, high = target.row["min"], target.row["max"]
    if birth.op == "SparseSoftmaxCrossEntropyWithLogits" and scores.row["shape"] and None not in (low, high):
        classes = scores.row["shape"][-1]
        if low < 0 or high >= classes:
            span = f"{number(low, '.0f')} to {number(high, '.0f')}"
            text = f"label out of range: the labels go from {span}, but there are {classes} classes."
            remedy = f"Keep the labels from 0 to {classes - 1}, or give the model more outputs."
            return Explanation(
                "domain", text, remedy, clues=birth.follow(target, Offence.VALUE, low if low < 0 else high)
            )
    if birth.op == "kl_div" and low is not None and low < 0:
        text = f"{birth.op} outside its domain: {birth.equation()}."
        remedy = "Give it probabilities as its target, or pass log_target=True."
        return Explanation("domain", text, remedy, clues=birth.follow(target, Offence.NEGATIVE))
    return None


def _lengths(birth: Birth) -> str:
    given, at = birth.tensor.attributes if birth.tensor else {}, birth.result.index() if birth.result else []
    with suppress(KeyError, IndexError, TypeError):
        frames, labels = (number(given[name][at[0]], ".0f") for name in ("input_lengths", "target_lengths"))
        return f" ({labels} labels, and a blank between repeats, in {frames} frames)"
    return ""


def _no_target(birth: Birth, target: Value) -> Explanation | None:
    remedy = "Skip such batches, or use reduction='sum' with your own divisor."
    ignored, weight = birth.setting("ignore_index"), birth.input(2)
    ignored = _IGNORE_INDEX if ignored is None else ignored
    if target.row["min"] == target.row["max"] == ignored:
        text = f"empty reduction: every target is ignored, as each is {ignored:.0f}, so the mean loss is 0 / 0."
        return Explanation(
            "empty_reduction", text, remedy, clues=birth.follow(target, Offence.VALUE, ignored, is_whole=True)
        )
    if weight and weight.row["min"] == 0 and not _is_huge(birth):
        text = "empty reduction: every target is ignored or has weight 0, so the mean loss is 0 / 0."
        return Explanation("empty_reduction", text, remedy, clues=birth.follow(weight, Offence.ZERO))
    return None


def _is_huge(birth: Birth) -> bool:
    """Whether the product of two inputs could pass the limit, inside an op that then subtracts infinities."""
    largest = max((value.magnitude for value in birth.inputs if not value.is_integer), default=0.0)
    return birth.limits is not None and largest > math.sqrt(birth.limits.largest) / 16


def _overflow(birth: Birth) -> Explanation | None:
    limits = birth.limits
    is_plain = birth.kind in _CAN_OVERFLOW and (not birth.flow["nan"] or birth.kind == Kind.CAST)
    if limits and not birth.flow["nan"]:
        is_plain |= any(value.magnitude > math.sqrt(limits.largest) for value in birth.inputs)
    if limits is None or not (is_plain or _is_huge(birth)):
        return None
    op = f"the gradient of {birth.forward['op']} ({birth.op})" if birth.forward else birth.op
    text = f"overflow in {op}: {birth.equation()}. The largest {birth.dtype} is {limits.largest:.5g}."
    remedy = "Scale or normalise the values that come in."
    if not is_plain:
        text = f"{text} That is inferred from the size of its inputs, as what happens inside the op is not recorded."
    if birth.kind == Kind.EXP:
        text += f" exp passes it above {math.log(limits.largest):.4g}."
        remedy = "Clamp the argument, subtract its maximum first, or use a stable form (logsumexp, softplus, sigmoid)."
    elif birth.kind == Kind.CAST and birth.dtype.startswith("float8"):
        remedy = f"This cast does not saturate, so clamp the values to ±{limits.largest:.5g} before it."
    elif birth.dtype == "float16":
        remedy = "Do this step in float32 or bfloat16, or scale the values that come in."
    clues = [
        clue
        for own in birth.inputs
        if not own.is_tensor and own.magnitude > 1
        for clue in birth.follow(own, Offence.LARGE)
    ]
    if (
        birth.kind == Kind.ADD
        and len(masks := [own for own in birth.inputs if (own.first or 0) < -limits.largest / 2]) > 1
    ):
        text += " Both operands are near its least value, as masks are."
        remedy = "Join the masks as booleans, and fill once."
        clues += birth.follow(masks[-1], Offence.LARGE, masks[-1].magnitude)
    found = Explanation("overflow", text, remedy, clues=_largest_input(birth) + clues)

    own, step = growth.magnitudes(birth.catalog, birth.site["name"], birth.flow["step"]), birth.flow["step"]
    is_compiled = (birth.catalog.event(birth.flow["seq"]) or {}).get("call") is not None
    has_own = not (is_compiled or birth.catalog.part.is_guarded) or len(own) == step
    points = own if has_own else growth.losses(birth.catalog, step)
    if not (trend := growth.rising_tail(points)):
        return found
    first = growth.onset(points, trend)
    text = (
        f"growth over steps: {'its magnitude' if has_own else 'the loss'} rose from {number(first.magnitude)} at "
        f"step {first.step} to {number(trend[-1].magnitude)} at step {trend[-1].step}. Then came {text}"
    )
    remedy = "If it is the weights that grow, lower the learning rate, clip the gradients, or normalise the inputs."
    return replace(found, id="growth", text=text, remedy=remedy, trend=trend)


def _largest_input(birth: Birth) -> Clues:
    """Or the divisor, if it is further from 1 than the dividend is."""
    divisor = birth.input(-1) if birth.kind in (Kind.DIV, Kind.ADDCDIV, Kind.RECIPROCAL) else None
    others = [value for value in birth.inputs if value is not divisor and not value.is_integer]
    largest = max(others, key=lambda value: value.magnitude, default=None)
    if divisor and divisor.first and abs(divisor.first) * (largest.magnitude if largest else 1) < 1:
        return birth.follow(divisor, Offence.TINY, abs(divisor.first))
    sources = [own for own in birth.tensor.sources if own.constant is None] if birth.tensor else []
    source = max(sources, key=lambda own: own.magnitude, default=None)
    enough = math.sqrt(birth.limits.largest) / 16 if birth.limits and birth.kind == Kind.MUL else math.inf
    if largest and largest.magnitude >= min(source.magnitude if source else 0, enough):  # else it was overwritten
        return birth.follow(largest, Offence.LARGE, largest.magnitude)
    return [Lead(source, Offence.LARGE, source.magnitude)] if source else []


def _attention(birth: Birth) -> Explanation | None:
    remedy = "Leave each row at least one unmasked position."
    if "attention" in birth.op and birth.site["slot"] == 1 and birth.value == -math.inf:
        text = (
            f"the mask leaves some queries no key: {birth.op} gives each of them a log-sum-exp of -inf "
            f"({birth.share(with_first=True)})."
        )
        return Explanation("masked_softmax", text, "Leave such queries out where the log-sum-exp is used.")
    masks = [value for value in birth.inputs if value.row["dtype"] == "bool"]
    for mask in masks if birth.kind in (Kind.SOFTMAX, Kind.ATTENTION) and birth.flow["nan"] else ():
        if (values := birth.array(mask)) is not None and values.ndim and np.any(values.all(-1) | ~values.any(-1)):
            text = (
                f"{birth.op} gave NaN from finite inputs ({birth.share()}), as it does for a row whose keys are all "
                f"masked. In {mask.name}, a row is the same throughout."
            )
            return Explanation(
                "masked_softmax", text, remedy, clues=birth.follow(mask, Offence.COMPARED, is_whole=True)
            )
    return None

"""Mechanisms for an op that made a non-finite value from finite inputs. The first that fits is the answer."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why import growth, upstream
from opscope.analysis.why.birth import Birth, Value
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.wording import line_of, number, op_and_line
from opscope.recording.vocabulary import Kind, Phase

_ABOVE_ZERO = "Keep the argument above zero, for example with clamp_min(eps)."
_SAFE_DIVISOR = "Keep the divisor away from zero: add a small epsilon, or clamp it."
_INSIDE_ONE = "Clamp the argument to [-1 + eps, 1 - eps]."
SAFE_WHERE = "Make the input safe too, as in where(ok, f(where(ok, x, 1)), other), or select the elements first."


class _Domain(NamedTuple):
    """Arguments that one kind of op is not defined for."""

    kinds: tuple[Kind, ...]
    argument: int
    is_outside: Callable[[float], bool]
    gives_nan: bool | None  # tells the cases apart when the argument was overwritten
    name: str
    remedy: str


_DOMAINS = [
    _Domain((Kind.LOG,), 0, lambda x: x == 0, False, "log of zero", _ABOVE_ZERO),
    _Domain((Kind.LOG,), 0, lambda x: x < 0, True, "log of a negative number", _ABOVE_ZERO),
    _Domain((Kind.XLOGY,), 1, lambda x: x <= 0, None, "log of a number that is not positive", _ABOVE_ZERO),
    _Domain((Kind.LOG1P,), 0, lambda x: x <= -1, None, "log1p of -1 or less", "Keep the argument above -1."),
    _Domain(
        (Kind.SQRT, Kind.RSQRT), 0, lambda x: x < 0, True, "sqrt of a negative number",
        "Clamp the argument with clamp_min(eps): rounding can take a variance or a squared distance below zero.",
    ),
    _Domain((Kind.RSQRT,), 0, lambda x: x == 0, False, "division by the sqrt of zero", _ABOVE_ZERO),
    _Domain((Kind.ACOS,), 0, lambda x: abs(x) > 1, True, "{op} outside its domain [-1, 1]", _INSIDE_ONE),
    _Domain((Kind.ATANH,), 0, lambda x: abs(x) >= 1, None, "{op} outside its domain (-1, 1)", _INSIDE_ONE),
    _Domain((Kind.ACOSH,), 0, lambda x: x < 1, True, "{op} of less than 1", "Clamp the argument to at least 1 + eps."),
    _Domain((Kind.LOGIT,), 0, lambda x: not 0 < x < 1, None, "{op} outside (0, 1)", "Clamp it to [eps, 1 - eps]."),
    _Domain((Kind.GAMMA,), 0, lambda x: x <= 0, None, "{op} at a pole", _ABOVE_ZERO),
    _Domain((Kind.RECIPROCAL,), 0, lambda x: x == 0, False, "division by zero", _SAFE_DIVISOR),
    _Domain((Kind.DIV, Kind.REMAINDER, Kind.ADDCDIV), -1, lambda x: x == 0, None, "division by zero", _SAFE_DIVISOR),
]  # fmt: skip

_SINGULAR_POINTS: dict[str, tuple[str, str]] = {
    Kind.SQRT: ("at 0", "Add a small epsilon under the root: sqrt(x + eps)."),
    Kind.RSQRT: ("near 0", "Add a small epsilon under the root."),
    Kind.NORM: ("at a zero vector", "Compute it as sqrt(sum of squares + eps)."),
    Kind.VARIANCE: ("where all values are equal", "Compute it as sqrt(var + eps)."),
    Kind.POW: ("at a base of 0 (or, for the exponent, below 0)", "Keep the base above zero with clamp_min(eps)."),
    Kind.ACOS: ("at -1 and 1", _INSIDE_ONE),
    Kind.ATANH: ("at -1 and 1", _INSIDE_ONE),
    Kind.ACOSH: ("at 1", "Clamp the argument to at least 1 + eps."),
    Kind.ATAN2: ("at the origin", "Add a small epsilon to one argument."),
    Kind.LOG: ("at 0", _ABOVE_ZERO),
    Kind.XLOGY: ("at 0", _ABOVE_ZERO),
    Kind.DIV: ("at a divisor of 0, or one whose square underflows", _SAFE_DIVISOR),
    Kind.LINALG: ("at a singular matrix or repeated eigenvalues", "Add a little jitter to the matrix, or use float64."),
}
_CAN_OVERFLOW = (
    *(Kind.EXP, Kind.POW, Kind.MUL, Kind.ADD, Kind.SUB, Kind.DIV, Kind.ADDCDIV, Kind.RECIPROCAL, Kind.CAST, Kind.MOVE),
    *(Kind.MATMUL, Kind.SUM, Kind.MEAN, Kind.VARIANCE, Kind.NORM, Kind.GAMMA),
)


def explain_computed(birth: Birth) -> Explanation:
    for mechanism in (
        _gradient,
        _lost_epsilon,
        _domain,
        _power,
        _empty_reduction,
        _index,
        _loss,
        _overflow,
        _attention,
    ):
        if found := mechanism(birth):
            return found
    if birth.kind in (Kind.FILL, Kind.WHERE):
        what = f"the gradient of {birth.forward['op']}" if birth.forward else "the function called here"
        return Explanation(
            "domain", f"outside its domain: {what} is undefined for this argument, and says so with NaN."
        )
    if birth.kind == Kind.LINALG:
        text = f"{birth.op} met a matrix that is singular, ill-conditioned or outside its domain: {birth.equation()}."
        return Explanation("singular_matrix", text, "Add a little jitter to the diagonal, or use float64.")
    return Explanation("unknown", f"{birth.op} made a non-finite value from finite inputs: {birth.equation()}.")


def _gradient(birth: Birth) -> Explanation | None:
    forward = birth.forward
    if forward is None or forward["kind"] not in _SINGULAR_POINTS:
        return None
    is_singular = birth.kind in (Kind.OTHER, Kind.NORM) or _domain(birth) or _power(birth)
    if not is_singular:
        return None
    point, remedy = _SINGULAR_POINTS[forward["kind"]]
    inside = f"In its gradient, {birth.op}: {birth.equation()}."
    is_zero_gradient = birth.value is not None and math.isnan(birth.value)
    if is_zero_gradient and (where := upstream.masking_op(birth.catalog, birth.flow["seq"])) is not None:
        text = (
            f"unselected where branch: the mask at {line_of(birth.catalog, where)} discards these elements, but the "
            f"gradient still runs through {forward['op']}, whose derivative is infinite {point}, and 0 * inf is NaN."
        )
        return Explanation("unselected_branch", text, SAFE_WHERE, [inside])
    # A graph prunes a forward op whose result nothing needs. It then has a site, but no output.
    finite = (
        "" if forward["slot"] is None and forward["kernel"] == forward["op"] else "the forward pass is finite, but "
    )
    text = f"singular gradient: {finite}the derivative of {forward['op']} is infinite {point}."
    return Explanation("singular_gradient", text, remedy, [inside])


def _outside_domain(birth: Birth) -> tuple[_Domain, Value] | None:
    for domain in _DOMAINS:
        if birth.kind in domain.kinds and (given := birth.input(domain.argument)) is not None:
            if given.first is not None:
                fits = domain.is_outside(given.first)
            else:
                fits = domain.argument == 0 and domain.gives_nan in (None, bool(birth.flow["nan"]))
            if fits:
                return domain, given
    return None


def _lost_epsilon(birth: Birth) -> Explanation | None:
    own = birth.setting("eps")
    if own == 0 and birth.flow["nan"]:
        text = f"division by zero: {birth.op} has eps = 0, so nothing keeps its divisor above zero ({birth.share()})."
        return Explanation("domain", text, "Give it an eps above zero.")
    if own is not None and upstream.rounds_to_zero(own, birth.dtype) and birth.site["phase"] == Phase.OPTIMIZER:
        lost: upstream.LostEpsilon | None = upstream.LostEpsilon(birth.site["id"], own, birth.dtype)
    elif (outside := _outside_domain(birth)) and outside[1].first == 0:
        lost = upstream.lost_epsilon(birth.catalog, outside[1])
    else:
        return None
    if lost is None:
        return None
    result = "log of zero" if birth.kind == Kind.LOG else "division by zero"
    rounds = "is lost beside 1" if lost.beside_one else "rounds to 0"
    text = (
        f"epsilon underflow: {number(lost.epsilon, '.3g')} {rounds} in {lost.dtype}, which leaves a {result}: "
        f"{birth.equation()}."
    )
    remedy = "Do this step in float32, or use an epsilon of at least 1e-4."
    if lost.beside_one:
        remedy = f"Work with logits instead, or use an epsilon above {LIMITS[lost.dtype].spacing:.1g}."
    elif birth.site["phase"] == Phase.OPTIMIZER:
        remedy = "Keep the weights in float32 and use autocast, or give the optimizer an eps of at least 1e-4."
    return Explanation(
        "epsilon_underflow", text, remedy, [f"The epsilon is in {op_and_line(birth.catalog, lost.site)}."]
    )


def _domain(birth: Birth) -> Explanation | None:
    if (outside := _outside_domain(birth)) is None:
        return None
    domain, given = outside
    name = domain.name.format(op=birth.op)
    if birth.kind == Kind.DIV and birth.flow["nan"] and birth.value is not None and math.isnan(birth.value):
        name += " (0 / 0)"
    text = f"{name}: {birth.equation()}."
    return Explanation("domain", text, domain.remedy, _provenance(birth, given))


def _provenance(birth: Birth, given: Value) -> list[str]:
    if given.first == 0:
        trail, what = list(upstream.zero_trail(birth.catalog, given)), "zero"
        computed = [event for event in trail if birth.catalog.row("sites", event["site"])["kind"] != Kind.VIEW]
        source = computed[-1] if computed else None
    else:
        source, what = upstream.producer(birth.catalog, given), "argument"
    if source is None:
        return []
    site = birth.catalog.row("sites", source["site"])
    if site["kind"] == Kind.CAST and (count := upstream.integer_behind(birth.catalog, source)):
        site = birth.catalog.row("sites", count["site"])
    if site["op"] == "input" and birth.catalog.part.is_guarded:
        return []  # it may only be older than the replay
    if site["kind"] == Kind.INPUT:
        return [f"The {what} was in the data that entered at {line_of(birth.catalog, site['id'])}."]
    return [f"The {what} came from {op_and_line(birth.catalog, site['id'])}."]


def _power(birth: Birth) -> Explanation | None:
    base, exponent = birth.input(0), birth.input(1)
    if birth.kind != Kind.POW or not base or not exponent or base.first is None or exponent.first is None:
        return None
    if base.first < 0 and exponent.first % 1:
        name, remedy = "pow of a negative base to a fractional power", "Clamp the base to be positive, or take its abs."
    elif base.first == 0 and exponent.first < 0:
        name, remedy = "pow of zero to a negative power", "Keep the base above zero with clamp_min(eps)."
    else:
        return None
    return Explanation("domain", f"{name}: {birth.equation()}.", remedy, _provenance(birth, base))


def _empty_reduction(birth: Birth) -> Explanation | None:
    given = birth.input(0)
    if given is None or given.size is None or not birth.result or not birth.result.size:
        return None
    if given.size == 0:
        text = f"empty reduction: {birth.op} of an empty tensor, of shape {given.row['shape']}, is 0 / 0."
        remedy = "Skip this term when the selection is empty, or divide a sum by count.clamp_min(1)."
        source = birth.catalog.event(given.row["seq"])
        details = [f"The empty tensor came from {op_and_line(birth.catalog, source['site'])}."] if source else []
        return Explanation("empty_reduction", text, remedy, details)
    correction = 1 if (setting := birth.setting("correction")) is None else setting
    samples = given.size // birth.result.size
    if birth.kind == Kind.VARIANCE and samples <= correction:
        text = (
            f"{birth.op} of a single sample: with {samples} element (shape {given.row['shape']}) there are no degrees "
            f"of freedom, so it divides 0 by 0 ({birth.share()})."
        )
        return Explanation("empty_reduction", text, "Pass correction=0, or drop or skip batches of one.")
    return None


def _index(birth: Birth) -> Explanation | None:
    indices = [value for value in birth.inputs[1:] if "int" in (value.row["dtype"] or "")]
    if birth.kind != Kind.MOVE or not birth.flow["nan"] or not indices:
        return None
    text = (
        f"index out of range: {birth.op} gives NaN where it reads outside an array of shape "
        f"{birth.inputs[0].row['shape']}: {birth.equation(indices)}."
    )
    remedy = "Look for a label or an id that is too large, or for a padding value such as -100 that is not masked."
    return Explanation("index_out_of_range", text, remedy)


def _loss(birth: Birth) -> Explanation | None:
    if birth.kind == Kind.CROSS_ENTROPY and birth.flow["nan"] and not _is_huge(birth):
        text = "empty reduction: every target is ignored or has weight 0, so the mean loss is 0 / 0."
        return Explanation("empty_reduction", text, "Skip such batches, or use reduction='sum' with your own divisor.")
    if birth.kind == Kind.CTC and not birth.flow["nan"]:
        text = f"no alignment: a target needs more frames than its input has, so its CTC loss is inf ({birth.share()})."
        return Explanation("no_alignment", text, "Filter out such samples, or pass zero_infinity=True.")
    if birth.op == "SparseSoftmaxCrossEntropyWithLogits" and len(birth.inputs) == 2 and birth.inputs[0].row["shape"]:
        classes, labels = birth.inputs[0].row["shape"][-1], birth.inputs[1].row
        if None not in (labels["min"], labels["max"]) and (labels["min"] < 0 or labels["max"] >= classes):
            span = f"{number(labels['min'], '.0f')} to {number(labels['max'], '.0f')}"
            text = f"label out of range: the labels go from {span}, but there are {classes} classes."
            return Explanation(
                "domain", text, f"Keep the labels from 0 to {classes - 1}, or give the model more outputs."
            )
    if birth.op == "kl_div":
        return Explanation("domain", f"{birth.op} outside its domain: {birth.equation()}.")
    return None


def _is_huge(birth: Birth) -> bool:
    """Whether the product of two inputs could pass the limit, inside an op that then subtracts infinities."""
    largest = max((value.magnitude for value in birth.inputs), default=0.0)
    return birth.limits is not None and largest > math.sqrt(birth.limits.largest) / 16


def _overflow(birth: Birth) -> Explanation | None:
    limits = birth.limits
    is_plain = birth.kind in _CAN_OVERFLOW and (not birth.flow["nan"] or birth.kind == Kind.CAST)
    if limits is None or not (is_plain or _is_huge(birth)):
        return None
    op = f"the gradient of {birth.forward['op']} ({birth.op})" if birth.forward else birth.op
    text = f"overflow in {op}: {birth.equation()}. The largest {birth.dtype} is {limits.largest:.5g}."
    remedy = "Scale or normalise the values that come in."
    if birth.kind == Kind.EXP:
        text += f" exp passes it above {math.log(limits.largest):.4g}."
        remedy = "Clamp the argument, subtract its maximum first, or use a stable form (logsumexp, softplus, sigmoid)."
    elif birth.dtype == "float16":
        remedy = "Do this step in float32 or bfloat16, or scale the values that come in."
    found = Explanation("overflow", text, remedy)

    own, step = growth.magnitudes(birth.catalog, birth.site["name"], birth.flow["step"]), birth.flow["step"]
    is_compiled = (birth.catalog.event(birth.flow["seq"]) or {}).get("call") is not None
    has_own = not (is_compiled or birth.catalog.part.is_guarded) or len(own) == step
    trend = growth.rising_tail(own if has_own else growth.losses(birth.catalog, step))
    if not trend:
        tensors = [value for value in birth.inputs if value.is_tensor]
        largest = max(tensors, key=lambda value: value.magnitude, default=None)
        source = largest and upstream.producer(birth.catalog, largest)
        if source and birth.kind not in (Kind.DIV, Kind.ADDCDIV, Kind.RECIPROCAL):
            return replace(found, details=[f"The large values came from {op_and_line(birth.catalog, source['site'])}."])
        return found
    text = (
        f"growth over steps: {'its magnitude' if has_own else 'the loss'} rose from {number(trend[0].magnitude)} at "
        f"step {trend[0].step} to {number(trend[-1].magnitude)} at step {trend[-1].step}. Then came {text}"
    )
    remedy = "The run diverged. Lower the learning rate, clip the gradients, or normalise the inputs."
    return Explanation("growth", text, remedy, [], trend)


def _attention(birth: Birth) -> Explanation | None:
    if birth.kind not in (Kind.SOFTMAX, Kind.ATTENTION) or not any(
        value.row["dtype"] == "bool" for value in birth.inputs
    ):
        return None
    text = f"{birth.op} gave NaN from finite inputs ({birth.share()}), as it does for a row whose keys are all masked."
    return Explanation("masked_softmax", text, "Leave each row at least one unmasked position.")

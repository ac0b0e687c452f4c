"""Mechanisms for a birth in the backward pass, told in terms of the forward op."""

import math
from typing import NamedTuple

from opscope.analysis.why.birth import Birth
from opscope.analysis.why.causes.leads import Clues, Fit, Lead, Offence
from opscope.analysis.why.domains import ABOVE_ZERO, INSIDE_ONE, SAFE_DIVISOR, Outside, outside_domain
from opscope.analysis.why.explanation import Explanation
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import line_of, non_finite_word
from opscope.recording.vocabulary import Kind

SAFE_WHERE = "Make the input safe too, as in where(ok, f(where(ok, x, 1)), other), or select the elements first."

_DEPTH, _WIDTH = 8, 16


class _Point(NamedTuple):
    """At which a derivative is infinite. `values` are those of the forward op's `operand` there, or of its result."""

    where: str
    remedy: str
    operand: int | None
    values: tuple[float, ...] = (0.0,)


_POINTS: dict[str, _Point] = {
    Kind.SQRT: _Point("at 0", "Add a small epsilon under the root: sqrt(x + eps).", None),
    Kind.RSQRT: _Point("at 0", "Add a small epsilon under the root.", 0),
    Kind.NORM: _Point("at a zero vector", "Compute it as sqrt(sum of squares + eps).", None),
    Kind.VARIANCE: _Point("where all values are equal", "Compute it as sqrt(var + eps).", None),
    Kind.POW: _Point("at a base of 0", "Keep the base above zero with clamp_min(eps).", 0),
    Kind.ACOS: _Point("at -1 and 1", INSIDE_ONE, 0, (1.0, -1.0)),
    Kind.ATANH: _Point("at -1 and 1", INSIDE_ONE, 0, (1.0, -1.0)),
    Kind.ACOSH: _Point("at 1", "Clamp the argument to at least 1 + eps.", 0, (1.0,)),
    Kind.ATAN2: _Point("at the origin", "Add a small epsilon to one argument.", -1),
    Kind.LOG: _Point("at 0", ABOVE_ZERO, 0),
    Kind.LOG1P: _Point("at -1", "Keep the argument above -1.", 0, (-1.0,)),
    Kind.XLOGY: _Point("at 0", ABOVE_ZERO, -1),
    Kind.DIV: _Point("at a divisor of 0", SAFE_DIVISOR, -1),
}


def explain_gradient(birth: Birth) -> Explanation | None:
    if birth.forward is None or not ((outside := outside_domain(birth)) or birth.kind in (Kind.OTHER, Kind.NORM)):
        return None
    forward = birth.tensor and birth.upstream.forward_of(birth.tensor)
    order, op = _order_and_op(birth)
    derivative = f"the {order}derivative of {op}"
    inside = f"In its gradient, {birth.op}: {birth.equation()}."
    point = _POINTS.get(birth.forward["kind"])
    lead = point and forward and _at_point(forward, point)
    is_zero = outside is not None and outside.given.first == 0
    if point and (lead or (forward is None and (is_zero or outside is None))):
        claim, remedy = f"{derivative} is infinite {point.where}", point.remedy
        clues: Clues = [lead] if lead else outside.clues if outside else []
    elif outside:
        claim, remedy = f"the formula for {derivative} meets {_article(outside.name)}", _remedy(birth, outside, op)
        clues = outside.clues
    else:
        return None
    if not order and _does_harm_in_second_derivative(birth):
        claim += f". The first derivative masks that out, but the second derivative of {op} does not"
    if birth.value is not None and math.isnan(birth.value) and (mask := _masking_op(birth.tensor)) is not None:
        text = (
            f"unselected where branch: the mask at {line_of(birth.catalog, mask)} discards these elements, but the "
            f"gradient still runs through {op}. There {claim}, and with a gradient of 0 that gives NaN."
        )
        return Explanation("unselected_branch", text, SAFE_WHERE, [inside], clues=clues)
    text = f"singular gradient: {_of_forward_result(forward, birth.forward['op'])}{claim}."
    return Explanation("singular_gradient", text, remedy, [inside], clues=clues)


def _at_point(forward: Tensor, point: _Point) -> Lead | None:
    """None if the ranges rule that out."""
    tensors = [own for own in forward.operands if isinstance(own, Tensor)]
    own = forward if point.operand is None else tensors[point.operand] if tensors else None
    if own is None:
        return None
    leads = [Lead(own, Offence.VALUE if value else Offence.ZERO, value) for value in point.values]
    best = max(leads, key=lambda lead: lead.fit(own))
    return None if best.fit(own) is Fit.NO else best


def _of_forward_result(forward: Tensor | None, op: str) -> str:
    if forward is None or forward.event["finite"] is None or forward.is_gradient:
        return ""
    return (
        f"the result of {op} is finite, but "
        if forward.event["finite"]
        else f"{op} itself gave {non_finite_word(forward.event)}, and "
    )


def _order_and_op(birth: Birth) -> tuple[str, str]:
    """A gradient of a gradient op is a higher derivative of the op that they all go back to."""
    assert birth.forward is not None
    site, order = birth.forward, 1
    while site["forward_site"] is not None and site["forward_site"] < site["id"]:
        site, order = birth.catalog.row("sites", site["forward_site"]), order + 1
    order = max(order, birth.site["name"].count("/grad/"))
    return {1: "", 2: "second ", 3: "third "}.get(order, "higher "), site["op"]


def _does_harm_in_second_derivative(birth: Birth) -> bool:
    forward = birth.site["name"].partition("/grad/")[0]
    later = (birth.catalog.site_row(flow)["name"] for flow in birth.history if flow["id"] > birth.flow["id"])
    name = next(later, "")
    return birth.flow["masked_by"] is not None and name.startswith(f"{forward}/grad/") and name.count("/grad/") == 2


def _article(name: str) -> str:
    return name if name.endswith(("]", ")")) and "domain" in name else f"a {name}"


def _remedy(birth: Birth, outside: Outside, op: str) -> str:
    assert birth.forward is not None
    if birth.forward["kind"] == Kind.LINALG:
        return "Add a little jitter to the matrix, which parts equal eigenvalues and lifts zero ones, or use float64."
    return f"Keep the argument of {op} away from that point, or write it in a form that is smooth there."


def _masking_op(gradient: Tensor | None) -> int | None:
    """The site of a nearby `where` or mask of the program's, whose gradient flows into this gradient op."""
    level = [gradient] if gradient else []
    for _ in range(_DEPTH):
        level = [own for own in level if own.is_gradient and own.site["forward_site"] is not None]
        for own in level:
            forward = own.upstream.catalog.row("sites", own.site["forward_site"])
            if forward["kind"] == Kind.WHERE and forward["forward_site"] is None:
                return int(forward["id"])
        level = [source for own in level for source in own.inputs[:4]][:_WIDTH]
    return None

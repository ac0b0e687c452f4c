"""Softmax, and scaled dot-product attention."""

import math
from functools import cache

import numpy as np

from opscope.analysis.diff.events import NONE
from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function, Option
from opscope.recording.sketch import sketch
from opscope.recording.vocabulary import Kind

_MOST_OPS = 6
_UNMASKED = "not masked"
_LATER, _EARLIER = "over the later keys", "over the earlier keys"


def softmax(terms: Expressions, key: int) -> Function | None:
    if terms.kind(key) == Kind.SOFTMAX:
        return _whole_softmax(terms, key)
    if terms.kind(key) != Kind.EXP or len(terms.operands(key)) != 1:
        return None
    totals = [user for user in terms.users(key) if terms.kind(user) == Kind.SUM]
    shares = [user for total in totals for user in terms.users(total) if terms.sources(user) == [key, total]]
    if not shares:
        return None
    (scores,) = terms.sources(key)
    if terms.kind(scores) == Kind.SUB and len(terms.sources(scores)) == 2:  # less its maximum
        scores = terms.sources(scores)[0]
    ops = terms.between(scores, shares[0])
    return Function(
        "softmax", key, frozenset(ops), shares[0], terms.read_by(ops), _axis(terms.axes(totals[0]), totals[0])
    )


def attention(terms: Expressions, key: int) -> Function | None:
    if terms.kind(key) == Kind.ATTENTION:
        return _fused(terms, key)
    if not (shares := softmax(terms, key)) or shares.name != "softmax" or not shares.operands:
        return None
    scoring = _back_to_product(terms, terms.moves_behind(shares.operands[0])[-1], _MOST_OPS)
    if not scoring or not (mixing := _on_to_product(terms, shares.result)):
        return None
    values = [own for own in terms.operands(mixing[-1]) if terms.moves_behind(own)[-1] not in (shares.result, *mixing)]
    operands, scalings = _unscaled(terms, terms.operands(scoring[-1])[-2:])
    scalings += [op for op in scoring if terms.factor(op) is not None]
    alpha = terms.events.attributes(scoring[-1]).get("alpha")
    scale = math.prod(terms.factor(op) or 1 for op in scalings) * (alpha if isinstance(alpha, float) else 1.0)
    masks = [op for op in scoring if terms.events.is_masked[op]]
    options = {"scale": _scale(scale, scalings[-1] if scalings else scoring[-1]), **shares.options}
    if not masks:
        options["mask"] = _mask(0, [], scoring[0])
    elif (zeros := terms.events.row(shares.result).get("zeros")) is not None:
        shape = terms.events.dimensions(shares.result)
        options["mask"] = _mask(zeros / max(math.prod(shape), 1), shape[-2:], masks[-1])
        if "axis" in options and options["axis"].value == -1:
            options |= _triangle(terms, masks[-1], shape, zeros)
    ops = frozenset([*shares.ops, *scoring, *mixing, *scalings])
    return Function("attention", scoring[-1], ops, mixing[-1], operands + values, options)


def _whole_softmax(terms: Expressions, key: int) -> Function:
    events, operands = terms.events, terms.operands(key)
    axes, result = terms.axes(key), key
    if axes is None and events.facts(key).op in ("Softmax", "LogSoftmax") and operands:
        # TensorFlow's works along the last axis, so the same call swaps any other with that, and back.
        axes, before = [-1], events.facts(operands[0])
        if before.op == "Transpose" and before.texts == events.facts(key).texts:
            axes = _swapped_axis(events.dimensions(terms.operands(operands[0])[0]), events.dimensions(operands[0]))
            result = next((int(op) for op in events.readers(key) if events.facts(op).op == "Transpose"), key)
    return Function(terms.name(key), key, frozenset([key]), result, operands, _axis(axes, key))


def _swapped_axis(before: list[int], after: list[int]) -> list[int] | None:
    changed = [at - len(before) for at, (one, other) in enumerate(zip(before, after, strict=False)) if one != other]
    alike = [at - len(before) for at, extent in enumerate(before[:-1]) if extent == before[-1]]
    return changed[:1] or (alike if len(alike) == 1 else None)


def _fused(terms: Expressions, key: int) -> Function | None:
    events, given = terms.events, terms.events.attributes(key)
    tensors = [source for source in events.inputs(key) if events.size[source] > 1]
    if "scaleddotproduct" not in terms.name(key) or len(tensors) < 3:
        return None
    queries, keys = events.dimensions(tensors[0]), events.dimensions(tensors[1])
    if min(len(queries), len(keys)) < 2:
        return None
    operands, scalings = _unscaled(terms, tensors[:2])
    scale = given["scale"] if isinstance(given.get("scale"), float) else queries[-1] ** -0.5
    scale *= math.prod(terms.factor(op) or 1 for op in scalings)
    options = {"scale": _scale(scale, scalings[-1] if scalings else key), **_axis([-1], key)}
    rows, columns = queries[-2], keys[-2]
    if not tensors[3:]:
        seen = min(rows, columns)
        hidden = seen * columns - seen * (seen + 1) // 2 if given.get("is_causal") else 0
        options["mask"] = _mask(hidden / (rows * columns), [rows, columns], key)
        options |= _side(_LATER, key) if hidden else {}
    elif not given.get("is_causal") and (share := _hidden_by(terms, tensors[3])) is not None:
        options["mask"] = _mask(share, [rows, columns], key)
    return Function("attention", key, frozenset([key, *scalings]), key, [*operands, tensors[2]], options)


def _hidden_by(terms: Expressions, mask: int) -> float | None:
    """The share of an additive mask that hides a score. It is not known where a bias is added in."""
    events, row = terms.events, terms.events.row(mask)
    if not events.is_masked[mask]:
        return 0.0 if events.roundoff[mask] else None
    if row.get("neg_inf"):
        return float(row["neg_inf"] / events.size[mask])
    return float(1 - row["zeros"] / events.size[mask]) if row.get("zeros") and events.max[mask] == 0 else None


def _triangle(terms: Expressions, masking: int, shape: list[int], hidden: int) -> dict[str, Option]:
    """The side of the diagonal that is hidden, if just one is. Either side hides as many scores."""
    events, side = terms.events, shape[-1] if shape else 0
    if shape[-2:] != [side, side] or 2 * side * hidden != math.prod(shape) * (side - 1):
        return {}
    mask = masking
    for _ in range(_MOST_OPS):
        if (mask := next((own for own in events.inputs(mask) if _may_be_mask(terms, own, side)), NONE)) == NONE:
            return {}
        if events.size[mask] == side**2 and (events.min[mask], events.max[mask]) == (0, 1):
            break
        if "transpose" in terms.name(mask) or terms.name(mask) in ("t", "permute", "swapaxes"):
            return {}
    own = [column[mask] for column in events.sketch]
    alike = (value for value, pattern in _triangles(side) if np.allclose(own, pattern, rtol=1e-4, atol=1e-4))
    return next((_side(value, masking) for value in alike), {})


@cache
def _triangles(side: int) -> list[tuple[str, list[float]]]:
    """Their sketches. Whether True keeps a score or hides it, the diagonal is known to be kept."""
    lower = np.tri(side, dtype=bool)
    return [(value, sketch(own)) for value, kept in ((_LATER, lower), (_EARLIER, lower.T)) for own in (kept, ~kept)]


def _may_be_mask(terms: Expressions, event: int, side: int) -> bool:
    events = terms.events
    return bool(events.size[event] >= side**2 and not events.is_deep[event] and events.min[event] != events.max[event])


def _side(value: str, event: int) -> dict[str, Option]:
    return {"triangle": Option("The mask", value, event, is_estimate=True)}


def _back_to_product(terms: Expressions, event: int, most: int) -> list[int]:
    """The ops that scale, bias and mask the scores, from the last back to the product of queries and keys."""
    if terms.kind(event) == Kind.MATMUL:
        return [event] if len(terms.operands(event)) >= 2 else []
    if most and (terms.kind(event) in (Kind.WHERE, Kind.ADD, Kind.SUB, Kind.CLAMP) or terms.factor(event) is not None):
        for source in terms.sources(event):
            if terms.events.size[source] == terms.events.size[event] and (
                rest := _back_to_product(terms, source, most - 1)
            ):
                return [event, *rest]
    return []


def _on_to_product(terms: Expressions, shares: int) -> list[int]:
    """The ops from the softmax to its product with the values. A mask of whole rows may lie between."""
    users = terms.users(shares)
    if products := [user for user in users if terms.kind(user) == Kind.MATMUL]:
        return products[:1]
    masks = [user for user in users if terms.kind(user) == Kind.WHERE]
    return next(([op, own] for op in masks for own in terms.users(op) if terms.kind(own) == Kind.MATMUL), [])


def _unscaled(terms: Expressions, operands: list[int]) -> tuple[list[int], list[int]]:
    """Queries and keys without the factors that were applied to them, and the ops that applied those."""
    found, scalings = [], []
    for operand in operands:
        if terms.factor(source := terms.moves_behind(operand)[-1]) is not None:
            scalings.append(source)
            (operand,) = terms.operands(source)
        found.append(operand)
    return found, scalings


def _scale(value: float, event: int) -> Option:
    return Option("The scale of the attention scores", float(value), event)


def _axis(axes: list[int] | None, event: int) -> dict[str, Option]:
    return {"axis": Option("The axis of the softmax", axes[0] if len(axes) == 1 else axes, event)} if axes else {}


def _mask(share: float, extents: list[int], event: int) -> Option:
    scores = math.prod(extents)
    text = f"masked at {share * scores:.6g} of every {scores} scores" if share else _UNMASKED
    return Option("Attention", text, event, is_estimate=True)

"""Layer, RMS, group and batch normalisation, and the variance behind them."""

import math
from typing import NamedTuple

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import MODE_HINT, Function, Option
from opscope.recording.vocabulary import Kind

_MOST_OPS = 8
_OWN, _STORED = "by the statistics of its input", "by stored statistics"
_SUBJECTS = {
    "training": "The normalisation",
    "elements": "The number of elements that are normalised together",
    "centring": "The mean",
    "variance": "The variance",
    "epsilon": "The epsilon of the normalisation",
    "epsilon_at": "The epsilon",
}


class _Variance(NamedTuple):
    """Of `x`, from sums of so many `squares` that are divided by `divisor`."""

    x: int
    squares: int
    divisor: float
    is_centred: bool
    key: int


def normalisation(terms: Expressions, key: int) -> Function | None:
    if terms.kind(key) == Kind.NORMALIZE:
        return _fused(terms, key)
    is_root = terms.kind(key) in (Kind.SQRT, Kind.RSQRT) or terms.primitive(key) == "std"
    is_root |= terms.kind(key) == Kind.POW and terms.number(key, second=True) in (0.5, -0.5)
    return _spelt(terms, key) if is_root and len(terms.operands(key)) == 1 else None


def variance_options(terms: Expressions, result: int) -> dict[str, Option]:
    """Of a call of `var` or `std`."""
    is_root = terms.kind(result) == Kind.SQRT and terms.sources(result)
    found = _variance(terms, terms.sources(result)[0] if is_root else result)
    return _options(variance=(_bias(found), found.key)) if found else {}


def _options(**given: tuple[object, int]) -> dict[str, Option]:
    known = [name for name in _SUBJECTS if name in given and given[name][0] is not None]
    return {
        name: Option(_SUBJECTS[name], *given[name], hint=MODE_HINT if name == "training" else None) for name in known
    }


def _fused(terms: Expressions, key: int) -> Function | None:
    given, name = terms.events.attributes(key), terms.name(key)
    if not isinstance(epsilon := given.get("eps", given.get("epsilon")), float):
        return None
    is_stored = "notraining" in name or given.get("training", given.get("is_training")) is False
    sizes = given.get("normalized_shape") or [given.get("C"), given.get("HxW")]
    groups, count = given.get("group", 1), None
    if isinstance(sizes, list) and all(isinstance(size, int) and size > 0 for size in (*sizes, groups)):
        count = math.prod(sizes) // groups
    options = _options(
        training=(_STORED if is_stored else _OWN, key),
        elements=(count, key),
        centring=(None if is_stored else _centring("rms" not in name), key),
        variance=(None if is_stored else "biased", key),
        epsilon=(epsilon, key),
        epsilon_at=("added to the variance", key),
    )
    return Function("normalisation", key, frozenset([key]), key, terms.operands(key), options)


def _spelt(terms: Expressions, root: int) -> Function | None:
    under = root if terms.primitive(root) == "std" else terms.sources(root)[0]
    shift = next((op for op in (under, *terms.users(root)[:1]) if terms.addend(op) is not None), None)
    if shift == under:
        (under,) = terms.sources(under)
    found = _variance(terms, under)
    if (shift is None and not found) or (scaled := _scaled(terms, root, found and found.x)) is None:
        return None
    x, result = scaled
    result = _with_gain_and_bias(terms, result)
    ops = terms.between(x, result) | terms.between(under, result)
    given: dict[str, tuple[object, int]] = {}
    if shift is not None:
        given["epsilon"] = terms.addend(shift), shift
        given["epsilon_at"] = f"added to the {'variance' if shift < root else 'standard deviation'}", shift
    elif terms.kind(under) != Kind.CLAMP:
        given["epsilon"] = 0.0, root
    if found:
        given["training"], given["elements"] = (_OWN, found.key), (found.squares, found.key)
        given["centring"], given["variance"] = (_centring(found.is_centred), found.key), (_bias(found), found.key)
    elif under not in terms.between(x, result):
        given["training"] = _STORED, root
    return Function("normalisation", root, frozenset(ops), result, terms.read_by(ops), _options(**given))


def _variance(terms: Expressions, event: int) -> _Variance | None:
    """Goes back from a variance to the sum of its squares."""
    size, factor, key, is_centred = terms.events.size, 1.0, None, False
    for _ in range(_MOST_OPS):
        kind, sources = terms.kind(event), terms.sources(event)
        if not sources:
            return None
        if kind in (Kind.VARIANCE, Kind.MEAN, Kind.SUM):
            break
        if (by := terms.factor(event)) is not None:
            factor, key = factor * by, key or event
        elif kind == Kind.SUB:  # the mean square, less the square of the mean
            is_centred = True
        elif kind not in (Kind.CLAMP, Kind.WHERE):
            return None
        event = sources[0]
    else:
        return None
    x, count = sources[0], int(size[terms.operands(event)[0]] // max(size[event], 1))
    if kind == Kind.VARIANCE:
        return _Variance(x, count, (count - _correction(terms, event)) / factor, True, key or event)
    if terms.kind(x) not in (Kind.MUL, Kind.POW) or not (squared := terms.sources(x)):
        return None
    if len(set(squared)) == 1 and terms.kind(squared[0]) == Kind.SUB:
        squared = terms.sources(squared[0]) or squared
    x, is_centred = max(squared, key=lambda source: size[source]), is_centred or len(set(squared)) > 1
    return _Variance(x, count, (count if kind == Kind.MEAN else 1) / factor, is_centred, key or event)


def _correction(terms: Expressions, event: int) -> float:
    given = terms.events.attributes(event)
    is_torch = terms.events.facts(event).kernel.startswith("aten.")
    correction = given.get("correction", given.get("ddof", given.get("unbiased", is_torch)))
    return float(correction) if isinstance(correction, int | float) else float(is_torch)


def _bias(found: _Variance) -> str:
    names = {found.squares: "biased", found.squares - 1: "unbiased"}
    divisor = round(found.divisor) if math.isfinite(found.divisor) else 0
    return names.get(divisor, f"a sum of {found.squares} squares divided by {divisor}")


def _centring(is_centred: bool) -> str:
    return "subtracted" if is_centred else "not subtracted"


def _scaled(terms: Expressions, root: int, x: int | None) -> tuple[int, int] | None:
    """The tensor that is divided by `root`, and the op that does it. Stored statistics do not tell which `x` is."""
    size, last = terms.events.size, root
    for _ in range(_MOST_OPS):
        users = [user for user in terms.users(last) if terms.kind(user) != Kind.MATMUL]
        for user in users:
            for other in terms.sources(user):
                behind = terms.sources(other) if terms.kind(other) == Kind.SUB else []
                if other != last and (x in (other, *behind) if x is not None else size[other] > size[root]):
                    return (x if x is not None else max(behind or [other], key=lambda own: size[own])), user
        if not users:
            break
        last = users[0]
    return None


def _with_gain_and_bias(terms: Expressions, result: int) -> int:
    size = terms.events.size
    for kind in (Kind.MUL, Kind.ADD):
        users = terms.users(result)
        if len(users) == 1 and terms.kind(users[0]) == kind:
            others = [source for source in terms.sources(users[0]) if source != result]
            if all(size[other] < size[result] or not terms.events.has_input[other] for other in others):
                result = users[0]
    return result

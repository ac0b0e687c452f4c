"""Looks a few ops upstream of a birth, among finite values: where a zero came from, and what was meant to stop it."""

from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.catalog import Catalog
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why.birth import Value
from opscope.analysis.why.syntax import floats_in
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Phase

_DEPTH = 8
_PASSES_THROUGH = (Kind.VIEW, Kind.MOVE, Kind.CAST)
_KEEPS_ZERO = (*_PASSES_THROUGH, Kind.MUL, Kind.DIV, Kind.SQRT, Kind.POW, Kind.ADD, Kind.CLAMP)


class LostEpsilon(NamedTuple):
    site: int
    epsilon: float
    dtype: str
    beside_one: bool = False  # lost in 1 - eps or 1 + eps, rather than by itself


def producer(catalog: Catalog, value: Value) -> Row | None:
    """The event that computed a value, looking through views and plain copies. None if several did."""
    event = _sole_source(catalog, value)
    for _ in range(_DEPTH):
        if event is None or _kind(catalog, event) not in _PASSES_THROUGH:
            return event
        inputs = _float_inputs(catalog, event)
        event = inputs[0] if len(inputs) == 1 else None
    return None


def zero_trail(catalog: Catalog, value: Value) -> Iterator[Row]:
    """The events that a zero in `value` passed through, nearest first, for as long as the ranges prove it."""
    event = _sole_source(catalog, value)
    for _ in range(_DEPTH):
        if event is None:
            return
        yield event
        kind, inputs = _kind(catalog, event), _float_inputs(catalog, event)
        if kind == Kind.DIV:
            inputs = inputs[:1]
        if kind != Kind.VIEW:
            sources = [source for source in inputs if _has_zero(catalog, source)]
            inputs = sources if kind != Kind.ADD or len(inputs) == 1 else []
        if kind not in _KEEPS_ZERO or len(inputs) != 1:
            return
        event = inputs[0]


def integer_behind(catalog: Catalog, cast: Row) -> Row | None:
    """The event that computed the integers, such as a count, which a cast made floats of."""
    event: Row | None = cast
    for _ in range(_DEPTH):
        if event is None or _kind(catalog, event) not in _PASSES_THROUGH:
            return event
        if len(_first_inputs(event)) != 1 or _float_inputs(catalog, event):
            return None
        event = catalog.event(event["inputs"][0])
    return None


def lost_epsilon(catalog: Catalog, value: Value) -> LostEpsilon | None:
    """A constant that was added or clamped to on the way to a zero, and that is itself zero in that op's dtype."""
    trail = list(zero_trail(catalog, value))
    if trail and _kind(catalog, trail[-1]) == Kind.SUB:
        trail += _float_inputs(catalog, trail[-1])
    for event in trail:
        site = catalog.row("sites", event["site"])
        if site["kind"] not in (Kind.ADD, Kind.SUB, Kind.CLAMP) or site["dtype"] not in LIMITS:
            continue
        for given in (*catalog.attributes(event).values(), *_spelled_out(catalog, site)):
            slot = site["slot"] or 0
            constant = given[slot] if isinstance(given, list) and len(given) > slot else given
            if isinstance(constant, float) and rounds_to_zero(constant, site["dtype"]):
                return LostEpsilon(site["id"], constant, site["dtype"])
            if isinstance(constant, float) and 0 < abs(constant - 1) <= LIMITS[site["dtype"]].spacing / 4:
                return LostEpsilon(site["id"], abs(constant - 1), site["dtype"], beside_one=True)
    return None


def _spelled_out(catalog: Catalog, site: Row) -> list[float]:
    """The floats in an op's own expression. TensorFlow has rounded them by the time that the op sees them."""
    frames = catalog.inner_frames(site["id"]) if catalog.part.facts.get("framework") == "tensorflow" else []
    return floats_in(catalog.excerpt(frames[-1])) if frames else []


def rounds_to_zero(constant: float, dtype: str) -> bool:
    return dtype in LIMITS and 0 < constant <= LIMITS[dtype].smallest / 2


def masking_op(catalog: Catalog, seq: int) -> int | None:
    """The site of a nearby `where` or mask whose gradient flows into the gradient op `seq`."""
    level = [seq]
    for _ in range(_DEPTH):
        catalog.load("events", level)
        events = [event for key in level if (event := catalog.event(key))]
        level = []
        for event in events:
            site = catalog.row("sites", event["site"])
            if site["phase"] == Phase.BACKWARD and site["forward_site"] is not None:
                if catalog.row("sites", site["forward_site"])["kind"] == Kind.WHERE:
                    return int(site["forward_site"])
                level += _first_inputs(event)
        level = level[:16]
    return None


def _sole_source(catalog: Catalog, value: Value) -> Row | None:
    return catalog.event(value.row["seq"]) if value.row["whole"] else None


def _kind(catalog: Catalog, event: Row) -> str:
    return str(catalog.row("sites", event["site"])["kind"])


def _first_inputs(event: Row) -> list[int]:
    return list(event["inputs"] or ())[:4]


def _float_inputs(catalog: Catalog, event: Row) -> list[Row]:
    catalog.load("events", _first_inputs(event))
    inputs = filter(None, map(catalog.event, _first_inputs(event)))
    return [source for source in inputs if catalog.row("sites", source["site"])["dtype"] in LIMITS]


def _has_zero(catalog: Catalog, event: Row) -> bool:
    """A view has no range of its own, so what it is a view of decides."""
    pending, seen = [event], {event["seq"]}
    while pending:
        event = pending.pop()
        if _kind(catalog, event) == Kind.VIEW and event["min"] is None:
            earlier = {row["seq"]: row for row in _float_inputs(catalog, event) if row["seq"] < event["seq"]}
            pending += [earlier[seq] for seq in earlier.keys() - seen]
            seen |= earlier.keys()
        elif 0 in (event["min"], event["max"]):
            return True
    return False

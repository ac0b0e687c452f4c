"""Finds the ends of ranges that are masks: large finite constants, such as finfo.min or -1e9, that stand for infinity.

A mask begins at an op that was given the constant, and follows the dataflow for as long as it keeps about its size.
"""

import math
from collections.abc import Iterator

from opscope.analysis.catalog import among
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.measures import Measure
from opscope.recording.attributes import attributes_of
from opscope.recording.vocabulary import Kind

_SMALLEST_WRITTEN = 9e3  # -1e4 is the usual mask for float16, and bfloat16 rounds it to -9984
_SMALLEST_SCALED = 5e2
_MOST_SCALING = 100
_SAME = 0.02
# These place a constant without computing it, though the recording may not have seen it written.
_PLACING = (Kind.INPUT, Kind.WHERE, Kind.MOVE)
_LARGEST = {limits.largest for limits in LIMITS.values()}


def mark_masks(process: Process, measures: dict[int, Measure]) -> None:
    if not any(_written(measure) for measure in measures.values()):
        return
    carried: dict[int, set[float]] = {}
    for site, sources in _first_edges(process, measures):
        measure = measures[site]
        given = _written(measure).union(*(carried.get(source, ()) for source in sources))
        if measure.min is None or measure.max is None:  # not measured, as for most views
            carried[site] = given
            continue
        measure.min_is_mask = any(_stands_for(measure.min, mask) for mask in given)
        measure.max_is_mask = any(_stands_for(measure.max, mask) for mask in given)
        carried[site] = {measure.min} if measure.min_is_mask else set()
        carried[site] |= {measure.max} if measure.max_is_mask else set()


def _written(measure: Measure) -> set[float]:
    """The ends of a site's range that are large constants of the program."""
    site = measure.site
    ends = {end for end in (measure.min, measure.max) if end is not None and abs(end) >= _SMALLEST_WRITTEN}
    if not ends or site["dtype"] not in LIMITS:
        return set()
    if site["kind"] == Kind.FILL:
        return ends
    constants = [value for value in attributes_of(site["attributes"]).values() if isinstance(value, int | float)]
    if site["kind"] in _PLACING:
        constants += [*_LARGEST, *(10.0 ** round(math.log10(abs(end)) - 0.01) for end in ends)]
    elif site["kind"] not in (Kind.MUL, Kind.ADD, Kind.SUB):
        return set()
    rounding = LIMITS[site["dtype"]].spacing / 2
    return {end for end in ends if any(math.isclose(abs(end), abs(value), rel_tol=rounding) for value in constants)}


def _stands_for(end: float, mask: float) -> bool:
    """A negative mask may be scaled, as by a temperature. A positive constant that is may well be a loss scale."""
    if end < 0 and mask < 0:
        return -end >= _SMALLEST_SCALED and 1 / _MOST_SCALING <= end / mask <= _MOST_SCALING
    return math.isclose(abs(end), abs(mask), rel_tol=_SAME)


def _first_edges(process: Process, measures: dict[int, Measure]) -> Iterator[tuple[int, list[int]]]:
    """Each site in the order of its first run, with the sites that that run read."""
    firsts = among("seq", (measure.first_seq for measure in measures.values() if measure.first_seq is not None))
    events = process.select("events", f"{firsts} ORDER BY seq", columns="site, inputs")
    read = among("seq", (seq for event in events for seq in event["inputs"] or ()))
    sites = {row["seq"]: row["site"] for row in process.select("events", read, columns="seq, site")}
    for event in events:
        yield event["site"], [sites[seq] for seq in event["inputs"] or () if seq in sites]

"""Finds the ends of ranges that are masks: large finite constants, such as finfo.min or -1e9, that stand for infinity.

A mask begins at an op that was given the constant, and follows the dataflow for as long as it keeps about its size.
It is placed, or multiplied into zeros and ones, and no sum or product of matrices takes it for a value.
"""

import math
import re
from collections.abc import Collection, Iterator

from opscope.analysis.catalog import among
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.measures import Measure
from opscope.recording.attributes import attributes_of
from opscope.recording.vocabulary import Kind, Phase

_SMALLEST_WRITTEN = 9e3  # -1e4 is the usual mask for float16, and bfloat16 rounds it to -9984
_SMALLEST_SCALED = 5e2
_MOST_SCALING = 100
_SAME = 0.02
# These place a constant without computing it, though the recording may not have seen it written.
_PLACING = (Kind.INPUT, Kind.WHERE, Kind.MOVE)
_COMPUTING = (Kind.SUM, Kind.MEAN, Kind.VARIANCE, Kind.NORM, Kind.MATMUL, Kind.POW, Kind.LOSS)
_GIVES_WHOLE_NUMBERS = re.compile("bernoulli|floor|ceil|round|sign|one_?hot", re.IGNORECASE)
_LARGEST = {limits.largest for limits in LIMITS.values()}

_Edge = tuple[int, list[int]]  # a site, and those that it read


def mark_masks(process: Process, measures: dict[int, Measure]) -> None:
    if any(_written(measure) for measure in measures.values()):
        edges = list(_first_edges(process, measures))
        unfit = _scaled_values(edges, measures)
        if computed_with := _follow(edges, measures, unfit):
            _follow(edges, measures, unfit | computed_with)


def _follow(edges: list[_Edge], measures: dict[int, Measure], unfit: Collection[int]) -> set[int]:
    """Marks what comes from any site but the `unfit`. Returns the sites whose constant proves to be a value."""
    carried: dict[int, set[tuple[float, int]]] = {}  # each mask with the site at which it began
    computed_with = set()
    for site, sources in edges:
        measure = measures[site]
        arrived = {mask for source in sources for mask in carried.get(source, ())}
        given = arrived | {(end, site) for end in _written(measure) if site not in unfit}
        if measure.min is None or measure.max is None:  # not measured, as for most views
            carried[site] = given
            continue
        is_large = max(-measure.min, measure.max) >= _SMALLEST_SCALED
        if is_large and measure.site["kind"] in _COMPUTING and measure.site["phase"] == Phase.FORWARD:
            computed_with |= {start for _, start in arrived}
        low, high = ({(end, start) for mask, start in given if _stands_for(end, mask)} for end in _ends(measure))
        measure.min_is_mask, measure.max_is_mask, carried[site] = bool(low), bool(high), low | high
    return computed_with


def _ends(measure: Measure) -> list[float]:
    return [end for end in (measure.min, measure.max) if end is not None]


def _scaled_values(edges: list[_Edge], measures: dict[int, Measure]) -> set[int]:
    """The products of anything but zeros and ones. A sigmoid that saturates has the same range, but not their past."""
    graded: set[int] = set()
    scaled = set()
    for site, sources in edges:
        row, ends = measures[site].site, _ends(measures[site])
        has_graded_source = not graded.isdisjoint(sources)
        if has_graded_source and row["kind"] == Kind.MUL:
            scaled.add(site)
        is_constant = row["kind"] in (Kind.FILL, Kind.INPUT) and len(set(ends)) == 1
        is_graded = has_graded_source or not {-1, 0, 1}.issuperset(ends)
        if is_graded and row["dtype"] in LIMITS and not (is_constant or _GIVES_WHOLE_NUMBERS.search(row["op"])):
            graded.add(site)
    return scaled


def _written(measure: Measure) -> set[float]:
    """The ends of a site's range that are large constants of the program."""
    site = measure.site
    ends = {end for end in _ends(measure) if abs(end) >= _SMALLEST_WRITTEN}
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


def _first_edges(process: Process, measures: dict[int, Measure]) -> Iterator[_Edge]:
    """Each site in the order of its first run, with the sites that that run read."""
    firsts = among("seq", (measure.first_seq for measure in measures.values() if measure.first_seq is not None))
    events = process.select("events", f"{firsts} ORDER BY seq", columns="site, inputs")
    read = among("seq", (seq for event in events for seq in event["inputs"] or ()))
    sites = {row["seq"]: row["site"] for row in process.select("events", read, columns="seq, site")}
    for event in events:
        yield event["site"], [sites[seq] for seq in event["inputs"] or () if seq in sites]

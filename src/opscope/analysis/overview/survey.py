"""Puts an overview together."""

from collections.abc import Sequence
from dataclasses import replace

from opscope.analysis.info import run_info
from opscope.analysis.inspection.index import Index, Process
from opscope.analysis.overview import charts, heat, margins
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.listings import Mark, list_source
from opscope.analysis.overview.masks import mark_masks
from opscope.analysis.overview.measures import lacks_ranges, measure_sites
from opscope.analysis.overview.modules import module_charts
from opscope.analysis.overview.path import path_stops
from opscope.analysis.overview.ranks import list_ranks
from opscope.analysis.overview.redaction import without_values
from opscope.analysis.overview.results import Overview
from opscope.analysis.overview.stacks import StackTable
from opscope.analysis.overview.training import training
from opscope.analysis.results import CauseSite
from opscope.recording.records import Site

_MOST_GAPS = 100


def overview(index: Index, rank: int | None, along: Sequence[Site] | None, values: bool, share: float) -> Overview:
    """The ops `along` take the place of the fault's path, and the first of them that of its origin."""
    why, allowance, stacks = index.why, Allowance(share), StackTable()
    path = list[Site](why.path if along is None else along)
    origin = why.origin if along is None else next(iter(along), None)
    info = run_info(index.reader)
    gaps = allowance.first(list(dict.fromkeys([*why.gaps, *info.gaps])), _MOST_GAPS, "gaps; opscope ri lists them")
    stops = path_stops(index, path, origin, stacks, allowance)
    found = Overview(replace(why, gaps=gaps), info, stops)
    causes = why.causes if along is None else []
    found = replace(found, cause_lines=[_line_of(index, cause, stacks) for cause in causes])
    if origin:
        found = replace(found, heat_maps=heat.origin_maps(index.of(origin.attempt, origin.rank), origin))
    for process in index.processes(*((origin.rank, origin.attempt) if origin and rank is None else (rank,)))[:1]:
        failed = (why.harm and why.harm.site) or why.origin if why.verdict == "fault" and along is None else None
        fault_step = failed.step if failed and failed.attempt == process.part.attempt else None
        harm = failed if failed and (failed.attempt, failed.rank) == (process.part.attempt, process.part.rank) else None
        found = _with_process(found, process, origin, harm, path, causes, stacks, allowance)
        found = replace(found, training=training(process, fault_step), ranks=list_ranks(index, process, allowance))
        if found.ranks:
            shown = f"rank {process.part.rank}" if info.ranks[1:] else f"attempt {process.part.attempt}"
            hint = "; --rank N shows another" if info.ranks[1:] and along is None else ""
            allowance.left_out.append(f"the source, charts and limits of every process but {shown}{hint}")
    found = replace(found, stacks=stacks.stacks, calls=stacks.calls, left_out=allowance.left_out)
    return found if values else without_values(found, index)


def _line_of(index: Index, cause: CauseSite, stacks: StackTable) -> str | None:
    process, frame = index.of(cause.attempt, cause.rank), cause.library_frame or cause
    files = process.select("files", "path = ?", frame.file, columns="id") if frame.file else []
    lines = stacks.text(process, files[0]["id"]) if files else []
    return lines[frame.line - 1].strip() if frame.line and 0 < frame.line <= len(lines) else None


def _marks(
    path: list[Site], origin: Site | None, causes: Sequence[Site], findings: Sequence[Site]
) -> list[tuple[Site, Mark]]:
    """Of two marks for one line, the later holds."""
    parts: dict[Mark, Sequence[Site]] = {
        "finding": findings,
        "path": path,
        "cause": causes,
        "origin": path[:1] if origin else [],
    }
    return [(site, mark) for mark, sites in parts.items() for site in sites]


def _with_process(
    found: Overview,
    process: Process,
    origin: Site | None,
    harm: Site | None,
    path: list[Site],
    causes: Sequence[Site],
    stacks: StackTable,
    allowance: Allowance,
) -> Overview:
    measures = measure_sites(process)
    mark_masks(process, measures)
    marks = _marks(path, origin, causes, found.why.findings)
    listings, ops = list_source(process, measures, marks, path, stacks, allowance)
    inputs = {stop.site.name for stop in found.path if stop.role == "input"}
    chart = charts.origin_chart(process, measures, origin.name, inputs) if origin else None
    return replace(
        found,
        heat_maps=found.heat_maps + heat.watched_maps(process, {grid.name for grid in found.heat_maps}, allowance),
        origin=chart,
        whole=None if chart else charts.whole_chart(process, measures),
        lacks_ranges=lacks_ranges(measures.values()),
        modules=module_charts(process, measures, [site.name for site in path], harm, allowance),
        overflow=margins.nearest_overflow(process, measures.values(), stacks),
        underflow=margins.nearest_underflow(process, measures.values(), stacks),
        listings=listings,
        ops=ops,
    )

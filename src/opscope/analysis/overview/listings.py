"""The source lines that made ops, with their health, magnitude and ops. An op counts on every line of its stack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from opscope.analysis.catalog import among
from opscope.analysis.inspection.events import HEALTHS
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.results import Health
from opscope.analysis.inspection.source import places_of_stacks
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.measures import Measure
from opscope.analysis.overview.results import Line, Listing, Op
from opscope.analysis.overview.stacks import StackTable
from opscope.recording.records import Site
from opscope.recording.vocabulary import Kind, Owner

_MOST_FILES, _MOST_LINES_WITH_OPS, _MOST_OPS, _OPS_PER_LINE = 40, 1000, 6000, 24
_WHOLE_FILE, _WHOLE_FILES, _CONTEXT = 300, 4, 2

_Place = tuple[int, int]  # a file's id, and a line
Mark = Literal["origin", "cause", "path", "finding"]


def list_source(
    process: Process,
    measures: dict[int, Measure],
    marked: Sequence[tuple[Site, Mark]],
    path: Sequence[Site],
    stacks: StackTable,
    allowance: Allowance,
) -> tuple[list[Listing], list[Op]]:
    """The user's files and those of libraries. The framework's own lines appear only in stacks."""
    credits = _credits(process, measures.values())
    marks = _marks(process, credits, marked)
    peaks = {place: max((m.peak[0] for m in made if m.peak), default=None) for place, made in credits.items()}
    healths = {place: _worst(measure.health for measure in made) for place, made in credits.items()}

    def interest(place: _Place) -> tuple[bool, bool, bool, bool, float]:
        is_own = process.row("files", place[0])["owner"] == Owner.USER
        is_bad = healths[place] in ("nan", "inf")
        return marks.get(place) == "origin", place in marks, is_own, is_bad, peaks[place] or 0

    ranked = sorted(credits, key=interest, reverse=True)
    files = allowance.first(list(dict.fromkeys(file for file, _ in ranked)), _MOST_FILES, "source files")
    places = [place for place in ranked if place[0] in files]
    places = allowance.first(places, _MOST_LINES_WITH_OPS, "source lines with ops, those of least magnitude")
    per_line = min(_OPS_PER_LINE, max(allowance.of(_MOST_OPS) // max(len(places), 1), 1))
    names = {site.name for site in path}
    numbers: dict[int, int] = {}
    lines: defaultdict[int, dict[int, Line]] = defaultdict(dict)
    for place in places:
        chosen = sorted(credits[place], key=lambda m: (m.site["name"] in names, m.bad_runs > 0, m.peak or (-1,)))
        shown = sorted(chosen[-per_line:], key=lambda measure: _reading_order(measure, names))
        ops = [numbers.setdefault(measure.site["id"], len(numbers)) for measure in shown]
        omitted = len(chosen) - len(ops)
        lines[place[0]][place[1]] = Line(place[1], ops, omitted, healths[place], peaks[place], marks.get(place))
    if per_line < _OPS_PER_LINE and any(line.omitted for file in lines.values() for line in file.values()):
        allowance.left_out.append(f"on each source line, all but the {per_line} ops that are non-finite or largest")
    listings = [
        _listing(process, file, lines[file], stacks, may_be_whole=at < _WHOLE_FILES * allowance.share)
        for at, file in enumerate(file for file in files if file in lines)
    ]
    return listings, [_op(process, measures[key], stacks) for key in numbers]


def _reading_order(measure: Measure, on_path: set[str]) -> tuple[bool, bool, bool, int]:
    site = measure.site
    return site["name"] not in on_path, not measure.bad_runs, site["kind"] == Kind.VIEW, site["id"]


def _credits(process: Process, measures: Iterable[Measure]) -> dict[_Place, list[Measure]]:
    tensors = [measure for measure in measures if measure.site["slot"] is not None]
    # A library's file that only passes calls on, as a decorator does, makes no op of its own.
    stacks = among("id", (measure.site["stack"] for measure in tensors))
    innermost = f"id IN (SELECT library_frame FROM stacks WHERE {process.own} AND {stacks})"
    makes_ops = f"id IN (SELECT file FROM frames WHERE {process.own} AND {innermost})"
    files = process.select("files", f"(owner = '{Owner.USER}' OR {makes_ops})", columns="id")
    places_of = places_of_stacks(process, f"line > 0 AND {among('file', (file['id'] for file in files))}")
    credits = defaultdict(list)
    for measure in tensors:
        for place in places_of.get(measure.site["stack"], ()):
            credits[place].append(measure)
    return credits


def _marks(process: Process, places: Iterable[_Place], marked: Sequence[tuple[Site, Mark]]) -> dict[_Place, Mark]:
    by_name = {(at.file, at.line): mark for site, mark in marked for at in (site, site.library_frame) if at}
    named = {place: (process.row("files", place[0])["path"], place[1]) for place in places}
    return {place: by_name[key] for place, key in named.items() if key in by_name}


def _listing(process: Process, file: int, made: dict[int, Line], stacks: StackTable, *, may_be_whole: bool) -> Listing:
    row, text = process.row("files", file), stacks.text(process, file)
    shown = {number + offset for number in made for offset in range(-_CONTEXT, _CONTEXT + 1)}
    if may_be_whole and row["owner"] == Owner.USER and len(text) <= _WHOLE_FILE:
        shown = set(range(1, len(text) + 1))
    numbers = sorted({number for number in shown if 0 < number <= len(text)} | set(made))
    lines = [made.get(number) or Line(number, [], 0, None, None, None) for number in numbers]
    return Listing(row["path"], row["owner"], text, lines, _worst(line.health for line in lines))


def _op(process: Process, measure: Measure, stacks: StackTable) -> Op:
    site = measure.site
    figures = measure.health, measure.runs, measure.bad_runs, measure.min, measure.max
    return Op(site["name"], site["phase"], site["dtype"], *figures, stacks.number(process, site["stack"]))


def _worst(healths: Iterable[Health | None]) -> Health | None:
    known = [HEALTHS.index(health) for health in healths if health]
    return HEALTHS[max(known)] if known else None

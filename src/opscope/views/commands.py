"""Carries out the reading commands: each asks the Recording, and pairs the result with its drawing."""

import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace as Options
from typing import Any, Literal, TypeVar

import numpy as np
from rich.text import Text

from opscope.analysis.api import Recording
from opscope.analysis.inspection.results import Event, Values
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.filters import load_filters
from opscope.recording.phrases import NOTHING_RAN, count
from opscope.views import listings, op
from opscope.views.about import about
from opscope.views.command_table import Request
from opscope.views.info import draw_run_info
from opscope.views.locations import draw_export, draw_locations
from opscope.views.page import Page
from opscope.views.repro import draw_repro
from opscope.views.settings import settings
from opscope.views.source import SourceDrawing
from opscope.views.values import draw_evaluation, draw_tensor, not_kept
from opscope.views.why import draw_why

Item = TypeVar("Item")

STATUS = {"healthy": 0, "fault": 3, "same": 0, "diverged": 3, "unknown": 4}
_SCOPE = ("step", "rank", "phase", "module", "name", "exclude", "op", "device")
_ROWS = 100
_NEIGHBOURS = 20
_SOURCE_LINES = 400
_ENTRIES_PER_LINE = 10
_SPARKLINE_POINTS = 60


class Commands:
    """With `scrolls`, as in the UI, a source file is drawn whole and opened at the line that was asked for.

    With `wraps`, sentences are broken to the width. A pipe is better off with each on one line.
    """

    def __init__(self, recording: Recording, width: int, *, scrolls: bool = False, wraps: bool = False) -> None:
        self.recording, self.width, self._scrolls, self._wraps = recording, width, scrolls, wraps

    def run(self, request: Request) -> Page:
        if not request.command.reads:
            return about(request)
        handler: Callable[[Options], Page] = getattr(self, f"_{request.command.name}")
        return handler(Options(**request.options))

    def _why(self, options: Options) -> Page:
        answer = self.recording.why(attempt=options.attempt)
        subject = answer.origin or (answer.harm.site if answer.harm else next(iter(answer.findings), None))
        lines = draw_why(answer, self.width if self._wraps else None)
        return Page(answer, lines, status=STATUS[answer.verdict], subject=subject, is_prose=True)

    def _ri(self, options: Options) -> Page:
        info = self.recording.run_info()
        return Page(info, draw_run_info(info), is_prose=True)

    def _lt(self, options: Options) -> Page:
        for path in options.filters or ():
            load_filters(path)
        order = {"sort_by": options.sort_by, "reverse": options.reverse}
        tensors = self.recording.tensors(filter=options.tensor_filter, **order, **_scope(options))
        shown, notes = _limited(tensors, options, "tensor")
        info = self.recording.run_info()
        if info.options.get("mode") == "guard" and not options.json:
            notes.append("Note: guard mode records only the steps that it replays.")
        notes += [f"Note: {gap}." for gap in info.gaps[:1]]
        notes += [f"ri lists {count(len(info.gaps) - 1, 'more gap')}."] if info.gaps[1:] else []
        columns = {"with_attempt": len(info.attempts) > 1, "with_rank": len(info.ranks) > 1}
        return Page(shown, [] if options.json else listings.draw_tensors(shown, **columns), notes)

    def _pt(self, options: Options) -> Page:
        return self._print(options, lambda name: self._find(options, name))

    def _pf(self, options: Options) -> Page:
        where = {"step": options.step, "rank": options.rank}
        if options.name is not None:
            return self._print(options, lambda name: self.recording.feed(name, **where, number=options.number))
        if options.write_path:
            raise OpscopeError("-w needs the name of one input; pf alone lists them")
        feeds = self.recording.feeds(**where)
        shown, notes = _limited(feeds, options, "input")
        return Page(shown, listings.draw_feeds(shown), notes)

    def _print(self, options: Options, find: Callable[[str], Event]) -> Page:
        event, slicing = _with_slice(options.name, find)
        tensor = self.recording.tensor(event, slice=slicing, ranges=options.ranges)
        if options.write_path and tensor.values is None:
            raise OpscopeError(f"cannot save {tensor.name} at step {tensor.step}. {not_kept(tensor.watch).plain}")
        lines = draw_tensor(tensor, self.width, whole=options.all, summary=options.numeric_summary)
        return Page(tensor, lines, _saved(tensor.values, options.write_path), subject=event)

    def _ev(self, options: Options) -> Page:
        result = self.recording.evaluate(options.code, step=options.step, rank=options.rank)
        if options.write_path and result.values is None:
            raise OpscopeError(f"cannot save a {type(result.result).__name__}; -w needs an array of numbers")
        lines = draw_evaluation(result, self.width, whole=options.all, summary=options.numeric_summary)
        return Page(result, lines, _saved(result.values, options.write_path))

    def _ni(self, options: Options) -> Page:
        event = self._find(options, options.name)
        info = self.recording.op(event, limit=_limit(options, _NEIGHBOURS))
        lines = [op.draw_op(info)]
        if options.attributes:
            lines.append(op.draw_attributes(info))
        if options.dumps:
            history = self.recording.history(event, points=_SPARKLINE_POINTS) if info.outputs else []
            lines.append(op.draw_dumps(info, history))
        if options.traceback:
            lines.append(op.draw_traceback(info))
        return Page(info, itertools.chain(*lines), subject=event)

    def _li(self, options: Options) -> Page:
        return self._tree(options, "inputs")

    def _lo(self, options: Options) -> Page:
        return self._tree(options, "outputs")

    def _tree(self, options: Options, direction: Literal["inputs", "outputs"]) -> Page:
        event = self._find(options, options.name)
        depth = options.depth or (settings()["graph_recursion_depth"] if options.recursive else 1)
        reach = {"control": options.control, "whole_op": options.name != event.name}
        tree = self.recording.tree(event, direction, depth=depth, limit=_limit(options, 2 * _ROWS), **reach)
        return Page(tree, op.draw_tree(tree, options.name, depth, op_types=options.op_type), subject=event)

    def _ps(self, options: Options) -> Page:
        most = options.max_elements_per_line
        if most is None and not (options.json or options.all):
            most = _ENTRIES_PER_LINE
        source = self.recording.source(options.path, tensors=options.tensors, most=most, **_scope(options))
        rest = [line for line in source.lines if line.line >= options.line_begin]
        if source.lines and not rest:
            raise OpscopeError(f"cannot begin at line {options.line_begin}; the file ends at {source.lines[-1].line}")
        shown = source.lines if self._scrolls and not options.json else rest[: _limit(options, _SOURCE_LINES)]
        notes = []
        if left := rest[len(shown) :]:
            notes = [f"… {count(len(left), 'more line')}; -b {left[0].line} goes on, and --all shows all."]
        if options.json:
            return Page(replace(source, lines=shown), [], notes)
        drawing = SourceDrawing(source, shown, self.width, vars(options), step=options.step, rank=options.rank)
        return Page(source, drawing.lines, notes, row=drawing.rows[rest[0].line] if rest else None)

    def _ls(self, options: Options) -> Page:
        shown, notes = _limited(
            self.recording.source_files(path=options.path_filter, **_scope(options)), options, "file"
        )
        return Page(shown, listings.draw_files(shown), notes)

    def _lp(self, options: Options) -> Page:
        lines = None
        if (options.min_lineno, options.max_lineno) != (None, None):
            lines = range(options.min_lineno or 0, 2**62 if options.max_lineno is None else options.max_lineno)
        lows, highs = zip(*(span or (0, math.inf) for span in (options.execution_time, options.op_time)), strict=True)
        chosen = {"file": options.file_path_filter, "lines": lines, "time": (max(lows), min(highs))}
        costs = self.recording.profile(**chosen, sort_by=options.sort_by, reverse=options.reverse, **_scope(options))
        shown, notes = _limited(costs, options, "timed op")
        total = sum(cost.time for cost in costs)
        return Page(shown, listings.draw_profile(shown, total, options.time_unit, options.step) if shown else [], notes)

    def _sql(self, options: Options) -> Page:
        limit = _limit(options, _ROWS)
        result = self.recording.sql(options.code, limit=None if limit is None else limit + 1)
        try:
            rows = result.slice(0, limit).to_pylist()
        except (ValueError, OverflowError, NotImplementedError) as error:
            raise OpscopeError(f"cannot show the result ({error}); cast the column to VARCHAR") from None
        lines = listings.draw_rows(result.column_names, rows, whole=options.all) if rows else [Text("No rows.", "dim")]
        notes = [f"… there are more than {count(len(rows), 'row')}; --limit N or --all shows more."]
        return Page(rows, lines, notes if result.num_rows > len(rows) else [])

    def _locate(self, options: Options) -> Page:
        places = self.recording.locate(options.code)
        gaps = [] if all(place.file for place in places) else self.recording.run_info().gaps
        return Page(places, draw_locations(places), [f"Note: {gap}." for gap in gaps if gap != NOTHING_RAN])

    def _diff(self, options: Options) -> Page:
        from opscope.views.diff import draw_diff

        rank_a, rank_b = (options.rank if rank is None else rank for rank in (options.rank_a, options.rank_b))
        if options.other is None and (None in (rank_a, rank_b) or rank_a == rank_b):
            raise OpscopeError("diff needs a second recording, or two ranks of this one: --rank-a N --rank-b M")
        if options.no_values and options.output is None:
            raise OpscopeError("--no-values is for the page that -o FILE writes")
        other = self.recording if options.other is None else Recording(os.path.expanduser(options.other))
        how = {"rtol": options.rtol, "atol": options.atol, "steps": options.steps, "rank_a": rank_a, "rank_b": rank_b}
        answer = self.recording.diff(other, **how)
        notes = []
        if options.output is not None:
            from opscope.views.report.pages import diff_page, draw_report

            page = diff_page(self.recording, other, values=not options.no_values, known=answer, **how)
            notes = [draw_report(page.write(options.output)).plain]
        lines = draw_diff(answer, self.width if self._wraps else None)
        return Page(
            answer, lines, notes, STATUS[answer.verdict], answer.first.a if answer.first else None, is_prose=True
        )

    def _report(self, options: Options) -> Page:
        from opscope.views.report.pages import draw_report, report_page

        done = report_page(self.recording, values=not options.no_values, rank=options.rank).write(options.output)
        return Page(done, [draw_report(done)], is_prose=True)

    def _export(self, options: Options) -> Page:
        where = {"steps": options.steps, "rank": options.rank, "attempt": options.attempt}
        done = self.recording.export(os.path.expanduser(options.folder), to=options.to, **where)
        info = self.recording.run_info()
        is_one_of_many = len(info.ranks) > 1 or done.attempt > 0
        return Page(done, draw_export(done, is_one_of_many), [f"Note: {gap}." for gap in info.gaps])

    def _repro(self, options: Options) -> Page:
        done = self.recording.repro(os.path.expanduser(options.folder))
        return Page(done, draw_repro(done), is_prose=True)

    def _find(self, options: Options, name: str) -> Event:
        seq = getattr(options, "seq", None)  # only a link has one
        where = {key: getattr(options, key) for key in ("step", "rank", "attempt", "number")}
        return self.recording.find(name if seq is None else seq, **where)


def _scope(options: Options) -> dict[str, Any]:
    return {key: value for key, value in vars(options).items() if key in _SCOPE}


def _limit(options: Options, default: int) -> int | None:
    """A script that asks for JSON gets everything, unless it says otherwise."""
    limit: int | None = getattr(options, "limit", None)
    if options.all or limit == 0:
        return None
    return limit or (None if options.json else default)


def _limited(items: Sequence[Item], options: Options, noun: str) -> tuple[Sequence[Item], list[str]]:
    limit = _limit(options, _ROWS)
    if limit is None and options.json:
        return items, []
    shown = items[:limit]
    if left := len(items) - len(shown):
        how = "--limit N or --all" if hasattr(options, "limit") else "--all"
        return shown, [f"… {left:,} more of {count(len(items), noun)}; {how} shows more."]
    return shown, [] if shown or options.json else [f"No {noun}s match."]


def _with_slice(text: str, find: Callable[[str], Event]) -> tuple[Event, str | None]:
    """A name may hold brackets of its own, so only those after the output's number, or at the end, are a slice."""
    if match := re.fullmatch(r"(.*:\d+)\s*(\[[^/]*)|(.+?)\s*(\[[^[/]*)", text, re.DOTALL):
        name, slicing = match[1] or match[3], match[2] or match[4]
        if not slicing.endswith("]"):
            raise OpscopeError(f"the slice {slicing} does not end in ]")
        return find(name), slicing
    return find(text), None


def _saved(values: Values | None, path: str | None) -> list[str]:
    if values is None or path is None:
        return []
    if values.array.dtype.kind == "O":
        raise OpscopeError("cannot save strings; -w needs an array of numbers")
    path = os.path.expanduser(path if path.endswith(".npy") else path + ".npy")
    with file_errors("write", path):
        np.save(path, values.array, allow_pickle=False)
    return [f"Saved to {path}."]

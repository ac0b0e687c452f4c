"""Draws the answer of `diff`."""

import math
from collections.abc import Iterator

from rich.text import Text

from opscope.analysis.diff.results import Change, Counts, Diff, Parting, Stage, StepGrowth
from opscope.analysis.wording import number, percent
from opscope.recording.phrases import count, file_name
from opscope.recording.records import Frame, Site
from opscope.views.prose import VERDICT_STYLES, draw_excerpt, wrapped
from opscope.views.text import heading, plain, table

_FIRST_STEPS, _LATER_STEPS = 4, 6
_SMALLEST_DRAWN = 1e-10
_BARS_A_DECADE = 2


def draw_diff(answer: Diff, width: int | None = None) -> Iterator[Text]:
    """Given a `width`, sentences are wrapped to it."""
    yield from wrapped(plain(answer.summary, VERDICT_STYLES[answer.verdict]), width, "")
    if answer.first:
        yield from _parting(answer.first, width)
    if len(answer.path) > 1:
        yield from heading("From there, in the same step")
        yield from _path(answer.path)
    if len(answer.growth) > 1:
        yield from heading("Over the steps")
        header = [">Step", ">Results that differ", ">Loss in A", ">Loss in B", ">Median error", ""]
        yield from table(header, map(_step, _thinned(answer.growth)), "  ")
    if answer.others:
        yield from heading("They also part, with inputs that agree, at")
    for other in answer.others:
        yield from wrapped(Text.assemble(plain(_lines(other), "cyan"), " ", plain(other.explanation)), width)
    if answer.settings:
        yield from heading("Settings that differ")
        yield from _changes(answer.settings)
    yield Text()
    notes = [f"Note: {text}." for text in (*answer.notes, *answer.gaps) if text not in answer.summary]
    for note in (f"A is {answer.a}, and B is {answer.b}. {_counts(answer.counts)}", *notes):
        yield from wrapped(plain(note, "dim"), width, "")


def _parting(first: Parting, width: int | None) -> Iterator[Text]:
    for run, site, source in (("A", first.a, first.source_a), ("B", first.b, first.source_b)):
        yield Text()
        yield Text.assemble((f"{run} ", "bold"), plain(site.name if site else "has no such op, and goes on with"))
        for excerpt in source:
            yield from draw_excerpt(excerpt)
    yield Text()
    yield from wrapped(plain(first.explanation, "bold"), width)
    for detail in (*_size(first), *first.details):
        yield from wrapped(plain(detail), width)
    if rows := [*first.changes, *first.figures]:
        yield Text()
        yield from _changes(rows)


def _size(first: Parting) -> list[str]:
    if not first.error or math.isinf(first.error):
        return []
    if first.input_error:
        return [f"The relative error goes from {percent(first.input_error)} to {percent(first.error)}."]
    return [f"The relative error is {percent(first.error)}."]


def _changes(changes: list[Change]) -> Iterator[Text]:
    return table(["", "A", "B"], ([change.name, _cell(change.a), _cell(change.b)] for change in changes), "  ")


def _cell(value: object) -> str:
    return f"{value:.7g}" if isinstance(value, float) else "none" if value is None else str(value)


def _line(at: Site | Frame | None) -> str:
    return f"{file_name(at.file)}:{at.line}" if at and at.file else ""


def _lines(parting: Parting) -> str:
    runs = ("A", parting.a, parting.source_a), ("B", parting.b, parting.source_b)
    sites = [(run, site, " → ".join(_line(own.frame) for own in source)) for run, site, source in runs if site]
    lines = " and ".join(f"{line or 'no line'} in {run}" for run, _, line in sites)
    return f"{sites[0][1].op}, {lines}, step {sites[0][1].step}:"


def _path(stages: list[Stage]) -> Iterator[Text]:
    in_a = _calls([(stage.a, stage.library_a) for stage in stages])
    in_b = _calls([(stage.b, stage.library_b) for stage in stages])
    is_one_column = in_a == in_b and any(stage.library_a for stage in stages)  # the table is wide enough
    header = ["Op", "Line in A and B" if is_one_column else "Line in A", "Line in B", ">Error", ""]
    rows = zip(stages, in_a, in_b, strict=True)
    return table(header, ([own.a.name, a, "" if is_one_column else b, *_error(own.error)] for own, a, b in rows), "  ")


def _calls(places: list[tuple[Site, Frame | None]]) -> list[str]:
    """Each op's line, and then the library's. One call into a library is named once for all its ops in a row."""
    found, before = [], None
    for site, library in places:
        call = _line(site)
        found.append(f"{'' if call == before else call + ' '}→ {_line(library)}" if library else call)
        before = call if library else None
    return found


def _error(error: float | None) -> list[Text]:
    """The figure, and a bar on a log scale."""
    if error is None or math.isinf(error):
        return [Text("" if error is None else "unlike"), Text()]
    decades = math.log10(min(max(error, _SMALLEST_DRAWN), 1) / _SMALLEST_DRAWN)
    return [Text(percent(error)), Text("█" * round(_BARS_A_DECADE * decades), "yellow")]


def _step(step: StepGrowth) -> list[Text | str]:
    losses = ["" if loss is None else number(loss) for loss in (step.loss_a, step.loss_b)]
    return [str(step.step), f"{step.differing:,} of {step.compared:,}", *losses, *_error(step.error)]


def _thinned(steps: list[StepGrowth]) -> list[StepGrowth]:
    later = steps[_FIRST_STEPS:]
    return steps[:_FIRST_STEPS] + later[:: -(math.ceil(len(later) / _LATER_STEPS) or 1)][::-1]


def _counts(counts: Counts) -> str:
    text = f"{count(counts.matched, 'result')} matched"
    if counts.unmatched_a or counts.unmatched_b:
        text += f"; {counts.unmatched_a:,} in A and {counts.unmatched_b:,} in B did not"
    return text + (f" ({counts.doubtful:,} of those could not be paired for sure)." if counts.doubtful else ".")

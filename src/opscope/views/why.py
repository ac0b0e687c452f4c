"""Draws the answer of `why`."""

import itertools
import math
import re
from collections.abc import Iterator

from rich.text import Text

from opscope.analysis.results import CauseSite, Element, PathSite, TrendPoint, Why
from opscope.analysis.wording import element, number
from opscope.recording.phrases import place
from opscope.views.findings import draw_findings
from opscope.views.prose import VERDICT_STYLES, draw_excerpt, wrapped
from opscope.views.text import plain

_PATH_ENDS = 5
_BAR_WIDTH = 30


def draw_why(answer: Why, width: int | None = None) -> Iterator[Text]:
    """Given a `width`, sentences are wrapped to it. Source lines never are."""

    def sentence(text: Text, indent: str = "  ") -> Iterator[Text]:
        return wrapped(text, width, indent)

    style = "bold" if answer.findings and answer.verdict == "healthy" else VERDICT_STYLES[answer.verdict]
    yield from sentence(plain(answer.summary, style), "")
    if answer.source:
        yield Text()
    for excerpt in answer.source:
        yield from draw_excerpt(excerpt)
    if answer.mechanism:
        yield from sentence(plain(answer.mechanism, "bold"))
    for cause in answer.causes[answer.origin is None :]:  # with no origin, the first is the op shown above
        yield from sentence(Text.assemble(("← ", "dim"), plain(f"{_where(cause)}  ", "cyan"), plain(cause.text)))
    body = [(answer.batch and answer.batch.text, ""), (answer.remedy, "green"), *((own, "") for own in answer.details)]
    for text, style in (*body, (more_elements(answer.elements), "dim")):
        if text:
            yield from sentence(plain(text, style))
    if answer.trend:
        yield Text()
        yield from _trend(answer.trend)
    if answer.path:
        yield Text()
        yield from sentence(_path(answer.path))
    notes = [f"Also non-finite on this path: {at.op}, {place(at.file, at.line)}." for at in answer.other_sources]
    notes += [f"Separately, {harm.text}." for harm in answer.other_harms]
    notes += [f"Note: {gap}." for gap in answer.gaps if gap not in answer.summary]
    if notes and answer.path:
        yield Text()
    for note in dict.fromkeys(notes):
        yield from sentence(plain(note, "dim"))
    yield from draw_findings(answer.findings, answer.checks, width)


def _where(cause: CauseSite) -> str:
    library = cause.library_frame
    inside = f", in {place(library.file, library.line)}" if library else ""
    return place(cause.file, cause.line) + inside


def more_elements(elements: list[Element]) -> str | None:
    """The offending elements after the first, where their inputs tell something new."""
    by_inputs: dict[str, Element] = {}
    others = []  # an infinity beside a NaN has another reason
    for item in elements:
        inputs = ", ".join(f"{name} = {number(value)}" for name, value in item.inputs.items())
        if math.isinf(item.value) and math.isnan(elements[0].value):
            others.append(f"{number(item.value)} at {element('', item.index)}" + (inputs and f" from {inputs}"))
        else:
            by_inputs.setdefault(inputs, item)
    more = [f"{element('', item.index)} from {inputs}" for inputs, item in list(by_inputs.items())[1:]]
    sentences = [f"{lead} {'; '.join(parts)}." for lead, parts in (("Likewise", more), ("Also", others)) if parts]
    return " ".join(sentences) or None


def _trend(points: list[TrendPoint]) -> Iterator[Text]:
    low, high = math.log(points[0].magnitude), math.log(points[-1].magnitude)
    yield Text("  Largest magnitude, on a log scale:", "dim")
    width = len(str(points[-1].step))
    for point in points:
        bar = "█" * (1 + round((_BAR_WIDTH - 1) * (math.log(point.magnitude) - low) / (high - low)))
        yield Text.assemble(f"    step {point.step:>{width}}  {number(point.magnitude):>10}  ", (bar, "yellow"))


def _path(path: list[PathSite]) -> Text:
    # The ops of one gradient formula mean little to the reader, so they go by their forward op, once.
    # So do the parts of a library function, which are named as in `softmax/sub`.
    def label(site: PathSite) -> tuple[str, object]:
        op = site.forward_op or site.op
        if any(re.search(f"/{re.escape(op)}/(?!grad/)", other.name) for other in path):
            return f"grad of {op}" if site.forward_op else op, (site.file, site.line)
        return (f"grad of {site.forward_op}", site.name.rpartition("/")[0]) if site.forward_op else (site.op, site.seq)

    groups = [(key[0], list(sites)) for key, sites in itertools.groupby(path, label)]
    pieces: list[Text] = []
    is_broken, step = False, path[0].step
    for at, (name, sites) in enumerate(groups):
        note = next((site.note for site in sites if site.note), None)
        if len(groups) > 2 * _PATH_ENDS + 2 and _PATH_ENDS <= at < len(groups) - _PATH_ENDS and not note:
            is_broken = True
            continue
        if is_broken or sites[0].after_break:
            pieces.append(Text("…", "dim"))
        when = Text("" if sites[0].step == step else f" at step {sites[0].step}", "dim")
        pieces.append(Text.assemble(plain(name), when, plain(f" ({note})" if note else "", "yellow")))
        is_broken, step = False, sites[0].step
    return Text.assemble((" → ", "dim")).join(pieces) + plain(f", {place(path[-1].file, path[-1].line)}", "cyan")

"""How a report writes numbers, shapes and places."""

import math
import os
import re
import time
from collections.abc import Callable, Iterable

from markupsafe import Markup

from opscope.analysis.overview.results import Chart, Overview, Stop, Training
from opscope.analysis.results import Excerpt
from opscope.analysis.wording import ranks
from opscope.recording import phrases
from opscope.recording.phrases import file_name
from opscope.recording.printable import printable
from opscope.recording.records import Frame, Site
from opscope.recording.vocabulary import Owner
from opscope.views.text import short_path

_MOST_LISTED = 8
_GUTTER_DECADES = (-4, math.log10(65504))


def clipped(text: str, most: int = 2000) -> str:
    """The middle goes, since a long name or path says most at its ends."""
    return printable(text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}")


def breakable(name: str, most: int = 200) -> Markup:
    """A name or a path that wraps between its parts, and not within one."""
    return Markup("<wbr>").join(re.split(r"(?<=/)|(?=:\d\d)", clipped(name, most)))


def sentence(text: str) -> str:
    """With a capital, unless it begins with a name or a path."""
    return text[:1].upper() + text[1:] if re.match(r"[a-z']+[ ,:]", text) else text


def figure(value: float | None) -> str:
    if value is None:
        return ""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"
    if 100 <= abs(value) < 100_000:
        return f"{value:.0f}"
    return (
        f"{value:.3g}" if 1e-3 <= abs(value) < 100 or not value else re.sub(r"(\.0)?e\+?(-?)0*", r"e\2", f"{value:.1e}")
    )


def factor(room: float) -> str:
    return f"{figure(min(room, 1e308))}\N{MULTIPLICATION SIGN}"


def span(low: float | None, high: float | None) -> str:
    return figure(low) if low == high else f"{figure(low)} to {figure(high)}"


def place(at: Site | Frame | None) -> str:
    return phrases.place(at.file, at.line) if at else phrases.place(None, None)


def path_shortener(runs: Iterable[Overview]) -> Callable[[str], str]:
    """Writes the user's files from the folder that they share, and a package's from the package on."""
    files = {call.file for run in runs for call in run.calls if call.owner == Owner.USER}
    own = {file for file in files if file_name(file) != file}  # not such as <string>
    shared = re.sub(r"[^/\\]*$", "", os.path.commonprefix(list(own)))  # noqa: RUF071 (either slash will do)
    return lambda path: path.removeprefix(shared) if path in own else short_path(path)


def heading(stop: Stop) -> tuple[str, str | None, int, int]:
    """Consecutive stops with the same heading have it only once."""
    return place(stop.site), place(stop.inside) if stop.inside else None, stop.site.step, stop.site.rank


def lines_of(site: Site) -> tuple[str | None, int | None, Frame | None]:
    return site.file, site.line, site.library_frame


def skips(training: Training) -> str:
    amount, steps = training.skipped_count, training.skipped
    if amount == len(steps) <= _MOST_LISTED:
        return f"The update was skipped at {ranks(steps, 'step')}."
    return f"The update was skipped in {amount:,} steps, first at step {steps[0]:,}."


def extent(chart: Chart) -> str:
    """Of a figure such as the loss: where it began and ended, and an extreme that lies beyond both."""
    first, *_, last = (values := [point.value for point in chart.curves[0].points if point.value is not None]) * 2
    end = " → ✕" if chart.curves[0].points[-1].bad else ""
    if min(values) == max(values):
        return figure(first) + end
    beyond = f", peak {figure(max(values))}" if max(values) > 2 * max(first, last) > 0 else ""
    return f"{figure(first)} → {figure(last)}{end}{beyond}"


def look_alike(a: list[Excerpt], b: list[Excerpt]) -> bool:
    """Whether two runs' source would be drawn the same, though their folders may differ."""
    one, other = ([(place(item.frame), item.lines, item.start, item.end) for item in side] for side in (a, b))
    return one == other


def has_curve(chart: Chart) -> bool:
    """What was measured in only one step, as in guard mode or compiled code, is better said in a table."""
    return len(chart.steps) > 1


def dtypes(chart: Chart) -> str:
    return f"{chart.dtype} and wider" if chart.is_mixed else chart.dtype or ""


def has_magnitudes(*runs: Overview) -> bool:
    return any(line.magnitude is not None for run in runs for listing in run.listings for line in listing.lines)


def sentences(summary: str) -> tuple[str, str]:
    """The first, and the rest."""
    first, _, rest = summary.partition(". ")
    return first.rstrip(".:"), re.sub(":$", ".", rest)


def gutter_level(magnitude: float) -> int:
    """From 1 to 20, on a log scale that ends at the largest float16."""
    low, high = _GUTTER_DECADES
    return min(max(round(20 * (math.log10(magnitude) - low) / (high - low)), 1), 20) if magnitude else 1


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))

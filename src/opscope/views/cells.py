"""How a tensor's shape, health, range, place and time are written, wherever they appear."""

import math
from collections.abc import Sequence

from rich.text import Text

from opscope.analysis.inspection.results import Event, Health, StepRange
from opscope.recording import phrases
from opscope.views.argument_types import TIME_UNITS
from opscope.views.links import source_link
from opscope.views.text import plain

# Each health has its own mark as well as its colour, for terminals without colour.
MARKS: dict[Health | None, tuple[str, str]] = {
    "nan": ("NaN", "bold red"),
    "inf": ("Inf", "bold yellow"),
    "unmeasured": ("?", "dim"),
    "finite": ("ok", "green"),
    None: ("", ""),
}
_LEVELS = "▁▂▃▄▅▆▇█"
_LOG_FROM = 100


def mark(health: Health | None) -> Text:
    return Text(*MARKS[health])


def name_style(health: Health | None) -> str:
    return MARKS[health][1] if health in ("nan", "inf") else ""


def short(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def span(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return ""
    return short(low) if low == high else f"{short(low)} .. {short(high)}"


def kind(event: Event) -> str:
    if event.slot is None:
        return "no tensor"
    return phrases.tensor_type(event.dtype or "?", [None] if event.shape is None else event.shape)


def health(event: Event) -> Text:
    words = {"finite": "finite", "unmeasured": "not measured", "nan": "not finite", "inf": "Inf", None: ""}
    counted = phrases.bad_counts(event.nan, event.pos_inf, event.neg_inf)
    return Text(counted or "uninitialised" * event.uninitialised or words[event.health], MARKS[event.health][1])


def place(file: str | None, line: int | None) -> Text:
    return source_link(phrases.place(file, line), file, line) if file else Text()


def duration(nanoseconds: float | None, unit: str | None = None) -> str:
    if nanoseconds is None:
        return ""
    if unit is not None:
        return f"{nanoseconds / TIME_UNITS[unit]:.{round(math.log10(TIME_UNITS[unit])) - 2}f} {unit}"
    unit = next((unit for unit in ("s", "ms") if nanoseconds >= TIME_UNITS[unit]), "us")
    return f"{nanoseconds / TIME_UNITS[unit]:.1f} {unit}"


def size(count: int | None) -> str:
    if count is None:
        return ""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def bar(share: float, width: int) -> str:
    """Never empty for a share above zero."""
    whole, eighths = divmod(math.ceil(min(max(share, 0), 1) * width * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _peak(point: StepRange) -> float | None:
    if point.min is None or point.max is None or not (math.isfinite(point.min) and math.isfinite(point.max)):
        return None
    return max(abs(point.min), abs(point.max))


def sparkline(history: Sequence[StepRange]) -> list[Text]:
    """The largest finite magnitude by step, and a legend. `!` is a step with a NaN or Inf, and `·` has no range."""
    peaks = list(map(_peak, history))
    known = [peak for peak in peaks if peak is not None]
    low, high = min(known, default=0), max(known, default=0)
    is_log = low > 0 and high / low > _LOG_FROM
    line = Text()
    for point, peak in zip(history, peaks, strict=True):
        if point.health in ("nan", "inf"):
            line.append("!", name_style(point.health))
        elif peak is None:
            line.append("·", "dim")
        else:
            bottom, level, top = map(math.log, (low, peak, high)) if is_log else (low, peak, high)
            line.append(_LEVELS[round((level - bottom) / (top - bottom) * 7) if top > bottom else 3], "blue")
    steps = f"steps {history[0].first_step}-{history[-1].last_step}"
    legend = f"peak {span(low, high)}{' (log)' if is_log else ''}" if known else "no range was measured"
    return [line, plain(f"{steps}, {legend}", "dim")]

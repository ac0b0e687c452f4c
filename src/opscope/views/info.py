"""Draws the result of `ri`."""

import shlex
import time
from collections.abc import Iterator, Mapping

from rich.text import Text

from opscope.analysis.results import RunInfo
from opscope.recording.vocabulary import Ending
from opscope.views.text import plain

ENDINGS: dict[str | None, str] = {
    Ending.FINISHED: "the program finished",
    Ending.STOPPED: "opscope stopped the program on harm",
    Ending.EXCEPTION: "the program ended in an exception",
    Ending.CUT_OFF: "the program was ended from outside",
}


def draw_run_info(info: RunInfo) -> Iterator[Text]:
    ending = info.error if info.ending == Ending.EXCEPTION and info.error else ENDINGS.get(info.ending)
    started = info.started and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(info.started))
    rows = {
        "Recording": info.recording,
        "State": ("complete" if info.complete else "incomplete") + (f": {ending}" if ending else ""),
        "Command": shlex.join(info.command),
        "Started": started and f"{started}{f' on {info.host}' if info.host else ''}, ran {info.seconds or 0:.1f} s",
        "Framework": info.framework or "none was imported",
        "Ops": f"{info.ops:,}",
        "Steps": f"{info.steps:,}",
        "Ranks": ", ".join(map(str, info.ranks)),
        "Feeds": ", ".join(info.feeds),
        "Fetches": ", ".join(info.fetches),
        "Versions": _pairs(info.versions, " "),
        "Settings": _pairs(info.settings, "="),
        "Options": _pairs(info.options, "="),
    }
    attempts = [
        (f"Attempt {each.attempt}", f"{shlex.join(each.command)} ({ENDINGS.get(each.ending) or 'incomplete'})")
        for each in info.attempts
    ]
    if len(attempts) > 1:  # what would be said of the first alone
        rows |= {"State": "complete" if info.complete else "incomplete", "Command": ""}
    for label, value in [*rows.items(), *attempts * (len(attempts) > 1), *(("Gap", gap) for gap in info.gaps)]:
        if value:
            is_warning = label == "Gap" or (label == "State" and not info.complete)
            yield Text.assemble((f"{label:<10} ", "bold"), plain(value, "yellow" if is_warning else ""))


def _pairs(items: Mapping[str, object], joint: str) -> str:
    return ", ".join(f"{key}{joint}{value}" for key, value in items.items() if value not in (None, []))

"""The last words of `opscope run`, and the exit status that they call for."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from opscope.capture.session import Session
from opscope.capture.stop import FAULT, UNKNOWN
from opscope.recording.printable import printable
from opscope.recording.vocabulary import Ending
from opscope.runner.answer import ask_why
from opscope.runner.job import met_harm, was_checked

Facts = dict[str, Any]


def why_command(folder: Path | str, attempt: int | None) -> str:
    return printable(shlex.join(["opscope", "why", str(folder), *(["--attempt", str(attempt)] if attempt else [])]))


def print_verdict(folder: Path, attempt: int | None, processes: list[Facts], session: Session | None) -> int | None:
    """On the `processes`, of which the first is that of the `session`, if there is one."""
    answer = ask_why(folder, attempt, for_terminal=os.isatty(2), session=session)
    shown = str(folder).removeprefix(os.path.join(session.facts["directory"] if session else os.getcwd(), ""))
    is_job = any("world_size" in facts for facts in processes)
    stopped = f"stopped the {'job' if is_job else 'program'}. "
    stopped *= any(facts.get("ending") == Ending.STOPPED for facts in processes[: 1 if session else None])
    again = f"To see this again: {why_command(shown, attempt)}"
    where = f"recorded in {printable(shlex.quote(shown))}"
    if session and session.writer.failure:
        again = where = f"The recording in {printable(shlex.quote(shown))} is not whole, so keep this answer."
    # What a rank took for harm may have been a peer's deliberate value.
    has_harm = any(map(met_harm, processes)) and answer.status != 0
    text = f"\n{answer.text}\nopscope: {stopped}{again}\n" if has_harm else f"opscope: {answer.text}opscope: {where}\n"
    # To the real stderr, which the program may have replaced or closed in `sys`.
    with suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(text)
    if (has_harm or any(map(was_checked, processes))) and answer.status == FAULT:
        return FAULT
    return UNKNOWN if has_harm or any(facts.get("unhooked") for facts in processes) else None

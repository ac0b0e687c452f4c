"""Harm that a check saw, and that no recorded or replayed op explains."""

import os
import shlex

from opscope.capture.membership import membership
from opscope.capture.session import Session

_MOST_ALARMS = 8


def raise_alarm(session: Session, seen: str, reason: str, *, stops: bool, born_since: int | None = None) -> None:
    """The verdict becomes `unknown`, with the command that traces the steps from `born_since`, by default this one.

    `seen` is a clause such as "NaN reached the loss", and `reason` follows "Cannot tell where it was born, because".
    """
    step, alarms = session.steps.current, session.facts["alarms"]
    is_first_stop = stops and not any(alarm["stops"] for alarm in alarms)
    if len(alarms) >= _MOST_ALARMS and not is_first_stop:
        return
    alarm = {"step": step, "seen": seen, "reason": reason, "stops": stops}
    alarm["command"] = tracing_command(session, step if born_since is None else born_since) * session.options.guards
    session.facts["alarms"] = [*alarms, alarm]  # a new list, as the writer's thread may be reading the old
    if is_first_stop:
        session.stop_for_harm()
    session.writer.flush()


def tracing_command(session: Session, first_step: int) -> str:
    steps = f"{first_step or ''}:{session.steps.current + 1}"
    if not session.is_launcher:
        return f'opscope.record(steps="{steps}")'
    if session.is_under_command or membership(os.environ):  # only its launcher knows the whole command
        return f"launch the job with --steps {steps} in the place of --mode guard"
    return shlex.join(["opscope", "run", "--steps", steps, *session.facts["command"]])

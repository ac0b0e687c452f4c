"""`opscope run`: the user's program, in this process, under capture."""

import functools
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from opscope.capture.membership import Membership
from opscope.capture.options import Options
from opscope.capture.session import Session
from opscope.capture.stop import Stop
from opscope.recording.errors import OpscopeError
from opscope.recording.printable import printable
from opscope.runner.aftermath import wind_down
from opscope.runner.answer import FAULT, UNKNOWN, ask_why, why_words
from opscope.runner.script import Program
from opscope.runner.start import Supervisor
from opscope.runner.tracebacks import hide_own_frames, hide_own_frames_in_threads


def run(
    program: Program,
    folder: Path | str | None,
    options: Options,
    member: Membership | None = None,
    *,
    prints_verdict: bool = True,
) -> NoReturn:
    program.check()
    pid = os.getpid()
    label = program.target if program.is_module else os.path.splitext(os.path.basename(program.target))[0]
    session = Session(folder, options, program.command, label, sys._getframe(), is_launcher=True, member=member)
    supervisor = Supervisor(session, functools.partial(_print_verdict, session) if prints_verdict else None)
    hide_own_frames_in_threads()
    failure: BaseException | None = None
    is_loaded = False
    try:
        code, main = program.load()
        is_loaded = True
        # Now, since the file may be edited while the framework is still loading.
        session.sources.get(code.co_filename, vars(main))
        exec(code, vars(main))
    except BaseException as error:
        if isinstance(error, OpscopeError) and not is_loaded:
            session.close(error)
            raise
        failure = error

    if session.is_stopping and isinstance(failure, KeyboardInterrupt):
        failure = Stop(1)  # the program was waiting for a thread that had been stopped
    if os.getpid() != pid:  # a forked child that ran on to the end of the script
        status = _report(failure)
    else:
        failure = supervisor.program_ended(failure)
        status = _report(failure)
        wind_down(was_stopped=session.is_stopping or isinstance(failure, Stop))
        status = supervisor.close(failure) or status
    if isinstance(failure, KeyboardInterrupt) and status == 1:
        # Python ends itself with SIGINT when this reaches the top, which tells a shell script to stop too.
        sys.excepthook = lambda *_: None
        raise failure
    sys.exit(status)


def _report(failure: BaseException | None) -> int:
    """Print what Python prints when a program ends this way, and return its exit status."""
    if failure is None:
        return 0
    if isinstance(failure, SystemExit):
        if failure.code is None or isinstance(failure.code, int):
            return failure.code or 0
        print(failure.code, file=sys.stderr)
        return 1
    hide_own_frames(failure)
    sys.last_type, sys.last_value, sys.last_traceback = type(failure), failure, failure.__traceback__
    sys.excepthook(type(failure), failure, failure.__traceback__)
    return 1


def _print_verdict(session: Session, attempt: int | None, has_harm: bool) -> int | None:
    answer = ask_why(session, attempt, for_terminal=os.isatty(2))
    folder = str(session.folder).removeprefix(os.path.join(session.facts["directory"], ""))
    stopped = f"stopped the {'job' if attempt is not None or session.has_ranks else 'program'}. "
    stopped *= session.facts["ending"] == "stopped"
    again = f"To see this again: opscope {printable(shlex.join(why_words(folder, attempt)))}"
    where = f"recorded in {printable(shlex.quote(folder))}"
    if session.writer.failure:
        again = where = f"The recording in {printable(shlex.quote(folder))} is not whole, so keep this answer."
    text = f"\n{answer.text}\nopscope: {stopped}{again}\n"
    # What a rank took for harm may have been a peer's deliberate value.
    if not (has_harm := has_harm and answer.status != 0):
        text = f"opscope: {answer.text}opscope: {where}\n"
    # To the real stderr, which the program may have replaced or closed in `sys`.
    with suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(text)
    return None if not has_harm else FAULT if answer.status == FAULT else UNKNOWN

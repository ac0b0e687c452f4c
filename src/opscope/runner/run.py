"""`opscope run`: the user's program, in this process, under capture."""

import atexit
import os
import shlex
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from opscope.capture.options import Options
from opscope.capture.session import Session, Stop
from opscope.capture.watchdog import interrupt_if_still
from opscope.recording.errors import OpscopeError
from opscope.recording.printable import printable
from opscope.runner.answer import FAULT, UNKNOWN, ask_why
from opscope.runner.script import Program
from opscope.runner.start import start
from opscope.runner.tracebacks import hide_own_frames, hide_own_frames_in_threads


def run(program: Program, folder: str | None, options: Options) -> NoReturn:
    program.check()
    pid = os.getpid()
    label = program.target if program.is_module else os.path.splitext(os.path.basename(program.target))[0]
    session = Session(folder, options, program.command, label, sys._getframe(), is_launcher=True)
    start(session)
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
    status = _report(failure)
    if os.getpid() == pid:  # not a forked child that ran on to the end of the script
        _wind_down(was_stopped=session.is_stopping)
        session.close(failure)
        status = _conclude(session, status)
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


def _wind_down(*, was_stopped: bool) -> None:
    """The program's threads and exit handlers are part of it, and Python would run them only after our answer."""
    is_waiting = True
    if was_stopped:  # so a thread that feeds the training loop may wait for ever
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt_if_still(lambda: is_waiting)
    with suppress(KeyboardInterrupt):
        threading._shutdown()  # type: ignore[attr-defined]
    is_waiting = False
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _conclude(session: Session, status: int) -> int:
    answer = ask_why(session.folder, for_terminal=os.isatty(2))
    again = printable(shlex.quote(str(session.folder).removeprefix(os.path.join(session.facts["directory"], ""))))
    stopped = "stopped the program. " if session.facts["ending"] == "stopped" else ""
    text = f"\n{answer.text}\nopscope: {stopped}To see this again: opscope why {again}\n"
    if not session.has_harm:
        text = f"opscope: {answer.text}opscope: recorded in {again}\n"
    # To the real stderr, which the program may have replaced or closed in `sys`.
    with suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        stderr.write(text)
    return status if not session.has_harm else FAULT if answer.status == FAULT else UNKNOWN

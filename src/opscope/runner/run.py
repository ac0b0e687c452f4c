"""`opscope run`: the user's program, in this process, under capture."""

import functools
import os
import sys
from pathlib import Path
from typing import NoReturn

from opscope.capture.claim import claim_folder
from opscope.capture.membership import membership
from opscope.capture.options import Options
from opscope.capture.session import Session
from opscope.capture.sources import known_sources
from opscope.capture.stop import Stop
from opscope.recording.errors import OpscopeError
from opscope.runner.aftermath import wind_down
from opscope.runner.script import Program
from opscope.runner.start import awaits_peers, supervise
from opscope.runner.tracebacks import hide_own_frames, hide_own_frames_in_threads
from opscope.runner.verdict import print_verdict


def run(program: Program, asked: Path | str | None, options: Options) -> NoReturn:
    program.check()
    pid, command = os.getpid(), program.command
    label = program.target if program.is_module else os.path.splitext(os.path.basename(program.target))[0]
    member, is_shared = membership(os.environ), functools.partial(awaits_peers, command[0])
    folder = claim_folder(asked, label, known_sources(command, None), is_rank=bool(member), is_shared=is_shared)
    supervisor = supervise(
        functools.partial(Session, folder, options, command, sys._getframe(), is_launcher=True),
        member,
        lambda session, attempt, processes: print_verdict(folder, attempt, processes, session),
    )
    hide_own_frames_in_threads()
    failure: BaseException | None = None
    is_loaded = False
    try:
        code, main = program.load()
        is_loaded = True
        # Now, since the file may be edited while the framework is still loading.
        supervisor.session.sources.get(code.co_filename, vars(main))
        exec(code, vars(main))
    except BaseException as error:
        if isinstance(error, OpscopeError) and not is_loaded:
            supervisor.abandon(error)
            raise
        failure = error

    if os.getpid() != pid:  # a forked child that ran on to the end of the script
        status = report(failure)
    else:
        failure = supervisor.program_ended(failure)
        status = report(failure)
        wind_down(was_stopped=supervisor.session.is_stopping or isinstance(failure, Stop))
        status = supervisor.close(failure) or status
    if isinstance(failure, KeyboardInterrupt) and status == 1:
        # Python ends itself with SIGINT when this reaches the top, which tells a shell script to stop too.
        sys.excepthook = lambda *_: None
        raise failure
    sys.exit(status)


def report(failure: BaseException | None) -> int:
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

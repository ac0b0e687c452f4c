"""Records a process that another has started, from its import of a framework to its end.

It takes a part of the recording only once it runs a model, meets harm or joins a job. A *worker*, made by fork or
multiprocessing, is not stopped unless it is a rank: its parent may be waiting for a result that would never come.
"""

import _thread
import functools
import os
import sys
import threading
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import CodeType, TracebackType
from typing import Any

from opscope.capture.membership import membership
from opscope.capture.patches import Function, patch
from opscope.capture.session import Session, warn
from opscope.capture.stop import FAULT, Stop
from opscope.runner import startup
from opscope.runner.aftermath import POLL_SECONDS, wind_down
from opscope.runner.answer import ask_why
from opscope.runner.job import met_harm
from opscope.runner.launch import Launch
from opscope.runner.notebooks import after_each_cell, current_shell
from opscope.runner.sigterm import Sigterm
from opscope.runner.start import Supervisor
from opscope.runner.tracebacks import hide_own_frames, hide_own_frames_in_threads
from opscope.runner.verdict import Facts, print_verdict, why_command


def join(process: startup.Process) -> "Child | None":
    launch = Launch.unpack(process.launch)
    # A block's children may outlive it. So may a command's, as after sbatch, and those are still wanted.
    if Session.active or (launch.supervisor and not (launch.is_run or launch.is_supervised)):
        return None
    return Child(launch, process)


class Child:
    def __init__(self, launch: Launch, process: startup.Process) -> None:
        self._launch, self._is_worker = launch, process.is_worker
        self._caller = process.caller or sys._getframe()
        self._is_in_notebook = current_shell() is not None and not process.is_worker
        self._outer_calls = _calls_around_the_cell() if self._is_in_notebook else []
        self._undo, self._finishing = ExitStack(), threading.RLock()
        self._start()
        if process.is_worker:
            self._finish_on_sigterm(self.supervisor.session)
        if process.job:
            self._take_part()
        patch(self._undo, os, "_exit", self._exit)
        if self._is_in_notebook:
            after_each_cell(self._undo, self._cell_ended)
        elif process.caller is None:
            hide_own_frames_in_threads()
            sys.excepthook = functools.partial(self._report, sys.excepthook)
            with suppress(RuntimeError):  # Python is exiting already
                threading._register_atexit(lambda: self._program_ended(startup.last_failure()))  # type: ignore[attr-defined]

    def _start(self) -> None:
        self._failure: BaseException | None = None
        self._has_program_ended = False
        session = self._new_session(may_stop=not self._is_worker)
        self.supervisor = Supervisor(session, self._launch, self._answer, self._new_session)
        session.needs_part = self._take_part
        self.supervisor.attach()

    def _new_session(self, *, may_stop: bool = True) -> Session:
        options = self._launch.options
        if self._is_worker:  # which has no terminal to read from
            options = replace(options, breaks=(), keep_going=options.keep_going or not may_stop)
        session = Session(
            self._launch.folder,
            options,
            _own_command(),
            self._caller,
            is_launcher=not self._is_in_notebook,
            outer_calls=self._outer_calls,
        )
        session.is_under_command = True
        session.when_at_fault.append(functools.partial(self._tell_of_fault, session))
        return session

    def _take_part(self) -> None:
        member = None if self._is_worker else membership(os.environ)
        if member and list(member[:2]) == self._launch.rank_taken:
            member = None
        elif member and startup.this.job:
            member = member._replace(job=startup.this.job)
        self.supervisor.take_part(member)

    def _finish_on_sigterm(self, session: Session) -> None:
        """That is how a pool ends its workers, when all has gone well."""
        sigterm = Sigterm()
        sigterm.listen()
        self._undo.callback(sigterm.pass_on)

        def wait() -> None:
            while session.is_open and not sigterm.listen_for(POLL_SECONDS):
                pass
            if sigterm.count:
                self.finish(None)

        _thread.start_new_thread(wait, ())

    def _tell_of_fault(self, session: Session) -> None:
        if session.job and not (session.is_rank or self._is_in_notebook):
            warn(f"a NaN or Inf did harm in process {os.getpid()}. See: {why_command(session.folder, session.attempt)}")

    def _answer(self, session: Session, attempt: int | None, processes: list[Facts]) -> int | None:
        """In full only if no process is waiting to."""
        has_harm = any(map(met_harm, processes))
        if self._is_in_notebook and session.is_stopping:
            sys.stderr.write(ask_why(session.folder, attempt, for_terminal=False, session=session).text)
        elif self._launch.is_supervised:
            if session.is_rank and session.is_stopping:
                warn(f"a NaN or Inf did harm, and the job was stopped. See: {why_command(session.folder, attempt)}")
        elif has_harm or (self._launch.supervisor and self._launch.is_run):
            return print_verdict(session.folder, attempt, processes, session)
        return None

    def _program_ended(self, failure: BaseException | None) -> BaseException | None:
        if not self._has_program_ended and self.supervisor.session.is_open:
            self._has_program_ended, self._failure = True, self.supervisor.program_ended(failure)
        return self._failure

    def _report(self, report: Function, kind: type, error: BaseException, trace: TracebackType | None) -> None:
        """In the place of `sys.excepthook`, which a prompt or a GUI also calls, and then goes on."""
        is_end = trace is not None and trace.tb_frame.f_back is None and not (hasattr(sys, "ps1") or sys.flags.inspect)
        if is_end and isinstance(self._program_ended(error), Stop):
            sys.exit(FAULT)
        hide_own_frames(error)
        report(kind, error, error.__traceback__)

    def function_ended(self, error: BaseException | None) -> None:
        """The one that multiprocessing started this process to run."""
        hide_own_frames(error)
        if not self.supervisor.session.is_open:
            return
        session, failure = self.supervisor.session, self._program_ended(error)
        was_stopped = session.is_stopping or isinstance(failure, Stop)
        if was_stopped:
            wind_down(was_stopped=True, has_exit_handlers=False)  # in a fork, those are the parent's
        status = self.finish(failure)
        if was_stopped and (status or isinstance(failure, Stop)):
            sys.exit(status or FAULT)

    def _cell_ended(self, error: BaseException | None) -> None:
        """A stop ends only its cell, and the next one is recorded afresh."""
        if self.supervisor.session.is_stopping:
            self.supervisor.close(self._program_ended(error))
            self._start()

    def _exit(self, exit: Function, status: int) -> Any:
        try:
            self.finish(SystemExit(status))
        finally:
            exit(status)

    def finish(self, failure: BaseException | None) -> int | None:
        """Returns the exit status that the answer calls for, if this process gave one."""
        with self._finishing, self._undo:
            if not self.supervisor.session.is_open:
                return None
            failure = self._program_ended(None if self._is_in_notebook else failure)
            return self.supervisor.close(failure, is_worth_keeping=_has_news)

    def make_way(self) -> None:
        """For a block of the program's own, unless this process has begun to write."""
        if self.supervisor.session.job is None:
            self.finish(None)


def _has_news(session: Session) -> bool:
    """Else it took a part only because it had computed more than it could hold back."""
    return session.is_rank or session.has_run_model or session.has_harm or session.has_unhooked_framework


def _own_command() -> list[str]:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    is_module = spec is not None and spec.name != "__main__"
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec and is_module else sys.argv[:]


def _calls_around_the_cell() -> list[tuple[CodeType, int]]:
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    cells = [at for at, frame in enumerate(frames) if frame.f_globals is current_shell().user_global_ns]
    return [(frame.f_code, frame.f_lasti) for frame in frames[cells[-1] + 1 if cells else 0 :]]

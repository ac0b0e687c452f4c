"""Arms a new session, and sees it to its end among whatever other processes write to its recording."""

import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from opscope.capture.adapters import attach_on_import
from opscope.capture.membership import Membership, membership
from opscope.capture.patches import Function, patch
from opscope.capture.session import Session, warn
from opscope.capture.stop import FAULT, Stop
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import Mark, is_left, parts_in
from opscope.recording.vocabulary import Ending
from opscope.runner import startup
from opscope.runner.aftermath import Aftermath
from opscope.runner.groups import watch_groups
from opscope.runner.job import Job, VerdictPrinter, descriptions, is_failure
from opscope.runner.launch import Launch, export, supervising, take_refusals, with_launch


def supervise(
    new_session: Callable[[], Session], member: Membership | None, print_verdict: VerdictPrinter
) -> "Supervisor":
    """For the process that was asked to record. It answers for those that it starts, unless it is a rank."""
    session, answering = new_session(), ExitStack()
    mark = answering.enter_context(supervising(session.folder))
    launch = Launch(session.folder, session.options, session.is_launcher, mark)
    try:
        with file_errors("record into", session.folder):
            session.take_part(member)
    except OpscopeError:
        answering.close()
        session.detach()
        raise
    supervisor = Supervisor(session, launch, print_verdict, new_session, answering)
    supervisor.attach()
    return supervisor


def awaits_peers(script: str, folder: Path) -> bool:
    """Whether the recording's processes run this script, and have yet to compute: they may be gathering for a job."""
    running = [facts for facts in descriptions(folder).values() if not facts.get("only_launched")]
    is_alike = all(facts.get("command", [script])[:1] == [script] for facts in running)
    return is_alike and not any(facts.get("ending") or facts.get("steps") for facts in running)


class Supervisor:
    """A process is alone, or a rank, or starts the ranks. With `answering`, it answers for those that it starts.

    One that turns out to be a rank too late goes on in a `new_session`.
    """

    def __init__(
        self,
        session: Session,
        launch: Launch,
        print_verdict: VerdictPrinter,
        new_session: Callable[[], Session],
        answering: ExitStack | None = None,
    ) -> None:
        self._launch, self._print_verdict, self._new_session = launch, print_verdict, new_session
        self._answering, self._answers_for_children = answering or ExitStack(), answering is not None
        self._undo = ExitStack()
        self._job: Job | None = None
        self._finishes_last = False
        self._printing = threading.Lock()
        self._early_status: int | None = None
        self._adopt(session)

    def _adopt(self, session: Session) -> None:
        self.session, self._aftermath = session, Aftermath(session)
        session.when_stopping.append(lambda: None if self._job else self._aftermath.watch(self._answer_early))
        if session.options.breaks:
            from opscope.runner.breakpoints import Breakpoints

            session.observers.append(Breakpoints(session))

    def attach(self) -> None:
        _record_forks()
        export(self._launch, self._undo)
        if self.session.is_rank:
            self._become_rank()
        attach_on_import(self.session, self._undo)
        watch_groups(self._undo, self.joined, self._starts_peer)
        for name in ("execv", "execve"):
            patch(self._undo, os, name, self._execute)

    def _execute(self, execute: Function, /, path: Any, argv: Any, env: Any = None) -> None:
        """The process becomes another program, which joins the recording as a child would, and answers for itself."""
        if self.session.is_open and (isinstance(path, int) or os.access(path, os.X_OK)):
            self.session.note_launch()
            with self._answering:
                self.session.close(None)
        execute(path, argv, *([] if env is None else [with_launch(env, startup.this.launch)]))

    def take_part(self, member: Membership | None) -> bool:
        """While the program runs, so a failure only ends the recording."""
        try:
            with file_errors("record into", self.session.folder):
                self.session.take_part(member)
        except OpscopeError as error:
            warn(f"{error}. The program goes on, unrecorded.")
            self.session.detach()
            return False
        if member:
            self._become_rank()
        return True

    def joined(self, member: Membership) -> None:
        """The framework has made this process one rank of a job."""
        session = self.session
        if self._job or not session.is_open:
            return
        is_asked = self._answers_for_children
        if is_asked and (session.has_run_model or session.has_harm or len(parts_in(session.folder)) == 1):
            return  # it has recorded too much to begin again, or its peers record elsewhere
        if session.job is None and session.options == self._launch.options:
            self.take_part((not startup.this.is_worker and membership(os.environ)) or member)
            return
        session.note_launch()
        session.close(None)
        self._adopt(self._new_session())
        self._finishes_last = is_asked and member.rank == 0
        if self.take_part(member):
            attach_on_import(self.session, self._undo)

    def _starts_peer(self, member: Membership) -> str:
        session = self.session
        if session.is_open and not self._job and (session.job or self.take_part(member)):
            session.facts["world_size"], session.has_ranks = member.world_size, True
            self._finishes_last = True  # or what the others printed after it had exited would be lost
            self._become_rank()
        return (self._finishes_last and session.job) or ""

    def _become_rank(self) -> None:
        session = self.session
        self._job = self._job or Job(session, self._print_verdict, self._aftermath)
        self._answering.close()
        mark = None if self._answers_for_children else self._launch.supervisor
        taken = [session.rank, session.facts["world_size"]]
        export(replace(self._launch, supervisor=mark, rank_taken=taken), self._undo)

    def program_ended(self, failure: BaseException | None) -> BaseException | None:
        """Returns what the program is taken to have ended in: Stop, if it failed because its job was stopped."""
        self.session.program_ended()
        if self.session.is_stopping and isinstance(failure, KeyboardInterrupt):
            failure = Stop(self.session.stopper.status)  # it was waiting for a thread that had been stopped
        if self._job:
            return self._job.program_ended(failure)
        if is_failure(failure) and self._children_left(Mark.STOP):
            self.session.outside_ending = Ending.STOPPED
            return Stop(FAULT)
        return failure

    def close(
        self, failure: BaseException | None, is_worth_keeping: Callable[[Session], bool] = lambda _: True
    ) -> int | None:
        """End the recording and give the answer. Returns the exit status, if that calls for one."""
        session = self.session
        if self._job and self._finishes_last:
            self._job.finish_last()
        elif self._launched_attempts():
            session.note_launch(failed_by_itself=is_failure(failure) and not self._children_left(Mark.HALT))
        for refusal in take_refusals(session.folder) if self._answers_for_children else ():
            session.not_hooked(refusal)
        with self._printing, self._answering, self._undo:
            session.close(failure)
        if session.job is None:
            return None
        if not is_worth_keeping(session):
            shutil.rmtree(session.part, ignore_errors=True)
            return None
        return self._job.conclude() if self._job else self._early_status or self._answer()

    def abandon(self, failure: BaseException) -> None:
        """The program could not be loaded, so there is nothing to answer for."""
        with self._answering, self._undo:
            self.session.close(failure)

    def _answer_early(self) -> int:
        """The program is slow to end, and may be killed before it does."""
        session = self.session
        with self._printing:
            if session.is_open:
                session.flush_final(Ending.STOPPED)
                if session.is_launcher and session.has_harm:
                    self._early_status = self._answer()
                elif session.has_harm:
                    warn(f"a NaN or Inf did harm, and the block was stopped. See: opscope why {session.folder}")
        return self._early_status or session.stopper.status

    def _answer(self) -> int | None:
        session = self.session
        launched = descriptions(session.folder, self._launched_attempts()).values()
        is_whole = self._answers_for_children and not session.attempt
        return self._print_verdict(session, None if is_whole else session.attempt, [session.outcome(), *launched])

    def _launched_attempts(self) -> list[int]:
        if self._job or not self._answers_for_children or self.session.attempt:
            return []
        return sorted({attempt for attempt, _, _ in parts_in(self.session.folder)} - {0})

    def _children_left(self, mark: Mark) -> bool:
        return any(is_left(mark.path(self.session.folder, attempt)) for attempt in self._launched_attempts()[-1:])


@functools.cache
def _record_forks() -> None:
    """Registered after the session's own hook, which has by then taken the parent's patches out."""

    def in_child() -> None:
        caller = sys._getframe().f_back
        # These two have more to do first, or will run another program.
        if caller and not str(caller.f_globals.get("__name__")).startswith(("multiprocessing.", "subprocess")):
            startup.begin_if_imported()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)

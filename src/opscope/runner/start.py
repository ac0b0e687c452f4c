"""Arms a new session, and sees it to its end among whatever other processes write to its recording."""

import threading

from opscope.capture.adapters import attach_on_import
from opscope.capture.session import Session, warn
from opscope.capture.stop import Stop
from opscope.recording.layout import Mark, parts_in
from opscope.recording.vocabulary import Ending
from opscope.runner.aftermath import Aftermath
from opscope.runner.job import Job, VerdictPrinter, descriptions, is_failure, met_harm
from opscope.runner.launches import Launches


class Supervisor:
    """A process is alone, or a rank, or starts the ranks. Without `print_verdict`, another gives the answer."""

    def __init__(self, session: Session, print_verdict: VerdictPrinter | None) -> None:
        self._session, self._print_verdict = session, print_verdict
        self._aftermath = Aftermath(session)
        self._job = Job(session, print_verdict, self._aftermath) if "world_size" in session.facts else None
        self._printing = threading.Lock()
        self._early_status: int | None = None
        session.when_stopping.append(lambda: None if self._job else self._aftermath.watch(self._answer_early))
        self._launches = None if self._job else Launches(session, self._become_rank)
        if session.options.breaks:
            from opscope.runner.breakpoints import Breakpoints

            session.observers.append(Breakpoints(session))
        attach_on_import(session)

    def program_ended(self, failure: BaseException | None) -> BaseException | None:
        """Returns what the program is taken to have ended in: Stop, if it failed because its job was stopped."""
        self._session.program_ended()
        if self._job:
            return self._job.program_ended(failure)
        if is_failure(failure) and self._ranks_left(Mark.STOP):
            self._session.outside_ending = Ending.STOPPED
            return Stop(1)
        return failure

    def close(self, failure: BaseException | None) -> int | None:
        """End the recording and give the answer. Returns the exit status, if that calls for one."""
        session = self._session
        if self._launches:
            self._launches.undo.close()
            if self._job:  # what the ranks that it started printed after it had exited would be lost
                self._job.finish_last()
            elif self._launched_attempts():
                session.note_launch(failed_by_itself=is_failure(failure) and not self._ranks_left(Mark.HALT))
        with self._printing:
            session.close(failure)
        return self._job.conclude() if self._job else self._early_status or self._answer()

    def _answer_early(self) -> int:
        """The program is slow to end, and may be killed before it does."""
        session = self._session
        with self._printing:
            if session.is_open:
                session.flush_final(Ending.STOPPED)
                if session.is_launcher and session.has_harm:
                    self._early_status = self._answer()
                elif session.has_harm:
                    warn(f"a NaN or Inf did harm, and the block was stopped. See: opscope why {session.folder}")
        return self._early_status or 1

    def _answer(self) -> int | None:
        session = self._session
        launched = descriptions(session.folder, self._launched_attempts()).values()
        return (
            self._print_verdict(None, session.has_harm or any(map(met_harm, launched))) if self._print_verdict else None
        )

    def _become_rank(self) -> None:
        self._session.has_ranks = True
        self._job = self._job or Job(self._session, self._print_verdict, self._aftermath)

    def _launched_attempts(self) -> range:
        latest = max((attempt for attempt, _, _ in parts_in(self._session.folder)), default=0)
        return range(self._session.attempt + 1, latest + 1)

    def _ranks_left(self, mark: Mark) -> bool:
        return any(mark.path(self._session.folder, attempt).exists() for attempt in self._launched_attempts()[-1:])

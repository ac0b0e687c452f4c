"""Arms a new session, and sees it to its end among whatever other processes write to its recording."""

from opscope.capture.adapters import attach_on_import
from opscope.capture.session import Session, Stop
from opscope.recording.layout import Mark, parts_in
from opscope.recording.vocabulary import Ending
from opscope.runner.job import Job, Speaker, descriptions, is_failure, met_harm
from opscope.runner.launches import Launches


class Supervisor:
    """A process is alone, or a rank of a job, or starts the ranks. Without `speak`, it leaves the answer to another."""

    def __init__(self, session: Session, speak: Speaker | None) -> None:
        self._session, self._speak = session, speak
        self._job = Job(session, speak) if "world_size" in session.facts else None
        self._launches = None if self._job else Launches(session, self._become_rank)
        if session.options.breaks:
            from opscope.runner.breakpoints import Breakpoints

            session.observers.append(Breakpoints(session))
        attach_on_import(session)

    def program_ended(self, failure: BaseException | None) -> BaseException | None:
        """Returns what the program is taken to have ended in: Stop, if it failed because its job was stopped."""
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
        session.close(failure)
        if self._job:
            return self._job.conclude()
        launched = descriptions(session.folder, self._launched_attempts()).values()
        return self._speak(None, session.has_harm or any(map(met_harm, launched))) if self._speak else None

    def _become_rank(self) -> None:
        self._session.has_ranks = True
        self._job = self._job or Job(self._session, self._speak)

    def _launched_attempts(self) -> range:
        latest = max((attempt for attempt, _, _ in parts_in(self._session.folder)), default=0)
        return range(self._session.attempt + 1, latest + 1)

    def _ranks_left(self, mark: Mark) -> bool:
        return any(mark.path(self._session.folder, attempt).exists() for attempt in self._launched_attempts()[-1:])

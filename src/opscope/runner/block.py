"""Records a stretch of a program that is already running, for `opscope.record()` and for a test."""

import atexit
import functools
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

from opscope.capture.claim import claim_folder
from opscope.capture.membership import Membership
from opscope.capture.observers import Callbacks
from opscope.capture.options import Options
from opscope.capture.session import Session
from opscope.capture.sources import known_sources
from opscope.capture.stop import FAULT, Stop
from opscope.recording.layout import RUNS
from opscope.runner.answer import ask_why
from opscope.runner.job import met_harm
from opscope.runner.notebooks import after_each_cell
from opscope.runner.start import awaits_peers, supervise
from opscope.runner.startup import last_failure
from opscope.runner.tracebacks import hide_own_frames


class Block:
    """It begins at once. One that a callback began may never be ended, as a stop passes the callback that would."""

    def __init__(
        self,
        asked: str | os.PathLike[str] | None,
        label: str,
        options: Options,
        caller: FrameType,
        *,
        member: Membership | None = None,
        callbacks: Callbacks | None = None,
        runs: Path = Path(RUNS),
    ) -> None:
        command = sys.argv[:]
        is_shared = functools.partial(awaits_peers, "".join(command[:1]))
        self.folder = claim_folder(
            asked, label, known_sources(command, caller), is_rank=bool(member), is_shared=is_shared, runs=runs
        )
        self.rewritten_graphs: dict[str, Any] = {}
        self.was_cut_short = False  # by the stop, and by no exception of the program's
        outer_calls = [(frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(caller)][1:]

        def new_session() -> Session:
            session = Session(self.folder, options, command, caller, is_launcher=False, outer_calls=outer_calls)
            session.rewritten_graphs = self.rewritten_graphs
            session.observers += [callbacks] if callbacks and any(vars(callbacks).values()) else []
            return session

        self._answer, self._undo = "", ExitStack()
        self._supervisor = supervise(new_session, member, self._keep_answer)
        atexit.register(self._end_at_exit)
        self._undo.callback(atexit.unregister, self._end_at_exit)
        after_each_cell(self._undo, self._end_if_stopped)

    @property
    def session(self) -> Session:
        return self._supervisor.session

    def end(self, error: BaseException | None) -> str:
        """Returns the answer, if there was harm or a certain finding."""
        session = self.session
        self._undo.close()
        if not session.is_open:
            return ""
        failure = self._supervisor.program_ended(error)
        self._supervisor.close(failure)
        hide_own_frames(error)
        was_stopped = session.is_stopping or isinstance(failure, Stop)
        if was_stopped and not self._answer and (session.is_rank or session.has_harm or session.has_ranks):
            what = "the job was stopped, and another rank says why" if session.is_rank else "the program was stopped"
            self._answer = f"{what}. See: opscope why {session.folder}\n"
        self.was_cut_short = was_stopped and (failure is None or isinstance(failure, Stop))
        return self._answer

    def _end_at_exit(self) -> None:
        self._end_aloud(last_failure())

    def _end_if_stopped(self, error: BaseException | None) -> None:
        if self.session.is_stopping:
            self._end_aloud(error)

    def _end_aloud(self, error: BaseException | None) -> None:
        if answer := self.end(error):
            print(f"\n{answer}", end="", file=sys.stderr)  # below any progress bar

    def _keep_answer(self, session: Session, attempt: int | None, processes: list[dict[str, Any]]) -> None:
        has_harm = any(map(met_harm, processes))
        if has_harm or (session.options.checks and session.op_count):
            answer = ask_why(session.folder, attempt, for_terminal=False, session=session)
            self._answer = answer.text if answer.status == FAULT or (has_harm and answer.status) else ""

"""Tells a stopped program that is still at work, as on a checkpoint, from one that waits for what will never come."""

import itertools
import os
import threading
import time
import traceback
from types import FrameType

from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.threads import current_frames
from opscope.formats.owners import owner_of
from opscope.recording.vocabulary import Owner

_QUIET_SECONDS = 4.0
# While the process computes or a daemon is at work, something may yet wake a thread. A wait for a GPU computes too.
_SECONDS_ON_A_LOCK, _SECONDS_IN_A_CALL = 600.0, 120.0
_QUIET_SHARE_OF_A_CORE = 0.05
_SAVING = ("/serialization.py", "/checkpoint/", "/saving/", "/saved_model/")
_WAITS = ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
_POOL = os.path.join("concurrent", "futures", "thread.py")
_RUNNER = os.path.join(OWN_FOLDER, "runner", "")
_COLLECTIVES = "/distributed_c10d.py"


class Standstill:
    """Each look compares the program's threads with the last. Those that are older than the recording do not count."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._older = set(threading.enumerate()) - {session.thread}
        self._places: list[tuple[FrameType, int]] = []  # frames, since an id may come again
        self._since = self._quiet_since = time.monotonic()
        self._processor_time = time.process_time()

    def look(self) -> bool:
        """Whether every thread that the program's end depends on has been blocked for long enough to give it up."""
        now, frames = time.monotonic(), self._frames()
        needed = [frame for thread, frame in frames.items() if not thread.daemon or thread is self._session.thread]
        has_work = self._session.op_count or self._session.check_count or self._session.steps.has_begun
        is_rank = self._session.is_rank
        in_calls = [frame for frame in needed if is_rank and (not has_work or _may_be_in_collective(frame))]
        is_blocked = bool(needed) and all(frame in in_calls or _waits(frame, for_ever=True) for frame in needed)
        places = [(frame, frame.f_lasti) for frame in needed] if is_blocked else []
        if not places or places != self._places:
            self._places, self._since = places, now
        used = time.process_time() - self._processor_time
        may_be_woken = not in_calls and not all(_waits(frame, for_ever=False) for frame in frames.values())
        if self._since == now or may_be_woken or used > _QUIET_SHARE_OF_A_CORE * _QUIET_SECONDS:
            self._quiet_since, self._processor_time = now, time.process_time()
        patience = _SECONDS_IN_A_CALL if in_calls else _SECONDS_ON_A_LOCK
        return now - self._quiet_since > _QUIET_SECONDS or now - self._since > patience

    def begin_again(self) -> None:
        self._places = []

    @property
    def program_waits_on_a_lock(self) -> bool:
        frame = self._frames().get(self._session.thread)
        return frame is not None and _waits(frame, for_ever=True)

    def thread_lines(self) -> dict[str, str]:
        """The line of each thread that the end is waiting for, by what to call the thread."""
        found = {}
        for thread, frame in self._frames().items():
            is_program = thread is self._session.thread
            has_ended = is_program and self._session.stopper.has_program_ended
            stack = (each for each, _ in traceback.walk_stack(frame))
            # What called opscope is no part of the program.
            inner = itertools.takewhile(lambda each: not each.f_code.co_filename.startswith(_RUNNER), stack)
            at = next(filter(self._is_users, inner if has_ended else stack), None if has_ended else frame)
            if at and (is_program or not thread.daemon):
                line = f"{os.path.basename(at.f_code.co_filename)}:{at.f_lineno}"
                found["the program" if is_program else f"its thread {thread.name}"] = line
        return found

    def _frames(self) -> dict[threading.Thread, FrameType]:
        frames = current_frames()
        threads = (thread for thread in threading.enumerate() if thread not in self._older)
        return {thread: frames[thread.ident] for thread in threads if thread.ident in frames}

    def _is_users(self, frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        is_ours = path.startswith((OWN_FOLDER, "<")) or os.path.basename(path) == "opscope"  # which is the command
        return not is_ours and self._session.sources.owner(path, frame.f_globals) == Owner.USER


def _may_be_in_collective(frame: FrameType) -> bool:
    """It is in a call of its framework that is no save. A backward pass or a fetch waits for collectives too."""
    paths = [each.f_code.co_filename.replace(os.sep, "/") for each, _ in traceback.walk_stack(frame)]
    frameworks = [path for path in paths if owner_of(path) == Owner.FRAMEWORK]
    is_in_call = frame.f_code.co_filename.startswith(OWN_FOLDER + "capture") or paths[0] in frameworks
    is_saving = any(part in path for path in frameworks for part in _SAVING)
    return is_in_call and (not is_saving or frameworks[0].endswith(_COLLECTIVES))


def _waits(frame: FrameType, *, for_ever: bool) -> bool:
    """For another thread: on a queue, an event, a future or a join."""
    code = frame.f_code
    if code.co_name == "_worker" and code.co_filename.endswith(_POOL):
        return True
    is_waiting = code.co_filename == threading.__file__ and code.co_name in _WAITS
    return is_waiting and (not for_ever or frame.f_locals.get("timeout") in (None, -1))

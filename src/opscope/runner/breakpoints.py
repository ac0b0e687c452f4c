"""`--break`: pauses the program, and opens the prompt of `opscope inspect` on its recording so far."""

import json
import pdb
import sys
import tempfile
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from opscope.capture.observers import Observer, Seen
from opscope.capture.options import FAULT_BREAK, step_of_break
from opscope.capture.session import Session, warn
from opscope.recording import filters
from opscope.recording.errors import OpscopeError
from opscope.runner.answer import start_opscope


class Breakpoints(Observer):
    """Each filter pauses the program the first time that it passes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._armed = list(session.options.breaks)
        self._until: list[str] = []  # what the last `run` asked for; the next pause forgets it
        self._unknown: set[str] = set()

    def op_ran(self, events: list[Seen]) -> None:
        for name in self._armed + self._until:
            if (step := step_of_break(name)) is not None:
                if events[0].info.step >= step:
                    return self._pause(name, f"step {events[0].info.step} began", None)
            elif name != FAULT_BREAK and (event := self._first_passing(name, events)):
                return self._pause(
                    name, f"{name} passed on {event.info.name} at step {event.info.step}", event.info.name
                )

    def takes_fault(self) -> bool:
        return FAULT_BREAK in self._armed + self._until

    def fault_found(self) -> None:
        self._pause(FAULT_BREAK, f"a NaN or Inf did harm at step {self._session.fault_step}", None)

    def _first_passing(self, name: str, events: list[Seen]) -> Seen | None:
        try:
            passes = filters.tensor_filter(name)
            for event in events:
                if event.is_tensor and passes(event.info, None if name == filters.HAS_INF_OR_NAN else event.value()):
                    return event
        except OpscopeError as error:
            # The program may register it later, but by its first step a misspelling is likelier.
            if self._session.steps.has_begun and name not in self._unknown:
                self._unknown.add(name)
                warn(f"--break: {error}")
        except Exception as error:
            self._disarm(name)
            warn(f"the filter {name} failed, and is no longer a breakpoint: {type(error).__name__}: {error}")
        return None

    def _disarm(self, name: str) -> None:
        self._armed = [other for other in self._armed if other != name]
        self._until = []

    def _pause(self, name: str, reason: str, tensor: str | None) -> None:
        session = self._session
        self._disarm(name)
        session.step_log.write()
        session.writer.flush()
        step = session.steps.current
        question = {"reason": reason, "tensor": tensor, "step": step, "filters": filters.filter_names()}
        while (reply := self._ask(question)).get("action") == "pdb":
            self._enter_pdb()
        if reply.get("action") == "run":
            self._until = [reply["filter"] or f"step={step + reply['times']}"]
        elif reply.get("action") == "exit":
            session.quit("the program was ended at a breakpoint")
        else:
            self._armed = []  # nobody is left to ask

    def _ask(self, question: dict[str, Any]) -> dict[str, Any]:
        sys.stdout.flush()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "paused.json")
            file.write_text(json.dumps(question))
            prompt = start_opscope(["inspect", str(self._session.folder), "--paused", str(file)], stdout=2)
            while prompt.returncode is None:
                try:
                    prompt.wait()
                except KeyboardInterrupt:
                    continue  # meant for the prompt, which shares the terminal
            return dict(json.loads(file.read_text()))

    def _enter_pdb(self) -> None:
        debugger = pdb.Pdb(stdin=_LineReader(), stdout=sys.stderr, nosigint=True, readrc=False)  # type: ignore[arg-type]
        debugger.message("The op is still running, so the frame can be read but not stepped. `c` returns to opscope.")
        debugger.reset()
        debugger.interaction(self._users_frame(), None)

    def _users_frame(self) -> FrameType:
        here = sys._getframe()
        with self._session.lock:
            stack = self._session.stacks.at(here)
        wanted = stack.user_frame or stack.frames[-1]
        return next(frame for frame, _ in traceback.walk_stack(here) if frame.f_code is wanted.code)


class _LineReader:
    """Standard input, with nothing read ahead: the prompt's process and the program read it too."""

    def readline(self) -> str:
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            return stdin.readline().decode(errors="replace")

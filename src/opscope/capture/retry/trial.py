"""One retry in progress: the saved step, what has been edited since, and what stands in the way of an answer."""

import linecache
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, ClassVar

from opscope.capture.failures import absorb, in_one_line
from opscope.capture.observers import Observer
from opscope.capture.retry.edits import Edits, checksums
from opscope.capture.retry.scopes import UserFiles
from opscope.capture.session import Session
from opscope.recording.saved_step import Findings


class Trial(Observer):
    """`end` gives the answer and ends the process. An adapter that finds a trial restores, and saves nothing."""

    active: ClassVar["Trial | None"] = None

    def __init__(
        self, session: Session, part: Path, saved: dict[str, Any], findings: Findings, end: Callable[[], None]
    ) -> None:
        self.session, self.part, self.saved, self.findings = session, part, saved, findings
        self.files = UserFiles(session.sources)
        self.is_rank = False
        self.has_begun = False
        self.ran: set[tuple[str, int]] = set()  # the edited lines that ran within the step
        self.when_ending: list[Callable[[], None]] = []
        self.when_step_ended: Callable[[], None] = lambda: None
        self._end, self._edits = end, dict[str, Edits]()
        session.observers.append(self)
        Trial.active = self

    def frames(self) -> list[FrameType]:
        return self.files.frames(self.session.stacks.launcher)

    def edits_of(self, module: str) -> Edits:
        if module not in self._edits:
            path = self.files.modules().get(module, {}).get("__file__", "")
            old = self.saved["files"].get(module, {"lines": []})
            edits = self._edits[module] = Edits.between(old["lines"], checksums(linecache.getlines(path)))
            path = os.path.abspath(path)
            self.findings.paths.update({os.path.abspath(old["path"]): path} if "path" in old else {})
            self.findings.lines[path] = {str(line): now for line, now in edits.moved.items()}
            self.findings.edited[path] = sorted(edits.edited)
        return self._edits[module]

    def edited_lines(self) -> set[tuple[str, int]]:
        known = [*self.saved["files"].keys() & self.files.modules().keys(), *self._edits]
        return {(module, line) for module in known for line in self.edits_of(module).edited}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            absorb(error)
            self.findings.lacks.append(f"the saved step is damaged, or opscope has a bug ({in_one_line(error)})")
            self.finish()

    def give_up(self, reason: str) -> None:
        self.findings.lacks.append(reason)
        self.finish()

    def finish(self) -> None:
        """As soon as the op or the hook in progress is whole."""
        self.session.tell(self._end)

    def conclude(self) -> Findings:
        findings = self.findings
        for listener in self.when_ending:
            listener()
        edited = self.edited_lines()
        findings.doubts += self.saved["doubts"] if self.has_begun else ["the program ended before it came to that step"]
        findings.edit_ran = bool(self.ran)
        findings.has_new_settings |= bool(edited - self.ran)
        findings.has_changed = bool(edited) or findings.has_new_settings or findings.has_new_values
        return findings

    def step_ended(self, step: int) -> None:
        self.when_step_ended()

    def takes_fault(self) -> bool:
        return True

    def fault_found(self) -> None:
        self._end()

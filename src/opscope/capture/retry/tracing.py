"""Follows the user's lines through a retried step: where it begins, whether an edit runs, and what it reads."""

import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from opscope.capture.retry.inventory import Slot
from opscope.capture.retry.scopes import module_of, scope_of
from opscope.capture.retry.statements import Statement, loop_around, statements_in, targets_of
from opscope.capture.retry.suspects import Suspects, slot_of
from opscope.capture.retry.trees import Json, spelt
from opscope.capture.retry.trial import Trial
from opscope.recording.phrases import place

# What trainers and process groups work out when asked, so that no variable shows it.
_CLOCKS, _RANKS = {"global_step", "current_epoch"}, {"get_rank", "get_world_size"}


@dataclass
class Stretch:
    """What a run of lines did."""

    has_edit: bool = False
    stale: list[str] = field(default_factory=list)  # each read of a value that could not be put back
    new_settings: list[str] = field(default_factory=list)
    assigned: set[Slot] = field(default_factory=set)
    given: set[Slot] = field(default_factory=set)  # variables that were read before they were assigned
    advanced: set[Slot] = field(default_factory=set)  # those that a line then changed, which was not edited


class Lines:
    """`at_top` is called where the saved step begins, with the names that the loop or the caller has just bound."""

    def __init__(self, trial: Trial, stale: Suspects, new: Suspects, at_top: Callable[[set[str]], None]) -> None:
        self.stretch: Stretch | None = None  # lines count only while there is one
        self.has_top = False  # today's program has that place
        self.edit_ran: Callable[[], None] = lambda: None
        self._trial, self._stale, self._new, self._at_top = trial, stale, new, at_top
        self._top: Json = trial.saved["top"] or {}
        self._files: dict[str, dict[int, Statement]] = {}
        self._loop: tuple[int, set[str]] | None = None
        self._running: dict[FrameType, Statement] = {}
        self._is_on = False

    def start(self) -> None:
        if not self._is_on:
            self._is_on = True
            sys.settrace(self._called)
            for frame in self._trial.frames():
                frame.f_trace = self._traced

    def _called(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return self._traced if self._trial.files[frame.f_code.co_filename] else None

    def _traced(self, frame: FrameType, event: str, _argument: Any) -> Any:
        with self._trial.guarded():
            if event in ("line", "return"):
                self._moved(frame, self._statement_at(frame) if event == "line" else None)
        return self._traced

    def _statement_at(self, frame: FrameType) -> Statement | None:
        path = frame.f_code.co_filename
        if path not in self._files:
            self._files[path] = statements_in("".join(linecache.getlines(path)))
        return self._files[path].get(frame.f_lineno)

    def _moved(self, frame: FrameType, statement: Statement | None) -> None:
        last = self._running.pop(frame, None)
        if statement:
            self._running[frame] = statement
        if statement is last:
            return
        if last and self.stretch and not self._only_counts(frame, last):
            for path in last.writes:
                self._stale.clear(frame, path)
                self._new.clear(frame, path)
        if statement and not self._is_head(frame, statement, last) and self.stretch:
            self._note(frame, statement, self.stretch)

    def _is_head(self, frame: FrameType, statement: Statement, last: Statement | None) -> bool:
        """Of the training loop, whose fetching is no part of the step. Reports the top."""
        if self._top.get("scope") != scope_of(frame):
            return False
        if "line" not in self._top:
            self.has_top = True
            if last is None:
                self._at_top(set(frame.f_code.co_varnames[: frame.f_code.co_argcount]))
            return False
        if self._loop is None:
            line = self._trial.edits_of(module_of(frame)).moved.get(self._top["line"], 0)
            loop = loop_around("".join(linecache.getlines(frame.f_code.co_filename)), [line])
            self._loop, self.has_top = (loop.lineno, targets_of(loop)) if loop else (0, set()), loop is not None
            self._end = (loop and loop.end_lineno) or 0
        head, names = self._loop
        if last and last.lines.start == head and head < statement.lines.start <= self._end:
            self._at_top(names)
        return statement.lines.start == head

    def _only_counts(self, frame: FrameType, statement: Statement) -> bool:
        """It works one stale attribute out from others, as a running mean does. That matters where it is read."""
        targets = [*statement.writes, *statement.updates]
        is_between = statement.is_plain and targets and all(own[1:] and self._stale.has(frame, own) for own in targets)
        return bool(is_between) and any(self._stale.is_read(frame, read) for read in statement.reads)

    def _note(self, frame: FrameType, statement: Statement, stretch: Stretch) -> None:
        edited = self._trial.edits_of(module_of(frame)).edited.intersection(statement.lines)
        if edited:
            stretch.has_edit = True
            self._trial.ran.update((module_of(frame), line) for line in edited)
            self.edit_ran()
        for read in () if self._only_counts(frame, statement) else statement.reads:
            is_clock = not _CLOCKS.isdisjoint(read.path[1:]) and self._trial.saved["step"] > 0
            is_new = self._new.is_read(frame, read)
            is_rank = self._trial.is_rank and (is_new or read.method in _RANKS)
            if is_clock or is_rank or self._stale.is_read(frame, read):
                where = place(frame.f_code.co_filename, statement.lines.start)
                stretch.stale.append(f"the step reads {spelt(read.path)} at {where}, which could not be put back")
            elif is_new:
                stretch.new_settings.append(spelt(read.path))
        read_paths = [*(read.path for read in statement.reads), *statement.updates]
        stretch.given |= {slot_of(frame, str(path[0])) for path in read_paths} - stretch.assigned
        written = {slot_of(frame, str(path[0])) for path in (*statement.writes, *statement.updates)}
        stretch.advanced |= set() if edited else written & stretch.given
        stretch.assigned |= written

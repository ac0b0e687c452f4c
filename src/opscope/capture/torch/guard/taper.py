"""Adds entries to the tape."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.capture.failures import absorb, in_one_line
from opscope.capture.moment import Clock
from opscope.capture.session import Session
from opscope.capture.torch import draws, private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.guard.entries import Action, Entry
from opscope.capture.torch.guard.stretches import Stretches
from opscope.capture.torch.guard.tape import Tape
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.ranges import ends_of

_LONGEST_WAIT = 1.0  # seconds. An entry of another thread may be waiting for this one


class _Thread(threading.local):
    nested: list[Entry] | None = None  # the entries of the custom function or hook that it is in
    nested_on: Tape | None = None  # the tape that those belong to
    is_updating = False  # it is in an update that runs untaped
    stretches: Stretches | None = None  # it is in a large update that is taped

    def __init__(self) -> None:
        self.ident = threading.get_ident()


class Open(NamedTuple):
    """An entry whose action is running."""

    tape: Tape
    into: list[Entry]
    entry: Entry

    def add(self, *entries: Entry) -> None:
        """It has not run to its end, and these stand for it."""
        self.into.extend(entries)
        self.tape.running.discard(self.entry)


class Taper:
    """`is_due` asks for a poll before the next entry."""

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "is_due", "is_resting", "tape")

    def __init__(self, session: Session, locator: Locator, backups: Backups, clock: Clock) -> None:
        self.tape = Tape(0, backups)
        self.thread, self.own = locator.thread, _Thread()
        locator.delegation.share(self.own, "nested", "nested_on")
        self.is_due = False
        self.clock = clock
        self.is_resting = False  # a CUDA graph is being captured, or the fault was found and the program goes on
        self._session, self._stack_at = session, locator.program_stack
        self.describe, self._could_have_made = locator.describe, locator.could_have_made

    @property
    def is_on(self) -> bool:
        return self._session.is_in_window and not self.is_resting

    def mark(self, action: Action, args: Sequence[Any], kwargs: dict[str, Any]) -> Open | None:
        """Tapes a use of tensors that is no op. It makes no check, so the caller may hold the session's lock."""
        try:
            if opened := self.arrive(action, sys._getframe(1), None):
                with private.no_torch_function():
                    self.given(opened, args, kwargs)
                    self.close(opened, None)
        except Exception as error:
            return self.failed(error)  # type: ignore[func-returns-value]
        return opened

    def arrive(self, action: Action, frame: FrameType | None, poll: Callable[[], None] | None) -> Open | None:
        """The program is about to do `action`. None if that is not to be taped. `poll` may begin a new tape."""
        session, steps, nested = self._session, self._session.steps, self.own.nested
        with session.lock:
            stack, node = self._stack_at(frame), private.current_node()
            if node is None:
                steps.visit(stack)
        if self.is_due and poll and nested is None and node is None and not self.is_resting:
            poll()
        if self.is_resting or not session.is_in_window:
            return None
        tape = self.tape
        entry = Entry(
            action,
            stack,
            self.thread.scope,
            self.clock.now(),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            len(tape.entries),
            threading.get_ident(),
            private.next_node_number(),
        )
        tape.running.add(entry)
        if nested is not None and self.own.nested_on is not tape:  # another thread has ended that one
            nested = None
        if node is not None and nested is None:
            entry.forward = self._maker_of(node) or entry
        return tuple.__new__(Open, (tape, tape.entries if nested is None else nested, entry))

    def _maker_of(self, node: Any) -> Entry | None:
        with self._session.lock:
            makers = list(self.tape.makers_of(private.node_number(node)))
        return max(makers, key=lambda own: (self._could_have_made(own.thread, node), own.position), default=None)

    def given(self, opened: Open, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> None:
        tape, into, entry = opened
        with self._session.lock:
            tape.given(args, kwargs or {}, into, entry)

    def close(self, opened: Open, result: Any) -> None:
        tape, into, entry = opened
        with self._session.lock:
            entry.results = tape.produced(result, entry)
            into.append(entry)
            tape.running.discard(entry)
            if tape.is_count_due:
                self.count(tape)

    def count(self, tape: Tape) -> None:
        with self._session.lock:
            tape.count_own_bytes()
            self.is_due |= tape.cannot_wait

    def halt_other_threads(self) -> None:
        """Lets their entries end. Each then polls before its next, which waits for the check in progress."""
        self.is_due, deadline = True, time.monotonic() + _LONGEST_WAIT
        while self.tape.is_running and time.monotonic() < deadline:
            time.sleep(_LONGEST_WAIT / 1000)
        self.tape.running.clear()

    def failed(self, error: Exception) -> None:
        """A failure of ours. The checks go on, but no replay of this tape can be trusted."""
        self.tape.flaw = self.tape.flaw or f"the step could not be taped ({in_one_line(error)})"
        absorb(error)

    def refused(self, opened: Open, arguments: list[Any]) -> None:
        """The action raised. If that ends the program, a non-finite argument may be the reason."""
        tape, _, entry = opened
        entry.may_fail = True
        # Not the tensors themselves: a program that ran out of memory needs its graph freed before it tries again.
        with suppress(RuntimeError), private.unobserved():
            given = [value for value in arguments if isinstance(value, Tensor) and private.is_ordinary(value)]
            tape.refusal = entry, ends_of(given)


def note_draws(opened: Open, arguments: Iterable[Any]) -> None:
    opened.entry.draws = draws.before(arguments)

"""Counts the passes of the user's loop, from where in the program its ops run.

A step is anchored at its backward pass, or else at its call of the root module. The next one begins when the program
is found at a place before the anchor, which means that a loop has gone round, or when it calls a model again after
leaving that loop.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import NamedTuple

from opscope.capture.control_flow import control_flow
from opscope.capture.stacks import Frame, Stack

# With more backward passes than this in one step, an inner loop is the real training loop.
_MOST_BACKWARDS = 16
_BACKWARD_CALLS = ("backward", "gradient")


class _Loop(NamedTuple):
    callers: tuple[Frame, ...]
    code: CodeType
    ranks: range
    calls_backward: bool

    def holds(self, stack: Stack) -> bool:
        depth = len(self.callers)
        if len(stack.frames) <= depth or stack.frames[:depth] != self.callers:
            return False
        return stack.frames[depth].code is self.code and _rank(stack.frames[depth]) in self.ranks


class _Anchor(NamedTuple):
    stack: Stack
    loop: _Loop | None
    thread: threading.Thread
    is_backward: bool


@functools.lru_cache(maxsize=512)
def _loops(code: CodeType) -> list[tuple[range, bool]]:
    """The ranks of each loop, innermost first, and whether it has a call of `backward` in it."""
    flow = control_flow(code)
    return [(ranks, not flow.names_in(ranks).isdisjoint(_BACKWARD_CALLS)) for ranks in flow.loops]


@functools.lru_cache(maxsize=4096)
def _rank(frame: Frame) -> int:
    return control_flow(frame.code).rank_at(frame.offset)


class Steps:
    """The loops around `outer_calls`, from which the recording was begun, lie outside it and do not count."""

    # The native tap reads these where they lie.
    __slots__ = ("__dict__", "anchor", "backward_passes", "current", "has_begun", "name_epoch")

    def __init__(self, outer_calls: Sequence[tuple[CodeType, int]], on_step: Callable[[], None]) -> None:
        self.current = 0
        self.has_begun = False  # setting up is over: a model was called or differentiated
        self.backward_passes = 0
        self.anchor: _Anchor | None = None
        self.held = False  # within one update, as when L-BFGS calls its closure again
        self.name_epoch = 0  # op names are numbered afresh in each epoch
        # A thread that another waits for, such as a strategy's first replica, counts as that one.
        self.acts_for: weakref.WeakKeyDictionary[threading.Thread, threading.Thread] = weakref.WeakKeyDictionary()
        self._outer_calls, self._on_step = outer_calls, on_step
        self._by_hand = False
        self._is_empty = True
        self._backwards = 0
        self._training_loops: list[_Loop] = []  # innermost first
        self._calls: set[Stack] = set()
        self._models_called: set[int] = set()
        self._goes_round: dict[tuple[Stack, Stack], bool] = {}
        self._loops: dict[Stack, list[_Loop]] = {}

    @property
    def count(self) -> int:
        """Steps so far. What merely follows the last pass is no step."""
        return self.current + (not self._is_empty or not self.current)

    @property
    def has_trained(self) -> bool:
        return self.backward_passes > 0

    @property
    def is_in_inner_loop(self) -> bool:
        """Whether the latest backward pass was in a loop within another."""
        return len(self._training_loops) > 1

    @property
    def loop_code(self) -> CodeType | None:
        """Of the function that holds the loop whose passes are counted."""
        loop = next(iter(self._training_loops), self.anchor.loop if self.anchor else None)
        return loop.code if loop else None

    def is_in_training_loop(self, stack: Stack) -> bool:
        """And in no loop within that one."""
        loops = self._loops_around(stack)[:1]
        return bool(loops) and (loops[0].calls_backward or loops == self._training_loops[:1])

    def end_by_hand(self) -> None:
        self._by_hand = self.has_begun = True
        self._advance()

    def run_began(self) -> None:
        """A call that is a step by itself, wherever the program makes it."""
        if not self._by_hand and not self._is_empty:
            self._advance()
        self.has_begun, self._is_empty = True, False

    def pass_ended(self) -> None:
        """A loop inside compiled code went round, while the program itself stays where it is."""
        if not self._by_hand:
            anchor = self.anchor
            self._advance()
            self.anchor, self._is_empty = anchor, False
            self.backward_passes += 1

    def visit(self, stack: Stack) -> bool:
        """The program is at `stack`, outside any backward pass. Returns whether that lies beyond the anchor."""
        if (anchor := self.anchor) is None:
            return False
        goes_round = self._goes_round.get((anchor.stack, stack))
        if goes_round is None:
            goes_round = self._goes_round[anchor.stack, stack] = _precedes(stack, anchor.stack)
        if goes_round and not self.held and anchor.thread is self._thread():
            self._advance()
        return not goes_round

    def model_called(self, stack: Stack, model: int, *, expects_backward: bool, will_train: bool) -> None:
        """`will_train` says that the program has made an optimizer, and has yet to use it."""
        if not self._is_counting(thread := self._thread()):
            return
        self._arrive(stack)
        loop = next(iter(self._loops_around(stack)), None)
        is_training_pass = loop is not None and (loop.calls_backward or [loop] == self._training_loops[:1])
        # Validation, a rollout or a sanity check must not shift the numbers of the training steps around it.
        is_aside = will_train or any(outer.holds(stack) for outer in self._training_loops)
        if (anchor := self.anchor) and (expects_backward or not is_aside):
            if anchor.loop is not None:
                if not anchor.loop.holds(stack):
                    self._advance()
            elif expects_backward and not anchor.is_backward:
                self.anchor = None  # that was a single trial call, and counts as setting up
                self.name_epoch += 1
            elif anchor.is_backward or model in self._models_called:
                self._advance()
        if stack in self._calls and not expects_backward:
            self.name_epoch += 1  # or each batch of a validation would get names of its own
        self._models_called.add(model)
        self._calls.add(stack)
        self.has_begun, self._is_empty = True, False
        # A pass is anchored here too, in case it skips its backward.
        if (is_training_pass or not (expects_backward or is_aside)) and not (self.anchor and self.anchor.loop):
            self.anchor = _Anchor(stack, loop, thread, False)

    def backward_began(self, stack: Stack) -> None:
        self.backward_passes += 1
        thread = self._thread()
        if self.anchor and not self.anchor.is_backward and self.anchor.thread is not thread:
            self.anchor = None
        if not self._is_counting(thread):
            return
        self._arrive(stack)
        self.has_begun, self._is_empty = True, False
        anchor = self.anchor
        self._backwards += 1
        belongs = anchor is not None and anchor.is_backward and anchor.loop is not None and anchor.loop.holds(stack)
        if not belongs or self._backwards > _MOST_BACKWARDS:
            self._training_loops = self._loops_around(stack)
            self.anchor = _Anchor(stack, next(iter(self._training_loops), None), thread, True)

    def training_call_began(self, stack: Stack) -> None:
        """One call holds a whole pass. Outside the loop of the last one, it begins a step."""
        anchor = self.anchor
        is_elsewhere = anchor and anchor.is_backward and not (anchor.loop and anchor.loop.holds(stack))
        if is_elsewhere and self._is_counting(self._thread()):
            self._advance()
        self.backward_began(stack)

    def _thread(self) -> threading.Thread:
        thread = threading.current_thread()
        return self.acts_for.get(thread, thread)

    def _is_counting(self, thread: threading.Thread) -> bool:
        if self._by_hand:
            self._is_empty = False
            return False
        if self.anchor is None:
            return True
        if self.anchor.thread is not thread and not self.anchor.thread.is_alive():
            self._advance()
            return True
        return not self.held and self.anchor.thread is thread

    def _arrive(self, stack: Stack) -> None:
        if self.anchor and self.anchor.stack is stack:
            self._advance()
        else:
            self.visit(stack)

    def _loops_around(self, stack: Stack) -> list[_Loop]:
        """Innermost first."""
        if stack not in self._loops:
            self._loops[stack] = [
                _Loop(stack.frames[:depth], frame.code, ranks, calls_backward)
                for depth, frame in reversed(list(enumerate(stack.frames)))
                for ranks, calls_backward in _loops(frame.code)
                if _rank(frame) in ranks and not self._is_outer(frame.code, ranks)
            ]
        return self._loops[stack]

    def _is_outer(self, code: CodeType, loop: range) -> bool:
        return any(outer is code and control_flow(code).rank_at(offset) in loop for outer, offset in self._outer_calls)

    def _advance(self) -> None:
        self.current += 1
        self.name_epoch += 1
        self.anchor, self._is_empty = None, True
        self._models_called.clear()
        self._calls.clear()
        self._backwards = 0
        self._on_step()


def _precedes(stack: Stack, anchor: Stack) -> bool:
    for frame, anchor_frame in zip(stack.frames, anchor.frames, strict=False):
        if frame is not anchor_frame:
            return frame.code is anchor_frame.code and _rank(frame) < _rank(anchor_frame)
    return False

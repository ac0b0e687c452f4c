"""The dispatch mode that tapes single ops, and steps aside for what is taped whole. It seldom waits for a device."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from opscope.capture.rules import reactions
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch import devices, draws, private
from opscope.capture.torch.exactness import run_as_without_mode
from opscope.capture.torch.guard.checks import Checks
from opscope.capture.torch.guard.entries import Action, Entry, Taped
from opscope.capture.torch.guard.tape import Probe, Tape
from opscope.capture.torch.guard.taper import Open, Taper
from opscope.capture.torch.ops import ASSERTED_INDEXING, Op, operands, tensors_in
from opscope.capture.torch.ranges import ends_of, ranges
from opscope.capture.torch.taps import NativeTap, Tap
from opscope.capture.torch.values import NATIVE_FLOATS, elements_of
from opscope.recording.vocabulary import Harm, Kind

_NO_KWARGS: dict[str, Any] = {}
_JUST_TENSOR = (Tensor,)


class TapingMode(private.DispatchMode):
    """Whatever goes wrong in taping an op, the op itself runs exactly once and its result is returned."""

    def __init__(
        self, session: Session, taper: Taper, checks: Checks, poll: Callable[[], None], extension: Any
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session, self._taper, self._checks, self._poll = session, taper, checks, poll
        self.tap = NativeTap(self, extension) if extension else Tap(self)
        self._known: dict[int, Taped] = {}
        private.hide_from_compiler(self.__torch_dispatch__.__code__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # so torch.compile goes on compiling

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None, run: Callable[[], Any] | None = None
    ) -> Any:
        """The native tap gives the means to `run` the op."""
        kwargs = kwargs or _NO_KWARGS
        session, taper = self._session, self._taper
        if not session.is_open or (private.mode_count() and private.is_tracing()):
            return run() if run else func(*args, **kwargs)
        if types and types != _JUST_TENSOR:
            if any(map(private.is_wrapper_subclass, types)):
                return NotImplemented  # the subclass runs it as ops on plain tensors, which come back here
            if private.FAKE_TENSOR in types:
                return run() if run else func(*args, **kwargs)
        action = opened = parts = None
        try:
            action = self.action_of(func)
            if (stretches := taper.own.stretches) and taper.is_on and taper.own.nested is None:
                parts = stretches.make_room(taper.tape, action.op, args, kwargs)
            is_taped = action.op.is_recorded and not parts
            if is_taped and (opened := taper.arrive(action, sys._getframe().f_back, self._poll)):
                taper.given(opened, args, kwargs)
                if opened.tape.blank and action.op.kind is not Kind.VIEW:
                    self._will_read(opened, action.op, args, kwargs)
                if not action.is_simple:
                    self.prepare(opened, action, args, kwargs)
        except Exception as error:
            opened = taper.failed(error)  # type: ignore[func-returns-value]
        if session.needs_attention:
            session.run_pending()
        if action is None:
            return run() if run else func(*args, **kwargs)
        if parts:
            for part in parts:
                self.__torch_dispatch__(func, types, part, kwargs)
            return None
        try:
            result = run() if run else run_as_without_mode(action.op, args, kwargs)
        except Exception:
            if opened:
                opened.add(opened.entry)
                taper.refused(opened, [*args, *kwargs.values()])
            raise
        try:
            if opened:
                taper.close(opened, None if action.op.is_collective else result)
            if opened and not action.is_simple:
                self.conclude(opened, action.op, args, result)
        except Exception as error:
            taper.failed(error)
        return result

    def arrive(self, action: Action, frame: FrameType) -> Open | None:
        return self._taper.arrive(action, frame, self._poll)

    def run_whole(
        self,
        action: Action,
        frame: FrameType | None,
        arguments: tuple[Any, dict[str, Any]],
        prepare: Callable[[Open], None],
        run: Callable[[], Any],
    ) -> Any:
        """Runs something at full speed, as one entry. `prepare` adds what a replay needs besides the arguments."""
        taper = self._taper
        if taper.thread.is_hidden or not self.tap.is_on_top():
            return run()
        taper.thread.is_hidden, opened = True, None
        try:
            self.tap.turn_off()  # first in the block, since a signal's handler may raise after any call
            try:
                if opened := taper.arrive(action, frame, self._poll):
                    with self._session.lock, private.no_torch_function():
                        taper.given(opened, *arguments)
                        if opened.tape.blank:
                            given = tensors_in([arguments[0], *arguments[1].values()])
                            opened.tape.will_read(given, opened.into, opened.entry)
                        prepare(opened)
            except Exception as error:
                opened = taper.failed(error)  # type: ignore[func-returns-value]
            self._session.run_pending()
            try:
                result = run()
            except Exception:
                if opened:
                    opened.add(opened.entry)
                    taper.refused(opened, [*arguments[0], *arguments[1].values()])
                raise
            try:
                if opened:
                    opened.entry.nodes = private.next_node_number()
                    with private.no_torch_function():
                        taper.close(opened, result)
            except Exception as error:
                taper.failed(error)
            return result
        finally:
            taper.thread.is_hidden = False
            self.tap.turn_on()

    @contextmanager
    def within(self, tape: Tape, entries: list[Entry]) -> Iterator[None]:
        """Tapes into `entries`, even where the autograd engine has called back with the mode off."""
        taper = self._taper
        before, was_on = (taper.own.nested, taper.own.nested_on, taper.thread.is_hidden), self.tap.is_on()
        taper.own.nested, taper.own.nested_on, taper.thread.is_hidden = entries, tape, False
        if not was_on:
            self.tap.turn_on()
        try:
            yield
        finally:
            taper.own.nested, taper.own.nested_on, taper.thread.is_hidden = before
            if not was_on:
                self.tap.step_aside()

    def action_of(self, func: Any) -> Taped:
        return self._known.get(id(func)) or self._learn(func)

    def _learn(self, func: Any) -> Taped:
        op = self._taper.describe(func)
        writes = op.updates or op.overwrites or op.writes
        is_special = op.traits.chooses or op.traits.picks or op.is_collective or op.asserted > 0
        is_special |= op.indexing in ASSERTED_INDEXING or op.kind in (Kind.INPUT, Kind.READ, Kind.EMPTY)
        is_special |= op.traits.is_test or op.traits.is_comparison or op.traits.masks
        return self._known.setdefault(id(func), Taped(op, not (op.may_draw or writes or is_special)))

    def _will_read(self, opened: Open, op: Op, args: Any, kwargs: dict[str, Any]) -> None:
        read, written = operands(op, args, kwargs)
        is_read_too = not (op.overwrites or op.reshapes or op.is_collective)
        with self._session.lock:
            opened.tape.will_read(read + written if is_read_too else read, opened.into, opened.entry)

    def prepare(self, opened: Open, action: Taped, args: Any, kwargs: dict[str, Any]) -> None:
        (tape, into, entry), op = opened, action.op
        if op.may_draw:
            entry.draws = draws.before([*args, *kwargs.values()])
        read, written = operands(op, args, kwargs)
        with self._session.lock:
            for tensor in written:
                tape.will_write(tensor, entry)
        if op.traits.masks and tape.has_loose_gradients:  # no optimizer will show what the program made of them
            tape.probes.append(Probe(Harm.ERROR, entry, ends_of(read)))
        elif op.base == "amp_update_scale":
            tape.probes.append(Probe(Harm.SCALER, entry, [args[0].clone(), args[2].clone()]))
        elif op.traits.chooses or op.traits.picks:
            found = (elements_of(tensor) for tensor in read if tensor.dtype in NATIVE_FLOATS)
            if peaks := [values.amax() for values in found if values is not None and values.numel()]:
                tape.probes.append(Probe(Harm.CHOICE, entry, peaks))
        if op.indexing:
            self._checks.lookups.begins(op, (entry.stack, entry.scope), args, entry.moment.step)
        if op.asserted and read and into is tape.entries:
            self._check_before_assertion(opened, op, read[: op.asserted])

    def _check_before_assertion(self, opened: Open, op: Op, checked: list[Tensor]) -> None:
        """It waits for the device, since after a failed assertion there would be none to check or to replay on."""
        (tape, _, entry), may_assert = opened, devices.may_assert(checked[0])
        if not (may_assert or op.traits.chooses):
            return
        (found,) = ranges([checked])
        if found.has_nan or (found.is_bad and may_assert and op.refuses_infinity):
            if not (op.traits.chooses and found.has_nan):
                tape.probes.append(Probe(Harm.ERROR, entry, ends_of(checked)))
            entry.may_fail = True
            opened.add(entry)
            self._checks.check(ends_tape=False)

    def conclude(self, opened: Open, op: Op, args: Any, result: Any) -> None:
        tape, _, entry = opened
        if op.is_collective:
            for tensor in tensors_in([*args, result]):
                tape.exchanged(tensor)
        elif op.traits.is_test or op.traits.is_comparison:
            if _is_test(op, args) and (args[0].numel() == 1 or _is_acted_on(entry.stack)):
                tape.probes.append(Probe(Harm.ERROR, entry, ends_of([args[0]])))
        elif op.kind is Kind.EMPTY and not op.updates:
            tape.allocated(result)
        elif op.kind is Kind.INPUT:
            tape.entered(result, entry)
        elif op.kind is Kind.READ and isinstance(result, float | complex) and not math.isfinite(abs(result)):
            tape.probes.append(Probe(Harm.READ_OUT, entry, [args[0].clone()]))


def _is_test(op: Op, args: Any) -> bool:
    """`isfinite` arrives as `x == x` and `abs(x) != inf`."""
    if not (isinstance(args[0], Tensor) and args[0].dtype in NATIVE_FLOATS):
        return False
    return op.traits.is_test or args[1] is args[0] or (isinstance(args[1], float) and math.isinf(args[1]))


def _is_acted_on(stack: Stack) -> bool:
    """Else it only makes a mask, which needs no replay."""
    test = reactions.of_test(stack)
    return test is not None and test.reaction is not reactions.Reaction.MASKS

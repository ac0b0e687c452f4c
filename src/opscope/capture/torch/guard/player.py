"""Runs a tape's entries again, on shadows."""

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.moment import Scaling
from opscope.capture.sites import Place, Site
from opscope.capture.torch import devices, draws, private
from opscope.capture.torch.backward import traced_backward
from opscope.capture.torch.compiled.interpreter import Caller, Interpreter, autocast
from opscope.capture.torch.compiled.steering import Steered
from opscope.capture.torch.compiled.twins import can_have_twin
from opscope.capture.torch.guard import layers
from opscope.capture.torch.guard.entries import (
    Backward,
    Callback,
    Custom,
    Entry,
    Feeding,
    GraphCall,
    Layers,
    Refill,
    Slot,
    Taped,
    Updating,
)
from opscope.capture.torch.guard.histories import Doubts, forget, give
from opscope.capture.torch.guard.shadows import Shadows, Unreplayable, unrecorded
from opscope.capture.torch.guard.tape import Tape
from opscope.capture.torch.guard.tracer import Tracer, as_program
from opscope.capture.torch.locator import Scope
from opscope.capture.torch.ops import Op, tensors_in
from opscope.capture.torch.ranges import Range, ranges
from opscope.capture.torch.storages import Layout, flat
from opscope.capture.torch.taints import StorageTaint
from opscope.capture.torch.updates import UPDATE
from opscope.capture.torch.values import holds_floats
from opscope.recording.vocabulary import Kind, Phase


class Player:
    """`given` fills with the ranges of the `watched` entries' arguments, and `played` with the entries that ended.

    Each is noted with whether the replay was still exact. It is not once it has left out other ranks or a part of a
    backward pass, or has drawn random numbers in the place of a compiled kernel, which draws others. In one that
    `is_steered`, the ops of a compiled graph are given the values that they have when compiled.
    """

    def __init__(self, tracer: Tracer, tape: Tape, doubts: Doubts, watched: set[Entry], is_steered: bool) -> None:
        self.steered: list[Steered] | None = [] if is_steered else None
        self.shadows = Shadows(tape, doubts, self._shadow_made, self._hook)
        self.given: dict[Entry, tuple[list[Range], bool]] = {}
        self.played: dict[Entry, bool] = {}
        self.is_exact, self.has_finished = True, False
        self._tracer, self._tape, self._watched = tracer, tape, watched
        self._places: dict[Entry, Place] = {}
        self._sent: list[Flow] = []
        self._calls_made: set[Callback] = set()

    def play_all(self, entries: list[Entry]) -> None:
        steps, name_epoch = self._tracer.session.steps, None
        earliest_left = itertools.accumulate((entry.position for entry in entries[:0:-1]), min, initial=sys.maxsize)
        for entry, position in zip(entries, reversed(list(earliest_left)), strict=False):
            steps.name_epoch += entry.moment.name_epoch != name_epoch
            name_epoch = entry.moment.name_epoch
            self._play(entry)
            self.shadows.release(position)
            if place := self._tracer.locator.last_place:
                self._places[entry] = place
        self.has_finished = True

    def _behind(self, forward: Entry) -> Site | Scope:
        if (place := self._places.get(forward)) and place.sites:
            return next(reversed(place.sites.values()))
        return self._tracer.locator.scope("backward/grad", None, Phase.BACKWARD)

    def _play(self, entry: Entry) -> None:
        shadows = self.shadows
        args, kwargs = (
            shadows.decode(list(entry.args)),
            {name: shadows.decode(use) for name, use in (entry.kwargs or {}).items()},
        )
        if entry in self._watched:
            with unrecorded():
                tensors = filter(holds_floats, tensors_in(args[:1] if isinstance(entry.action, Backward) else args))
                self.given[entry] = ranges([[tensor] for tensor in tensors]), self.is_exact
        self._tracer.recorder.tracker.state.changed()
        try:
            with self._circumstances(entry):
                shadows.bind(entry.results, self._act(entry, args, kwargs))
                self.is_exact = self.is_exact and not self._may_have_differed(entry)
            self.played[entry] = self.is_exact
        except (RuntimeError, ValueError, IndexError, TypeError):
            if not entry.may_fail:
                raise

    def _may_have_differed(self, entry: Entry) -> bool:
        match action := entry.action:
            case Backward():
                return self.shadows.has_lost_graph or is_distributed()
            case GraphCall():
                return draws.have_moved(entry.draws)
        return isinstance(action, Taped) and action.op.is_collective

    @contextmanager
    def _circumstances(self, entry: Entry) -> Iterator[None]:
        locator, clock = self._tracer.locator, self._tracer.recorder.tracker.clock
        thread = locator.thread
        outer = locator.taped, thread.scope, thread.is_hidden
        locator.taped, thread.scope, thread.is_hidden = entry.stack, entry.scope, True
        locator.behind = self._behind(entry.forward) if entry.forward else None
        try:
            with ExitStack() as settings:
                settings.enter_context(clock.turned_back())
                present = clock.now()  # which, within a backward pass, knows whether that is scaled
                scaling = entry.moment.scaling if present.scaling is Scaling.NONE else present.scaling
                clock.turn_to(entry.moment._replace(name_epoch=present.name_epoch, scaling=scaling))
                if entry.is_inference != torch.is_inference_mode_enabled():
                    settings.enter_context(torch.inference_mode(entry.is_inference))
                settings.enter_context(torch.set_grad_enabled(entry.has_grad))
                settings.enter_context(draws.repeated(entry.draws))
                yield
        finally:
            locator.taped, thread.scope, thread.is_hidden = outer

    def _act(self, entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
        match action := entry.action:
            case Taped():
                return self._op(entry, action.op, args, kwargs)
            case Layers():
                module = layers.rebuilt(action, action.root, self.shadows, self._in_scope)
                with autocast(action.autocasts):
                    return as_program(getattr(module, private.MODULE_CALL[1]), *args, **kwargs)
            case GraphCall():
                return self._graph(action, args)
            case Custom():
                return _CustomShadow.apply(self, action, *args)  # type: ignore[no-untyped-call]
            case Backward():
                return self._backward(action, args, kwargs)
            case Refill():
                return self._refill(action)
        session, recorder = self._tracer.session, self._tracer.recorder
        with session.lock, private.unobserved():
            if isinstance(action, Feeding):
                recorder.survey.taped = action.recent
                if kwargs:
                    recorder.fed(kwargs.items(), None)
                recorder.given(list(zip(action.loaded, args, strict=True)), None)
            elif isinstance(action, Updating):
                if call := recorder.observe(UPDATE, args, None):
                    recorder.tracker.gradients(call, action.target)
            elif call := recorder.observe(action.op, args, None):
                recorder.tracker.read_out(call)
        return None

    def _op(self, entry: Entry, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if op.is_collective:
            self._note_sent(args)
            return None
        is_builtin = op.type.kernel.startswith("aten.")
        if not entry.results and not (op.updates or op.overwrites) and (not is_builtin or op.base == "print"):
            return None  # it can only be there for a side effect
        if entry.may_fail and op.asserted and devices.may_assert(args[0]):  # so it is only checked
            self._tracer.mode.has_enough = self._tracer.session.needs_attention = True
        result = as_program(op.func, *args, **kwargs)
        if op.kind is Kind.EMPTY and not op.updates:
            self._fill_as_found(result, entry.results)
        return result

    def _fill_as_found(self, shadow: Tensor, slot: Slot | None) -> None:
        """New memory holds what it happens to. Only what the program's own memory still holds may count."""
        real = slot.block.storage() if slot and slot.block else None
        with private.unobserved():
            if shadow.is_meta or shadow.layout is not torch.strided or not shadow.numel():
                return
            if real is not None and real.nbytes() == shadow.untyped_storage().nbytes():
                shadow.untyped_storage().copy_(real)
            else:
                self.shadows.unwritten.add(shadow.zero_().untyped_storage())

    def _note_sent(self, values: Any) -> None:
        found = (self._tracer.recorder.memories.find(tensor) for tensor in tensors_in(values))
        flows = (flow for memory in found if memory and memory.taint for flow in memory.taint.flows)
        self._sent = [flow for flow in flows if flow.summary.bad and not flow.source.is_deliberate] or self._sent

    def _graph(self, call: GraphCall, args: list[Any]) -> Any:
        tracer, locator = self._tracer, self._tracer.locator
        caller = Caller(tracer.session, locator, tracer.modules, tracer.sources, locator.taped, locator.thread.scope)
        with autocast(call.autocasts):
            if self.steered is None or not can_have_twin(call.graph, args):
                return Interpreter(call.graph, caller).run(*args)
            self.steered.append(steered := Steered(call.graph, caller, tracer.recorder, args))
            return steered.outputs()

    def _backward(self, backward: Backward, args: list[Any], kwargs: dict[str, Any]) -> Any:
        session, locator, recorder = self._tracer.session, self._tracer.locator, self._tracer.recorder
        leaves = {slot: shadow for slot in backward.leaves if (shadow := self.shadows.tensors.get(slot)) is not None}
        for slot, shadow in leaves.items():
            gradient = self.shadows.decode(backward.leaves[slot])
            with unrecorded():
                shadow.grad = gradient
        roots, *others = (tuple(value) if isinstance(value, list) else value for value in args)
        kwargs = {name: tuple(value) if isinstance(value, list) else value for name, value in kwargs.items()}
        with traced_backward(session, locator, recorder, roots, backward.is_scaled, False):
            self._tracer.mode.run_pending()
            with _detecting_nan() if backward.detects_nan else nullcontext():
                result = as_program(backward.run, roots, *others, **kwargs)
        for slot, gradient in backward.gradients.items():
            shadow, real = self.shadows.tensors.get(slot), gradient.tensor()
            if shadow is not None and shadow.grad is not None:
                self.shadows.bind(gradient, shadow.grad)
            elif real is not None and gradient not in self.shadows.tensors:  # by a way that the replay did not take
                self.is_exact = False
                with unrecorded():
                    self.shadows.bind(gradient, torch.zeros_like(real))
        return result

    def _in_scope(self, module: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        modules, locator = self._tracer.modules, self._tracer.locator

        def run(*args: Any, **kwargs: Any) -> Any:
            outer = locator.thread.scope
            label = modules.label(module, outer.module)
            locator.thread.scope = locator.scope(label, label, Phase.FORWARD)
            try:
                return forward(*args, **kwargs)
            finally:
                locator.thread.scope = outer

        return run

    def play_nested(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._play(entry)

    def call_back(self, calls: list[Callback], gradients: tuple[Tensor, ...]) -> Any:
        """Does what the program's callback did when the engine called it for the same time."""
        if (call := next((call for call in calls if call not in self._calls_made), None)) is None:
            raise Unreplayable("the replay's backward pass took another way than the program's")
        self._calls_made.add(call)
        self.shadows.bind(call.given, gradients)
        self.play_nested(call.entries)
        return self.shadows.decode(call.returned)

    def _hook(self, slot: Slot, shadow: Tensor) -> None:
        def run(calls: list[Callback], gradient: Tensor) -> Any:
            has_more = not self._calls_made.issuperset(calls)
            return (self.call_back(calls, (gradient,)) or [None])[0] if has_more else None

        for calls in (slot.hooks or {}).values():
            shadow.register_hook(functools.partial(run, calls))

    def _shadow_made(self, original: UntypedStorage, storage: UntypedStorage) -> None:
        memories = self._tracer.recorder.memories
        self.shadows.originals[storage] = original
        if storage is not original and (known := memories.by_storage.get(id(original))) and known.taint:
            give(memories, storage, known.writer, known.taint.copy())
        elif storage in self.shadows.borrowed and original in self._tape.received:
            self._arrived(storage)

    def _refill(self, refill: Refill) -> None:
        block, contents, is_received = refill
        with unrecorded():
            if not is_received and ranges([[flat(contents, block.dtype)]])[0].is_bad:
                return  # the kernel may have made that, or been given it
        storage = self.shadows.storage(block) if block.is_older else self.shadows.storages.get(block)
        if storage is not None and storage not in self.shadows.borrowed:
            with unrecorded():
                Layout(torch.uint8, 0, (contents.nbytes(),), (1,)).over(storage)  # which makes room
                if storage.nbytes() == contents.nbytes():
                    storage.copy_(contents)
                    self.shadows.unwritten.discard(storage)
            if is_received:
                self._arrived(storage)

    def _arrived(self, storage: UntypedStorage) -> None:
        """What a collective brought is this rank's own doing if this rank sent something non-finite."""
        memories = self._tracer.recorder.memories
        known = memories.by_storage.get(id(storage))
        flows = [
            flow for flow in (known.taint.flows if known and known.taint else ()) if flow.summary.bad
        ] or self._sent
        if flows := sorted(flows, key=by_blame)[:1]:
            memories.set_taint(known or memories.add(storage, flows[0].seq, True), StorageTaint(flows, is_fresh=False))
        else:
            self.shadows.from_others.add(storage)
            forget(memories, storage)


class _CustomShadow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, player: Player, custom: Custom, *given: Tensor | None) -> Any:
        context.player, context.custom = player, custom
        versions = list(map(private.version, given))
        player.play_nested(custom.entries)
        outputs = [None if use is None else player.shadows.of(use[0]) for use in custom.outputs]
        changed = [tensor for tensor, was in zip(given, versions, strict=True) if private.version(tensor) != was]
        context.mark_dirty(*(tensor for tensor in changed if any(tensor is output for output in outputs)))
        context.mark_non_differentiable(
            *(output for output, use in zip(outputs, custom.outputs, strict=True) if use and not use[1])
        )
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return None, None, *context.player.call_back(context.custom.backward, gradients)


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@contextmanager
def _detecting_nan() -> Iterator[None]:
    """Anomaly mode, without the warning that the program has already had."""
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_detect_anomaly(True):
        yield

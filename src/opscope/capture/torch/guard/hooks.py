"""What guard mode does at each point of a training step, and when it checks."""

import atexit
import functools
import math
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.moment import Scaling
from opscope.capture.patches import patch
from opscope.capture.torch import devices, private, updates
from opscope.capture.torch.compiled.graphs import Graphs
from opscope.capture.torch.guard import layers, open_graphs
from opscope.capture.torch.guard.callbacks import Callbacks
from opscope.capture.torch.guard.checks import Checks
from opscope.capture.torch.guard.entries import Backward, Feeding, Layers
from opscope.capture.torch.guard.graphs import taped
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.stretches import Stretches
from opscope.capture.torch.guard.tape import Probe
from opscope.capture.torch.guard.taper import Open, Taper
from opscope.capture.torch.guard.tracer import Tracer
from opscope.capture.torch.locator import OUTSIDE
from opscope.capture.torch.storages import is_private
from opscope.capture.torch.survey import Loaded
from opscope.capture.torch.training import Function, TrainingHooks
from opscope.capture.torch.values import PLAIN_TYPES
from opscope.recording.vocabulary import GapId, Harm

_MOST_ACCUMULATED_STEPS = 64
_MOST_STEPS_OF_WAITING = 16
_MOST_OPS_ON_A_FIRST_BATCH = 1000  # more, and the program was still setting up
_MOST_STEPS_OF_AN_OPEN_GRAPH = 2  # after that it is taken for a result that nothing will differentiate


class GuardHooks(TrainingHooks):
    def __init__(self, tracer: Tracer, taper: Taper, extension: Any, step_marked: Callable[[], None]) -> None:
        self.checks = Checks(tracer, taper)
        self.mode = TapingMode(tracer.session, taper, self.checks, self.poll, extension)
        parts = tracer.modules, tracer.locator, tracer.recorder, taper.tape.backups
        super().__init__(tracer.session, *parts, self.mode.tap, step_marked)
        self._figures = self.checks.figures
        self._taper, self._callbacks = taper, Callbacks(taper, self.mode)
        self._sources = tracer.sources
        self._is_mid_graph = False  # a later backward pass may run through ops from before this update
        self._polled_step, self._updated_step = 0, -1
        self._is_set_up = self._has_fetched = self._was_resting = False
        self._updates_in_backward = False  # as the hook of a gradient may
        self._is_on_trial: bool | None = None  # this pass will show that. None until the first
        self._feeds: dict[str, Tensor] = {}
        self._unscaled: Tensor | None = None

    def install(self, undo: ExitStack) -> None:
        super().install(undo)
        self._callbacks.install(undo)
        patch(undo, *private.MODULE_CONVERSION, self._convert)
        patch(undo, torch.utils, "swap_tensors", self._swap)
        for graph in devices.graph_classes():
            patch(undo, graph, "capture_begin", self._capture_begins)
            patch(undo, graph, "capture_end", self._capture_ended)
        undo.callback(atexit.unregister, atexit.register(_keep_custom_ops))
        # Between its graphs a compiled function runs these, and the compiler would take them for the program's.
        for method in (
            self._run_backward,
            self._scale,
            self._update_begins,
            self._update_ended,
            self._make_optimizer,
            self._convert,
        ):
            private.hide_from_compiler(method.__code__)

    def poll(self) -> None:
        """Check a step that ended without an update, and a tape that has grown too long."""
        with self.checks.lock:
            self._poll()

    def _poll(self) -> None:
        taper, steps = self._taper, self._session.steps
        tape, has_ended = taper.tape, steps.current > self._polled_step
        is_unchecked = has_ended and self._updated_step < self._polled_step
        taper.is_due, self._polled_step = False, steps.current
        if has_ended and self._is_mid_graph and steps.current - tape.first_step > _MOST_STEPS_OF_AN_OPEN_GRAPH:
            self._is_mid_graph = False
            self.checks.check(ends_tape=True)
        elif tape.entries and (is_unchecked or tape.is_overfull or (has_ended and tape.is_full)):
            age = math.inf if tape.is_full else steps.current - tape.first_step
            may_accumulate = tape.needs_gradients and bool(self._modules.optimizers) and age < _MOST_ACCUMULATED_STEPS
            self.checks.check(ends_tape=not may_accumulate, may_wait=age < _MOST_STEPS_OF_WAITING)
        elif tape.cannot_wait and taper.thread.scope is OUTSIDE and not tape.has_open_graph():
            self.checks.check(ends_tape=True)
        if has_ended:
            with self._session.bookkeeping("the end of a step"), private.unobserved():
                self.step_ended()

    def _call_module(self, call: Function, module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        thread = self._taper.thread
        if thread.is_hidden or private.compiler_callback():
            return call(module, *args, **kwargs)
        outer, prefix = thread.scope, thread.prefix
        # Not outside the model, where a slice of a data set is the line to name for bad data.
        passed_views = self._tap.pass_views(not torch.is_grad_enabled())
        try:
            self._enter(module, args, kwargs)
            if outer.module is None:
                if private.current_node() is None:
                    self._model_begins()
                self._session.run_pending()
            members: list[Module] = []
            if not self._tap.is_native and layers.is_pure(module, members) and layers.takes_plainly(args):
                action, given = Layers(), (*args, *kwargs.values())
                note, run = (
                    functools.partial(layers.note, action, members, given),
                    lambda: call(module, *args, **kwargs),
                )
                return self.mode.run_whole(action, sys._getframe(), (args, kwargs), note, run)
            return call(module, *args, **kwargs)
        finally:
            thread.scope, thread.prefix = outer, prefix
            self._tap.pass_views(passed_views)

    def _model_begins(self) -> None:
        """A quiet moment at which to be done with the setting up, or with a long validation."""
        taper = self._taper
        taper.own.stretches = None
        if taper.own.is_updating:  # the update ended in an exception, which no hook reports
            self._updated()
        if taper.is_due and taper.own.nested is None and not taper.is_resting:
            self.poll()
        is_set_up = self._is_set_up or (self._has_fetched and len(taper.tape.entries) < _MOST_OPS_ON_A_FIRST_BATCH)
        self._end_if_full(anyway=not is_set_up)
        feeds, self._feeds, self._is_set_up, taper.tape.has_model_calls = self._feeds, {}, True, True
        if feeds and all(map(private.is_ordinary, feeds.values())):
            taper.mark(Feeding(self._recorder.survey.recent), (), feeds)

    def loaded(self, tensors: list[tuple[Loaded, Tensor]]) -> None:
        """A worker's batch is not marked, or the tape would copy one that was only fetched ahead."""
        if not (self._is_set_up or self._has_fetched):
            self._has_fetched = True
            self._end_if_full(anyway=True)
        survey = self._recorder.survey
        with self._session.bookkeeping("a loader's batch"), private.unobserved():
            given = {survey.fetched(loaded, tensor): tensor for loaded, tensor in tensors}
            own = {key: tensor for key, tensor in given.items() if is_private(tensor.untyped_storage())}
            if self._taper.is_on and all(map(private.is_ordinary, own.values())):
                self._taper.mark(Feeding(survey.recent, tuple(own)), list(own.values()), {})

    def _fed(self, tensors: dict[str, Tensor]) -> None:
        self._feeds = tensors  # taped in a moment, when the lock is free

    def _state_assigned(self, role: str, module: Module, name: str, tensor: Tensor | None) -> None:
        """The next check will find it."""

    def _graphs(self) -> Graphs:
        return Graphs(self._session, self._tap, self._sources, functools.partial(taped, self.mode))

    def _call_compiled(self, choose: Function, compile_with: Any) -> Any:
        if compile_with not in (None, False) and not self._taper.thread.is_hidden:
            with self._session.bookkeeping("a compiled function"):
                self._compiled_called(compile_with)
            if private.current_node() is None and self._taper.thread.scope.module is None:
                self._model_begins()
        return choose(compile_with)

    def _scale(self, scale: Function, scaler: Any, /, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._unscaled = outputs if isinstance(outputs, Tensor) else None
        return super()._scale(scale, scaler, outputs, *args, **kwargs)

    def _differentiate(
        self, run: Function, roots: Any, args: Any, kwargs: Any, *, is_scaled: bool, is_logged: bool
    ) -> Any:
        taper, is_outermost = self._taper, private.current_node() is None
        unscaled, self._unscaled = self._unscaled if is_scaled else None, None
        if is_outermost:
            self._session.run_pending(trains=True)
        backward, taped = Backward(run, is_scaled, {}, {}), list[Open]()

        def note(opened: Open) -> None:
            tape, into, entry = opened
            taped.append(opened)
            if len(self._modules.optimizers) > 1 and not args[1]:  # which is retain_graph
                open_graphs.spend(roots)
            for leaf in () if self._modules.optimizers else tape.living_leaves():
                self._modules.leaf_found(leaf)
            if kwargs.get("accumulate_grad", True):
                tape.will_differentiate(backward, into, entry)
            if is_outermost:
                tape.backward_in_progress = entry
                losses = [root.detach() for root in ([unscaled] if unscaled is not None else roots)]
                tape.probes.append(Probe(Harm.LOSS, entry, losses, is_logged and losses[0].numel() == 1))

        def differentiate() -> Any:
            result = run(roots, *args, **kwargs)
            for tape, _, entry in taped:
                tape.backward_in_progress = None if is_outermost else tape.backward_in_progress
                tape.has_loose_gradients = not self._modules.optimizers
                if kwargs.get("accumulate_grad", True):
                    with self._session.bookkeeping("the gradients"), private.no_torch_function():
                        tape.differentiated(backward, entry)
            return result

        is_plain = all(isinstance(root, Tensor) and private.is_ordinary(root) for root in roots)
        is_plain &= bool(taper.tape.flaw) or not (taper.tape.has_subclass_nodes or self._has_sharded_weights())
        if self._is_on_trial is None:
            self._is_on_trial = self._has_gradient_hooks() and not taper.tape.has_graphs  # whose kernels are no ops
        if self._updates_in_backward or self._is_on_trial:
            if is_outermost:
                return self._differentiate_and_update(run, roots, args, kwargs, backward, is_logged=is_logged)
            is_plain = False
        if self._callbacks.modules_change_gradients and is_outermost and not taper.tape.has_graphs:
            return self._differentiate_op_by_op(
                run, roots, args, kwargs, backward, is_logged=is_logged and not is_scaled
            )
        if is_plain and roots and private.transform_in_progress() is None and self._tap.is_on_top():
            return self.mode.run_whole(backward, sys._getframe(), ((roots, *args), kwargs), note, differentiate)
        return self._differentiate_op_by_op(run, roots, args, kwargs, backward if is_outermost else None)

    def _has_gradient_hooks(self) -> bool:
        with private.no_torch_function():
            return any(map(private.has_gradient_hooks, self._taper.tape.living_leaves()))

    def _differentiate_and_update(
        self, run: Function, roots: Any, args: Any, kwargs: Any, loss: Backward, *, is_logged: bool
    ) -> Any:
        """The updates are taped among the gradient ops, and are checked together once the pass is over."""
        result = self._differentiate_op_by_op(
            run, roots, args, kwargs, loss, is_logged=is_logged and not loss.is_scaled
        )
        self._taper.tape.spelt_out()
        writers = (slot.block.writer for slot in list(self._taper.tape.leaves) if slot.block)
        self._updates_in_backward |= any(entry and entry.forward for entry in writers)
        self._is_on_trial = False
        if self._updates_in_backward and self._taper.is_on:
            self._updated_step = self._session.steps.current
            self.checks.check(ends_tape=not args[1])  # which is retain_graph
            self._session.run_pending(trains=True)
        return result

    def _has_sharded_weights(self) -> bool:
        """FSDP gathers them and scatters their gradients within the backward pass, which a replay has to follow."""
        kinds = set[type]()
        for optimizer in self._modules.optimizers:
            for group in optimizer.param_groups:
                kinds.update(map(type, group["params"]))
        return any(map(private.is_wrapper_subclass, kinds.difference(PLAIN_TYPES)))

    def _differentiate_op_by_op(
        self, run: Function, roots: Any, args: Any, kwargs: Any, loss: Backward | None, *, is_logged: bool = False
    ) -> Any:
        """The graph is not one that a replay can build: it has a transform, a tensor subclass or updates in it."""
        taper = self._taper
        if not (self._tap.is_on() and taper.is_on):
            return run(roots, *args, **kwargs)
        with private.unobserved():
            tensors = [inner for root in roots if isinstance(root, Tensor) for inner in private.unwrapped(root)]
            losses = [tensor.detach() for tensor in tensors]
            if loss and (opened := taper.mark(Backward(_nothing, loss.is_scaled, {}, {}), [losses], {})):
                opened.tape.probes.append(Probe(Harm.LOSS, opened.entry, losses, is_logged and losses[0].numel() == 1))
        scaling = taper.clock.scaling
        taper.clock.scaling = Scaling.SCALER if loss and loss.is_scaled else scaling
        try:
            return run(roots, *args, **kwargs)
        finally:
            taper.clock.scaling = scaling

    def _update_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        taper = self._taper
        if private.current_node() is not None:
            self._updates_in_backward = True
            if taper.thread.is_hidden:
                taper.tape.flaw = taper.tape.flaw or "an optimizer changed the weights inside the backward pass"
        return None if taper.thread.is_hidden else super()._update_begins(optimizer, args, kwargs)

    def _update_ended(self, *given: Any) -> None:
        if not (torch.compiler.is_compiling() or self._taper.thread.is_hidden):
            super()._update_ended(*given)

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        taper, session = self._taper, self._session
        if not taper.is_on or taper.own.nested is not None or not self._tap.is_on_top():
            return
        if private.current_node() is not None:
            with session.bookkeeping("the optimizer"), private.unobserved():
                self._backups.update_began(optimizer, updates.gradients_of(optimizer)[0], is_tame=False)
            taper.own.stretches = Stretches(None)
            return
        is_tame, self._updated_step = False, session.steps.current
        try:
            self._tap.turn_off()
            with session.bookkeeping("the optimizer"), private.no_torch_function():
                gradients, is_tame = updates.gradients_of(optimizer)
                self._is_mid_graph = len(self._modules.optimizers) > 1 and open_graphs.exist_on(taper.tape)
                is_compiled = private.is_within_compiled_call(self._locator.here())
            is_tame = is_tame and not (is_compiled or self.checks.is_state_tainted or self._is_mid_graph)
            peak = self.checks.check(gradients, optimizer, ends_tape=is_tame)
            is_tame &= peak < updates.LARGEST_TAME_GRADIENT
            with session.bookkeeping("the optimizer"), private.no_torch_function():
                with private.unobserved():
                    self._figures.update_begins(optimizer, gradients, peak)
                self._gradients_checked(optimizer, gradients, peak)
                self._backups.update_began(optimizer, gradients, is_tame=is_tame)
                if self._backups.is_update_large and not (is_compiled or self._is_mid_graph):
                    taper.own.stretches = Stretches(functools.partial(self.checks.check, ends_tape=True))
            session.run_pending(trains=True)
        except BaseException:
            is_tame = False
            raise
        finally:
            taper.own.is_updating = is_tame
            if not is_tame:
                self._tap.turn_on()

    def _updated(self) -> None:
        taper = self._taper
        taper.own.stretches = None
        if taper.own.is_updating:
            taper.own.is_updating = False
            self._tap.turn_on()
        elif taper.is_on and taper.own.nested is None and not (self._updates.outer_scopes or private.current_node()):
            self.checks.check(ends_tape=not self._is_mid_graph)

    def _convert(self, convert: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A model that moves to another device or dtype must not stay where it was, on our account."""
        result = convert(*args, **kwargs)
        if not torch.compiler.is_compiling() and not self._taper.thread.is_hidden:
            self._end_if_full()
        return result

    def _end_if_full(self, *, anyway: bool = False) -> None:
        taper = self._taper
        if taper.is_on and taper.own.nested is None and private.current_node() is None:
            taper.tape.count_own_bytes()
            if (anyway or taper.tape.is_full) and not taper.tape.has_open_graph():
                self.checks.check(ends_tape=True)

    def _swap(self, swap: Function, t1: Tensor, t2: Tensor) -> None:
        self._taper.tape.forget(t1)
        self._taper.tape.forget(t2)
        with self._tap.aside():  # it may take a view of each, which would put them back on the tape
            swap(t1, t2)

    def _capture_begins(self, begin: Function, /, *args: Any, **kwargs: Any) -> Any:
        taper = self._taper
        if taper.thread.is_hidden:  # torch.compile is at work, and its graph is an entry
            return begin(*args, **kwargs)
        self._was_resting, taper.is_resting = taper.is_resting, True
        try:
            result = begin(*args, **kwargs)
        except BaseException:
            taper.is_resting = self._was_resting
            raise
        text = "guard mode cannot see what a CUDA graph does when it is replayed"
        self._session.gap(GapId.CUDA_GRAPH, text, hides_harm=True)
        return result

    def _capture_ended(self, end: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not self._taper.thread.is_hidden:
            self._taper.is_resting = self._was_resting
        return end(*args, **kwargs)


def _keep_custom_ops() -> None:
    """The last replay comes after the exit handlers, and a later one than this would unregister their kernels."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (pending := finalizer.peek()) and isinstance(pending[0], torch.library.Library):
            finalizer.atexit = False


def _nothing(*_: Any, **__: Any) -> None:
    pass

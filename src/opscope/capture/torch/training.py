"""Hooks on the shape of a training step: calls of modules, the backward pass, loss scaling and the update."""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.capture.moment import Scaling
from opscope.capture.patches import StandIn, patch
from opscope.capture.session import Session
from opscope.capture.stacks import Stack, is_constructing
from opscope.capture.torch import private, updates
from opscope.capture.torch.backlog import Backlog
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.backward import run_engine, traced_backward
from opscope.capture.torch.compiled.graphs import Graphs
from opscope.capture.torch.compiled.regions import Regions
from opscope.capture.torch.features import optional
from opscope.capture.torch.figures import Figures
from opscope.capture.torch.locator import OUTSIDE, Locator, Scope
from opscope.capture.torch.module_calls import hook_module_calls
from opscope.capture.torch.modules import Modules, Updates
from opscope.capture.torch.passes import Passes
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.survey import Loaded
from opscope.capture.torch.taps import Tap
from opscope.recording.vocabulary import GapId, Phase
from opscope.recording.writer import Writer

Function = Callable[..., Any]

_MOST_FEEDS = 16


class _Updates(threading.local):
    outer_scopes: tuple[Scope, ...] = ()


class TrainingHooks:
    """`step_marked` is called whenever the program calls its model or differentiates it.

    Guard mode counts steps in the same way, and overrides what is done with the tensors.
    """

    def __init__(
        self,
        session: Session,
        modules: Modules,
        locator: Locator,
        recorder: Recorder,
        backups: Backups,
        tap: Tap,
        step_marked: Callable[[], None],
    ) -> None:
        self._session, self._modules, self._locator, self._recorder = session, modules, locator, recorder
        self._backups, self._tap, self._step_marked = backups, tap, step_marked
        self._thread = locator.thread
        self._updates = _Updates()
        self._next_backward_is_scaled = False
        self._accumulates = False  # the program has called backward(), as opposed to torch.autograd.grad
        self._logged_step = -1
        self.on_model_called: Callable[[Module, Stack], None] = lambda _module, _stack: None
        self.on_update: Callable[[], None] = lambda: None  # as a hook of its own would pass for the program's
        self.passes, self._figures = Passes(), Figures(session)

    def install(self, undo: ExitStack) -> None:
        def guarded(hook: Function, *leading: Any) -> Function:
            def call(*args: Any) -> None:
                try:  # as `bookkeeping` does, but sooner: a model may slice a list of its layers in each call
                    with self._session.lock:
                        if self._session.is_open:
                            hook(*leading, *args)
                except Exception as error:
                    self._session.failed("the program's modules", error)

            return call

        hook_module_calls(undo, self._session, self._modules, self._thread, self._call_module)
        patch(undo, *private.RUN_BACKWARD, self._run_backward)
        patch(undo, Module, "__setstate__", self._restore_module)
        patch(undo, Optimizer, "__init__", self._make_optimizer)
        patch(undo, torch.amp.GradScaler, "scale", self._scale)
        patch(undo, torch.amp.GradScaler, "update", self._update_scale)
        self._figures.install(undo)
        for handle in (
            module_hooks.register_module_module_registration_hook(guarded(self._modules.adopted)),
            module_hooks.register_module_parameter_registration_hook(guarded(self._will_assign, "parameter")),
            module_hooks.register_module_buffer_registration_hook(guarded(self._will_assign, "buffer")),
            register_optimizer_step_pre_hook(self._update_begins),
            register_optimizer_step_post_hook(self._update_ended),
        ):
            undo.callback(handle.remove)
        wrapt.register_post_import_hook(guarded(self._compiler_loaded, undo), private.COMPILER_MODULE)
        # Between its graphs a compiled function runs these, and the compiler would take them for the program's.
        private.hide_from_compiler(getattr(*private.RUN_BACKWARD).__code__)  # which all patches share
        private.leave_uncompiled(self._call_module.__code__)
        private.hide_methods_from_compiler(TrainingHooks, but=self._call_module.__name__)
        private.hide_methods_from_compiler(Locator, Backups, Backlog, Session, Writer)

    def _will_assign(self, role: str, module: Module, name: str, tensor: Tensor | None) -> None:
        self._modules.noticed(module)
        self.passes.module_made()
        definitions = self._modules.definitions.setdefault(module, {})
        if tensor is not None and (role == "parameter" or name not in definitions):  # a buffer may be set in each step
            definitions[name] = self._locator.here()
        self._backups.will_assign(module, name, tensor)
        self._state_assigned(role, module, name, tensor)

    def _state_assigned(self, role: str, module: Module, name: str, tensor: Tensor | None) -> None:
        self._recorder.tracker.state.changed()
        if tensor is not None and self._recorder.memories.tainted:
            is_initial = is_constructing(self._locator.here())
            with private.unobserved():
                label = type(module).__name__ if is_initial else self._modules.label(module)
                self._recorder.tracker.state.assigned(f"the {role} {label}.{name}", tensor, is_initial=is_initial)

    def _restore_module(self, restore: Function, module: Module, state: Any) -> None:
        restore(module, state)
        with self._session.bookkeeping("the program's modules"):
            self._modules.restored(module)
            self._recorder.tracker.state.changed()

    def _call_module(self, call: Function, module: Module, args: Any, kwargs: dict[str, Any]) -> Any:
        thread = self._thread
        if thread.is_hidden:
            return call(module, *args, **kwargs)
        outer, prefix = thread.scope, thread.prefix
        try:
            self._enter(module, args, kwargs)
            self._session.run_pending()
            return call(module, *args, **kwargs)
        finally:
            thread.scope, thread.prefix = outer, prefix

    def _enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        thread, outer = self._thread, self._thread.scope
        try:
            with self._session.lock:
                label = self._modules.label(module, outer.module)
                if outer.module is None:
                    self._model_called(id(module), module, args, kwargs)
                thread.scope = self._locator.scope(label, label, Phase.FORWARD)
                if not self._tap.is_native:
                    thread.prefix = sys._getframe(1), self._locator.program_stack(sys._getframe(1))
                elif outer.module is not None:
                    self._modules.scopes.setdefault(module, {})[outer] = thread.scope
        except Exception as error:
            self._session.failed("the program's modules", error)

    def _model_called(self, key: int, module: Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        steps, stack = self._session.steps, self._locator.here()
        if private.current_node() is not None or private.loads_data(stack):
            return
        trains = steps.has_trained or bool(self._modules.optimizers)
        if trains and module is not None and not self._modules.has_parameters(module):
            return  # a loss or a transform
        with private.unobserved():
            continues_graph = any(isinstance(arg, Tensor) and arg.grad_fn is not None for arg in args)
        in_training = trains and (module is None or module.training)
        expects_backward = torch.is_grad_enabled() and (in_training or continues_graph)
        steps.model_called(stack, key, expects_backward=expects_backward, will_train=trains and not steps.has_trained)
        self._backups.pass_began(is_backward=False)
        self._step_marked()
        self._recorder.survey.model_called()
        if self._session.is_in_window and not private.is_tracing():
            if not self._recorder.backlog.is_capturing:
                self.passes.model_called(stack, module, args, kwargs, may_train=expects_backward or not trains)
            if module is not None:
                self.on_model_called(module, stack)
            named = {f"input{position}": value for position, value in enumerate(args)} | kwargs
            self._fed(dict(_tensors_within(named)))

    def _fed(self, tensors: dict[str, Tensor]) -> None:
        with private.unobserved():
            self._recorder.fed(tensors.items(), sys._getframe())

    def loaded(self, tensors: list[tuple[Loaded, Tensor]]) -> None:
        """A loader has given a batch."""
        with self._session.bookkeeping("a loader's batch"), private.unobserved():
            survey = self._recorder.survey
            self._recorder.given(
                [(survey.fetched(loaded, tensor), tensor) for loaded, tensor in tensors], sys._getframe()
            )

    def _compiler_loaded(self, undo: ExitStack, compiler: Any) -> None:
        with optional(self._session, undo, "compiled code", compiler, "optimize", hides_harm=True) as hooks:
            self._graphs().install(hooks, compiler)
            return patch(hooks, *private.compiled_call(compiler), self._call_compiled)
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        with optional(self._session, undo, "the calls of a compiled function", compiler, "optimize") as hooks:
            patch(hooks, *private.compiled_call(compiler), self._call_eagerly)

    def _graphs(self) -> Graphs:
        return Regions(self._session, self._modules, self._locator, self._recorder, self._backups, self._tap).graphs

    def _call_compiled(self, choose: Function, compile_with: Any) -> Any:
        if compile_with not in (None, False) and not self._thread.is_hidden:
            with self._session.bookkeeping("a compiled function"):
                self._compiled_called(compile_with)
        return choose(compile_with)

    def _call_eagerly(self, _choose: Function, compile_with: Any) -> Any:
        if compile_with in (None, False):
            return None
        with self._session.bookkeeping("a compiled function"):
            if private.is_exporting(self._locator.here()):
                return compile_with
            text = "torch.compile was run eagerly, so a fault that only its compiled kernels have will not show"
            self._session.gap(GapId.RAN_EAGERLY, text, hides_harm=True, warns=True)
            self._compiled_called(compile_with)
        return None

    def _compiled_called(self, compile_with: Any) -> None:
        is_outermost = not private.is_nested_compiled_call(self._locator.here())
        if is_outermost and self._locator.thread.scope is OUTSIDE:
            self._model_called(id(compile_with), None, (), {})

    def _run_backward(self, run: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(run_engine, self._session, self._locator, run)
        if private.is_tracing() or self._locator.thread.is_hidden:
            return run(roots, *args, **kwargs)
        is_scaled = is_logged = False
        if private.current_node() is None:  # else it is nested, as in checkpointing
            is_scaled, self._next_backward_is_scaled = self._next_backward_is_scaled, False
            with self._session.bookkeeping("the loss"):
                is_logged = self._backward_begins(accumulates=kwargs.get("accumulate_grad", True))
        return self._differentiate(run, roots, args, kwargs, is_scaled=is_scaled, is_logged=is_logged)

    def _backward_begins(self, *, accumulates: bool) -> bool:
        """Counts the step, and tells whether this is its first loss."""
        steps = self._session.steps
        # Beside backward() or an optimizer, torch.autograd.grad is a part of the step, such as a gradient penalty.
        self._accumulates |= accumulates
        if accumulates or not (self._accumulates or self._modules.optimizers):
            steps.backward_began(stack := self._locator.here())
            self.passes.backward_began(stack)
        self._backups.pass_began(is_backward=True)
        self._step_marked()
        if self._logged_step == steps.current or (self._accumulates and not accumulates):
            return False
        self._logged_step = steps.current
        return True

    def _differentiate(
        self, run: Function, roots: Any, args: Any, kwargs: Any, *, is_scaled: bool, is_logged: bool
    ) -> Any:
        with traced_backward(self._session, self._locator, self._recorder, roots, is_scaled, is_logged):
            if private.current_node() is None:
                self._session.run_pending(trains=True)
            return run(roots, *args, **kwargs)

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        clock, self._next_backward_is_scaled = self._recorder.tracker.clock, scaler.is_enabled()
        clock.scaling = Scaling.SCALER if scaler.is_enabled() else Scaling.NONE
        self.passes.scaling(scaler)
        try:
            return scale(scaler, *args, **kwargs)
        finally:
            clock.scaling = Scaling.NONE

    def _update_scale(self, update: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        update(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self.passes.scale_updated()
            self._session.run_pending()

    def _make_optimizer(self, initialise: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        with self._session.bookkeeping("the optimizer"):
            self._modules.optimizers.add(optimizer)

    def _update_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if torch.compiler.is_compiling():
            return None
        self.on_update()
        with self._session.bookkeeping("the optimizer"):
            self._modules.optimizers.add(optimizer)
            self._recorder.tracker.state.changed()
            self._leave_failed_updates()
        self._session.run_pending(trains=True)
        thread = self._locator.thread
        self._updates.outer_scopes += (thread.scope,)
        thread.scope = self._locator.scope(type(optimizer).__name__, None, Phase.OPTIMIZER)
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._as_forward(optimizer, kwargs["closure"])}
        elif len(args) == 2 and callable(args[1]) and not isinstance(args[1], Module):
            args = (args[0], self._as_forward(optimizer, args[1]))
        else:
            self._gradients_ready(optimizer)
        return args, kwargs

    def _leave_failed_updates(self) -> None:
        """No hook reports an update that ends in an exception."""
        if scopes := self._updates.outer_scopes:
            running = private.updates_in_progress(self._locator.here()) - 1
            if running < len(scopes):
                self._updates.outer_scopes, self._locator.thread.scope = scopes[:running], scopes[running]
                self._session.steps.held = False

    def _gradients_ready(self, optimizer: Optimizer) -> None:
        """The update's own ops come next."""
        if not self._session.is_in_window or private.is_tracing() or self._recorder.backlog.is_capturing:
            return
        with self._session.bookkeeping("the gradients"), private.unobserved():
            gradients, is_tame = updates.gradients_of(optimizer)
            self._figures.update_begins(optimizer, gradients)
            (found,) = self._figures.ranges([gradients])
            if found.is_bad and updates.applies_any_gradient(optimizer):
                bad, target = updates.bad_gradients(optimizer, self._modules)
                if call := self._recorder.observe(updates.UPDATE, bad, sys._getframe()):
                    self._recorder.tracker.gradients(call, target)
            self._gradients_checked(optimizer, gradients, found.peak)
            is_tame &= found.peak < updates.LARGEST_TAME_GRADIENT and not self._recorder.memories.has_unintended
            self._backups.update_began(optimizer, gradients, is_tame=is_tame)
        self._session.run_pending(trains=True)

    def _gradients_checked(self, optimizer: Optimizer, gradients: list[Tensor], peak: float) -> None:
        if not gradients:  # the program has cleared them, so this is an update that it skips
            return
        self._figures.gradients_checked(peak)
        harm = self._recorder.tracker.harm
        harm.discards.updated(is_zero=not peak)
        if updates.applies_any_gradient(optimizer):
            harm.update_begins()

    def step_ended(self) -> None:
        """Every value of the step has been looked at."""
        harm, modules = self._recorder.tracker.harm, self._modules
        harm.discards.sees_updates, harm.discards.gradient_count = bool(modules.optimizers), modules.leaf_count
        harm.discards.may_train = self._accumulates or bool(modules.optimizers) or modules.has_loose_weights
        harm.step_ended(self._may_yet_test_gradients)

    def _may_yet_test_gradients(self) -> bool:
        """They are being accumulated for an update, or a sampler has moved its proposal along them."""
        if self._modules.optimizers:
            return any(
                own.is_bad for own in ranges([updates.gradients_of(each)[0] for each in self._modules.optimizers])
            )
        taints = (memory.taint for memory in list(self._recorder.memories.tainted.values()))
        flows = (flow for taint in taints if taint for flow in taint.flows)
        return not self._accumulates and any(
            own.is_gradient and own.site.place.phase != Phase.BACKWARD for own in flows
        )

    def _as_forward(self, optimizer: Optimizer, closure: Function) -> Any:
        steps, thread = self._session.steps, self._locator.thread
        calls = 0

        def run_closure(call: Function, _instance: Any, args: Any, kwargs: Any) -> Any:
            nonlocal calls
            scope, thread.scope = thread.scope, OUTSIDE
            steps.held, calls = calls > 0, calls + 1
            try:
                result = call(*args, **kwargs)
            finally:
                thread.scope, steps.held = scope, False
            steps.held = True
            self._gradients_ready(optimizer)
            return result

        return StandIn(closure, run_closure)

    def _update_ended(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        *outer, self._locator.thread.scope = self._updates.outer_scopes or (OUTSIDE,)
        self._updates.outer_scopes, self._session.steps.held = tuple(outer), False
        self._locator.thread.prefix = None
        with self._session.bookkeeping("the optimizer"):
            steps = self._session.steps
            self._backups.update_ended()
            if not (outer or private.current_node() or (steps.anchor and steps.anchor.is_backward)):
                # Its gradients came from torch.autograd.grad or torch.func, so the update marks the step.
                steps.backward_began(self._locator.here())
                self._step_marked()
        self._updated()
        with self._session.bookkeeping("the optimizer"):
            if not outer:  # else a subclass has called the update of its base
                count = self._modules.updates[optimizer].count if optimizer in self._modules.updates else 0
                self._modules.updates[optimizer] = Updates(count + 1, self._locator.here())
                self.passes.updated(optimizer)
        self._session.run_pending(trains=True)

    def _updated(self) -> None:
        with self._session.bookkeeping("the optimizer"), private.unobserved():
            self._recorder.tracker.state.sweep()


def _tensors_within(named: Mapping[Any, Any], prefix: str = "", depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    for key, value in itertools.islice(named.items(), _MOST_FEEDS):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif depth and isinstance(value, dict | list | tuple):
            members = value if isinstance(value, dict) else dict(enumerate(value[:_MOST_FEEDS]))
            yield from _tensors_within(members, f"{prefix}{key}.", depth - 1)

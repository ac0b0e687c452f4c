"""Hooks into PyTorch for what the dispatch mode cannot see: modules, backward, optimizers, read-outs and threads."""

import functools
import itertools
import multiprocessing.process
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.locator import OUTSIDE, Locator, Scope
from opscope.capture.torch.mode import RecordingMode
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ops import Op, pseudo_op
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.tracker import is_constructing
from opscope.recording.vocabulary import Kind, Phase

Function = Callable[..., Any]

_MOST_FEEDS = 16
_BACKWARD = pseudo_op("backward", Kind.READ)
_READ_OUTS = {
    (Tensor, "numpy"): pseudo_op("numpy", Kind.READ),
    (Tensor, "tolist"): pseudo_op("tolist", Kind.READ),
    private.PRINT_TENSOR: pseudo_op("print", Kind.READ),
}


class _ThreadState(threading.local):
    is_ours = False  # this thread gets the mode whenever steps are being recorded
    is_hidden = False  # in a read-out, which may call another, or in an observer
    outer_scopes: tuple[Scope, ...] = ()  # of the optimizer updates in progress


class TorchAdapter:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._modules = Modules()
        self._locator = Locator(session, self._modules)
        self._recorder = Recorder(session, self._modules, self._locator)
        self._mode = RecordingMode(session, self._recorder)
        self._thread = _ThreadState()
        self._undo = ExitStack()
        self._next_backward_is_scaled = False
        self._has_children = False
        self._logged_step = -1
        session.sources.framework_folders.append(os.path.join(os.path.dirname(torch.__file__), ""))
        session.facts["versions"]["torch"] = str(torch.__version__)
        self._install()
        self._thread.is_ours = True
        self._switch_mode()

    def step_began(self) -> None:
        with private.unobserved():
            self._recorder.harm.sweep()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        was_hidden, self._thread.is_hidden = self._thread.is_hidden, True
        try:
            with private.unobserved():
                yield
        finally:
            self._thread.is_hidden = was_hidden

    def finish(self, failure: BaseException | None) -> None:
        self._note_settings()
        with private.unobserved():
            self._recorder.harm.sweep()
            if failure is not None:
                self._recorder.harm.program_failed(last_read_at=self._recorder.last_read_at)
        if self._has_children:
            text = "the program started other processes, and their ops were not recorded"
            self._session.gap(text, hides_harm=not self._session.steps.has_trained)

    def detach(self) -> None:
        self._undo.close()
        private.pop_mode_if_on_top(self._mode)
        self._recorder.memories.clear()

    def _install(self) -> None:
        undo, modules = self._undo, self._modules
        patch(undo, *private.MODULE_CALL, self._call_module)
        patch(undo, *private.RUN_BACKWARD, self._run_backward)
        patch(undo, Optimizer, "__init__", self._make_optimizer)
        patch(undo, torch, "save", self._save)
        patch(undo, torch.amp.GradScaler, "scale", self._scale)
        patch(undo, threading.Thread, "_bootstrap_inner", self._run_thread)
        patch(undo, multiprocessing.process.BaseProcess, "start", self._start_process)
        for (owner, name), op in _READ_OUTS.items():
            patch(undo, owner, name, functools.partial(self._read_out, op))
        for handle in (
            module_hooks.register_module_module_registration_hook(self._guarded(modules.adopted)),
            module_hooks.register_module_parameter_registration_hook(
                self._guarded(self._state_registered, "parameter")
            ),
            module_hooks.register_module_buffer_registration_hook(self._guarded(self._state_registered, "buffer")),
            register_optimizer_step_pre_hook(self._update_begins),
            register_optimizer_step_post_hook(self._update_ended),
        ):
            undo.callback(handle.remove)
        wrapt.register_post_import_hook(self._guarded(self._keep_eager), private.COMPILER_MODULE)

    @contextmanager
    def _bookkeeping(self, doing: str) -> Iterator[None]:
        try:
            with self._session.lock:
                yield
        except Exception as error:
            self._session.failed(doing, error)

    def _guarded(self, hook: Function, *leading: Any) -> Function:
        def guarded(*args: Any) -> None:
            if self._session.is_open:
                with self._bookkeeping("the program's modules"):
                    hook(*leading, *args)

        return guarded

    def _here(self) -> Stack:
        return self._session.stacks.at(sys._getframe())

    def _switch_mode(self) -> None:
        """Outside `--steps` the mode is off. It returns a step early, to see where the first recorded step begins."""
        session = self._session
        step = session.steps.current
        is_needed = session.options.covers(step) or session.options.covers(step + 1)
        if not is_needed:
            private.pop_mode_if_on_top(self._mode)
        # Pushed over a mode that the program entered later than us, ours would be popped in its place.
        elif self._thread.is_ours and not private.has_mode(self._mode) and not (step and private.mode_count()):
            self._locator.begin_counting_nodes()
            private.push_mode(self._mode)

    def step_marked(self) -> None:
        """The program called its model, differentiated it, or marked a step by hand."""
        session = self._session
        if session.options.first_step or session.options.end_step is not None:
            self._switch_mode()
        if not self._thread.is_ours:
            self._recorder.has_missed_ops = True
            session.gap("a thread that started before the recording ran a model, unrecorded", hides_harm=True)
        if not session.facts["settings"]:
            self._note_settings()

    def _note_settings(self) -> None:
        self._session.facts["settings"] = {
            "seed": torch.initial_seed(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
            "threads": torch.get_num_threads(),
        }

    def _state_registered(self, role: str, module: torch.nn.Module, name: str, tensor: Tensor | None) -> None:
        self._modules.noticed(module)
        self._recorder.harm.state_changed()
        if tensor is not None and self._recorder.memories.tainted:
            is_initial = is_constructing(self._here())
            description = f"the {role} {name} of {type(module).__name__}"
            with private.unobserved():
                self._recorder.harm.assigned(description, tensor, is_initial=is_initial)

    def _call_module(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._thread.is_hidden:
            return call(module, *args, **kwargs)
        thread = self._locator.thread
        outer = thread.scope
        try:
            with self._session.lock:
                label = self._modules.path(module) or type(module).__name__
                if outer.module is None:
                    self._model_called(id(module), module, args, kwargs)
                thread.scope = self._locator.scope(label, label, Phase.FORWARD)
        except Exception as error:
            self._session.failed("the program's modules", error)
        try:
            self._session.attend(stop_again=outer.module is None)
            return call(module, *args, **kwargs)
        finally:
            thread.scope = outer

    def _model_called(
        self, key: int, module: torch.nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        steps, stack = self._session.steps, self._here()
        if private.current_node() is not None or private.loads_data(stack):
            return
        trains = steps.has_trained or bool(self._modules.optimizers)
        if trains and module is not None and next(module.parameters(), None) is None:
            return  # a loss or a transform
        continues_graph = any(isinstance(arg, Tensor) and arg.grad_fn is not None for arg in args)
        in_training = trains and (module is None or module.training)
        steps.model_called(stack, key, expects_backward=torch.is_grad_enabled() and (in_training or continues_graph))
        self.step_marked()
        if self._session.is_in_window and not private.is_tracing():
            named = {f"input{position}": value for position, value in enumerate(args)} | kwargs
            with private.unobserved():
                self._recorder.fed(_tensors_within(named), sys._getframe())

    def _keep_eager(self, compiler: Any) -> None:
        # PyTorch would not compile under a dispatch mode anyway, but with fullgraph=True it would raise.
        self._undo.enter_context(compiler.set_stance("force_eager"))
        patch(self._undo, *private.compiled_call(compiler), self._call_compiled)

    def _call_compiled(self, _choose: Function, compile_with: Any) -> None:
        if compile_with not in (None, False):
            with self._bookkeeping("a compiled function"):
                text = "torch.compile was run eagerly, so a fault that only its compiled kernels have will not show"
                self._session.gap(text, hides_harm=False, warns=True)
                if self._locator.thread.scope is OUTSIDE and not private.is_nested_compiled_call(self._here()):
                    self._model_called(id(compile_with), None, (), {})

    def _run_backward(self, run: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private.current_node() is not None or private.is_tracing():
            return run(roots, *args, **kwargs)  # part of another backward pass, as in checkpointing
        is_scaled, self._next_backward_is_scaled = self._next_backward_is_scaled, False
        with self._bookkeeping("the loss"):
            tensors = [root for root in roots if isinstance(root, Tensor)]
            self._backward_begins(tensors, is_scaled=is_scaled, accumulates=kwargs.get("accumulate_grad", True))
        self._session.attend(stop_again=True)
        self._recorder.tracker.is_scaling = is_scaled
        try:
            return run(roots, *args, **kwargs)
        finally:
            self._recorder.tracker.is_scaling = False

    def _backward_begins(self, roots: list[Tensor], *, is_scaled: bool, accumulates: bool) -> None:
        session, stack = self._session, self._here()
        self._locator.backward_stack = stack
        # Beside an optimizer, torch.autograd.grad is a part of the step, such as a gradient penalty.
        if accumulates or not self._modules.optimizers:
            session.steps.backward_began(stack)
        self.step_marked()
        with private.unobserved():
            if (call := self._recorder.observe(_BACKWARD, roots, sys._getframe())) is None:
                return
            self._recorder.harm.loss(call, is_scaled=is_scaled)
            loss = call.operands[0].elements if call.operands else None
            if self._logged_step != session.steps.current and loss is not None and loss.numel() == 1:
                self._logged_step = session.steps.current
                session.log_step(None if loss.is_complex() or is_scaled else loss.item())

    def _scale(self, scale: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracker = self._recorder.tracker
        tracker.is_scaling = self._next_backward_is_scaled = scaler.is_enabled()
        try:
            return scale(scaler, *args, **kwargs)
        finally:
            tracker.is_scaling = False

    def _make_optimizer(self, initialise: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        with self._bookkeeping("the optimizer"):
            self._modules.optimizers.add(optimizer)

    def _update_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        with self._bookkeeping("the optimizer"):
            self._modules.optimizers.add(optimizer)
            self._recorder.harm.state_changed()
        thread = self._locator.thread
        self._thread.outer_scopes += (thread.scope,)
        thread.scope = self._locator.scope(type(optimizer).__name__, None, Phase.OPTIMIZER)
        self._session.attend(stop_again=True)
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._as_forward(kwargs["closure"])}
        elif len(args) == 2 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
            args = (args[0], self._as_forward(args[1]))
        return args, kwargs

    def _as_forward(self, closure: Function) -> Function:
        steps, thread = self._session.steps, self._locator.thread
        calls = 0

        def run_closure(call: Function, _instance: Any, args: Any, kwargs: Any) -> Any:
            nonlocal calls
            scope, thread.scope = thread.scope, OUTSIDE
            steps.held, calls = calls > 0, calls + 1
            try:
                return call(*args, **kwargs)
            finally:
                thread.scope, steps.held = scope, True

        return wrapt.FunctionWrapper(closure, run_closure)

    def _update_ended(self, *_: Any) -> None:
        *outer, self._locator.thread.scope = self._thread.outer_scopes or (OUTSIDE,)
        self._thread.outer_scopes, self._session.steps.held = tuple(outer), False
        with self._bookkeeping("the optimizer"), private.unobserved():
            self._recorder.harm.sweep()
        self._session.attend()

    def _read_out(self, op: Op, read: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_hidden or not self._session.is_in_window or torch.compiler.is_compiling():
            return read(tensor, *args, **kwargs)
        self._thread.is_hidden = True
        try:
            result = read(tensor, *args, **kwargs)
        finally:
            self._thread.is_hidden = False
        with self._bookkeeping("a read-out"), private.unobserved():
            if self._thread.is_ours and (call := self._recorder.observe(op, [tensor], sys._getframe())):
                self._recorder.harm.read_out(call)
                for operand in call.operands:
                    if operand.memory is not None and op.base == "numpy":
                        operand.memory.is_foreign = True
        self._session.attend()
        return result

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self._bookkeeping("a saved tensor"), private.unobserved():
            self._recorder.tracker.returns.may_be_saved(list(self._recorder.memories.tainted.values()))
        return save(*args, **kwargs)

    def _run_thread(self, run: Function, thread: threading.Thread) -> None:
        self._thread.is_ours = True
        self._switch_mode()
        try:
            run(thread)
        finally:
            private.pop_mode_if_on_top(self._mode)

    def _start_process(self, start: Function, process: Any) -> None:
        with self._bookkeeping("a new process"):
            self._has_children |= not private.loads_data(self._here())
        start(process)


def _tensors_within(named: Mapping[Any, Any], prefix: str = "", depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    for key, value in itertools.islice(named.items(), _MOST_FEEDS):
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif depth and isinstance(value, dict | list | tuple):
            members = value if isinstance(value, dict) else dict(enumerate(value[:_MOST_FEEDS]))
            yield from _tensors_within(members, f"{prefix}{key}.", depth - 1)

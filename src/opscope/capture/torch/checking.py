"""Under `opscope check`, records what runs no op: losses, clearing, who holds each weight, and a model's mode."""

import functools
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opscope.capture.checking.model_notes import ModelNotes, Weight
from opscope.capture.identities import WeakIdentityMap
from opscope.capture.patches import Function, patch
from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch import private
from opscope.capture.torch.backward import BACKWARD, graph_behind
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.modules import Modules, unnamed, variable_name, weights_of
from opscope.capture.torch.ops import Op, pseudo_op
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.storages import has_storage
from opscope.capture.torch.updates import UPDATE
from opscope.recording.vocabulary import Kind, Phase

_CLEARING, _NO_GRAD = pseudo_op("zero_grad", Kind.OTHER), pseudo_op("no_grad", Kind.OTHER)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class CheckingHooks:
    def __init__(self, session: Session, modules: Modules, locator: Locator, recorder: Recorder) -> None:
        self._session, self._modules, self._locator, self._recorder = session, modules, locator, recorder
        self._notes = ModelNotes(session)
        self._built_at: weakref.WeakKeyDictionary[Optimizer, Stack] = weakref.WeakKeyDictionary()
        self._put_in_eval_at: WeakIdentityMap[nn.Module, Stack] = WeakIdentityMap()
        self._called: dict[tuple[int, Stack, bool], weakref.ref[nn.Module]] = {}  # in this step, with its mode
        self._called_in = -1
        self._with_gradient: set[int] = set()  # by id
        self._is_setting_mode = False

    def install(self, undo: ExitStack) -> None:
        patch(undo, *private.RUN_BACKWARD, self._run_backward)
        patch(undo, Optimizer, "__init__", self._make_optimizer)
        patch(undo, nn.Module, "train", self._set_mode)
        for owner in (Optimizer, nn.Module):
            patch(undo, owner, "zero_grad", functools.partial(self._marking, _CLEARING))
        for context in (torch.no_grad, torch.inference_mode):
            patch(undo, context, "__enter__", self._leave_graph)
        private.hide_methods_from_compiler(CheckingHooks)

    def model_called(self, module: nn.Module, stack: Stack) -> None:
        if self._session.is_sampled and torch.is_grad_enabled():
            if self._called_in != self._session.steps.current:
                self._called, self._called_in = {}, self._session.steps.current
            self._called[id(module), stack, module.training] = weakref.ref(module)

    def update_begins(self) -> None:
        self._note_gradients()
        if self._is_watching:
            self._mark(UPDATE)

    def write_weights(self, leaves: Iterable[Tensor] = (), *, is_final: bool = False) -> None:
        """Those that optimizers hold, and the `leaves` of a backward pass."""
        found = {id(leaf): (leaf, self._weight(leaf)) for leaf in leaves}
        for _, weight in found.values():
            weight.has_gradient, weight.is_held = True, False
        for optimizer, stack in list(self._built_at.items()):
            for tensor in (own for own in weights_of(optimizer) if own.requires_grad):
                _, weight = found.setdefault(id(tensor), (tensor, self._weight(tensor)))
                weight.is_held, weight.holder_stack = True, stack
                weight.has_gradient = weight.has_gradient or id(tensor) in self._with_gradient
        for tensor, weight in found.values():
            memories = (self._recorder.memories.find(own) for own in private.unwrapped(tensor) if has_storage(own))
            memory, inner = next(memories, None), next(private.unwrapped(tensor), tensor)
            self._notes.write_weight(weight, memory.producers(inner)[0] if memory else None, is_final=is_final)

    def _weight(self, tensor: Tensor) -> Weight:
        weight = self._notes.weight((id(tensor), tensor.shape), unnamed(tensor))
        if weight.stack is None and (definition := self._modules.definition_of(tensor)):
            weight.name, weight.stack = definition
        elif weight.name == unnamed(tensor):
            weight.name = variable_name(tensor) or weight.name
        weight.is_declared = isinstance(tensor, nn.Parameter)
        return weight

    @property
    def _is_watching(self) -> bool:
        """Whether the program itself is running, outside any backward pass or update."""
        if torch.compiler.is_compiling():
            return False
        thread = self._locator.thread
        is_own = thread.is_ours and not thread.is_hidden and thread.scope.phase is not Phase.OPTIMIZER
        return is_own and self._session.is_in_window and private.current_node() is None and not private.is_tracing()

    def _mark(self, op: Op, tensors: Iterable[Tensor] = ()) -> None:
        with self._session.bookkeeping(f"a call of {op.base}"), private.unobserved():
            self._recorder.mark(op, tensors)

    def _marking(self, op: Op, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching:
            self._note_gradients()
            self._mark(op)
        return call(*args, **kwargs)

    def _leave_graph(self, enter: Function, context: Any) -> Any:
        if torch.is_grad_enabled() and self._is_watching and private.is_tapped():
            self._mark(_NO_GRAD)
        return enter(context)

    def _note_gradients(self) -> None:
        """Before they can be cleared."""
        with self._session.bookkeeping("the gradients"), private.unobserved():
            for optimizer in list(self._built_at):
                waiting = (own for own in weights_of(optimizer) if id(own) not in self._with_gradient)
                self._with_gradient.update([id(own) for own in waiting if own.is_leaf and own.grad is not None])

    def _make_optimizer(self, initialise: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialise(optimizer, *args, **kwargs)
        with self._session.bookkeeping("the optimizer"):
            self._built_at[optimizer] = self._locator.here()

    def _set_mode(self, train: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_setting_mode:
            return train(module, *args, **kwargs)
        self._is_setting_mode = True  # it calls itself for each member
        try:
            result = train(module, *args, **kwargs)
        finally:
            self._is_setting_mode = False
        with self._session.bookkeeping("a model's mode"):
            if not module.training:
                stack = self._locator.here()
                self._put_in_eval_at.update((member, stack) for member in module.modules())
        return result

    def _run_backward(self, run: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [root for root in roots if isinstance(root, Tensor)]
        # A gradient that is itself to be differentiated is a part of some loss, unless `torch.func` takes it.
        is_inner = args[2:3] == (True,) and not kwargs.get("accumulate_grad", True)
        if self._is_watching and not (is_inner and all(next(private.unwrapped(own)) is own for own in tensors)):
            self._mark(BACKWARD, tensors)
            if self._session.is_sampled:
                with self._session.bookkeeping("the weights"), private.unobserved():
                    leaves = [node.variable for node in graph_behind(tensors) if hasattr(node, "variable")]
                    self.write_weights(leaves)
                    self._write_modes({id(leaf) for leaf in leaves})
        return run(roots, *args, **kwargs)

    def _write_modes(self, leaves: set[int]) -> None:
        called = self._called if self._called_in == self._session.steps.current else {}
        for (_, stack, is_training), reference in called.items():
            if (model := reference()) is None:
                continue
            for layer, trained in _layers_with_modes(model, leaves)[:1]:
                self._notes.write_mode(
                    self._modules.label(model),
                    self._modules.label(layer),
                    stack,
                    is_training=is_training or layer.training,
                    set_stack=self._put_in_eval_at.get(model),
                    weights=map(self._weight, trained),
                )


def _layers_with_modes(model: nn.Module, leaves: set[int]) -> list[tuple[nn.Module, list[Tensor]]]:
    """Each with the weights by which it is being trained: a norm's own, and those of the block around a dropout."""
    found: list[tuple[nn.Module, list[Any]]] = []
    for parent in model.modules():
        for layer in parent.children():
            has_statistics = isinstance(layer, _BATCH_NORMS) and layer.track_running_stats
            if has_statistics or (isinstance(layer, _DROPOUTS) and layer.p > 0):
                owner = layer if has_statistics else parent
                if trained := [own for own in owner.parameters() if id(own) in leaves]:
                    found.append((layer, trained))
                    if layer.training:
                        return found[-1:]
    return found

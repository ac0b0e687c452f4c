"""Custom autograd functions and tensor hooks. Their ops are taped, so that a replay calls none of their Python."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.hooks import BackwardHook

from opscope.capture.patches import StandIn, patch
from opscope.capture.torch import private
from opscope.capture.torch.guard.entries import Callback, Custom
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.tape import Tape
from opscope.capture.torch.guard.taper import Taper
from opscope.capture.torch.ops import tensors_in


class Callbacks:
    def __init__(self, taper: Taper, mode: TapingMode) -> None:
        self.modules_change_gradients = False  # in hooks of autograd's nodes, which a replay's graph lacks
        self._taper, self._mode = taper, mode

    def install(self, undo: ExitStack) -> None:
        patch(undo, Function, "apply", self._call_function)
        patch(undo, *private.CUSTOM_BACKWARD, self._backward)
        patch(undo, Tensor, "register_hook", self._register_hook)
        patch(undo, BackwardHook, "__init__", self._make_module_hooks)
        private.leave_uncompiled(self._make_module_hooks.__code__)
        private.leave_patch_uncompiled(vars(Function)["apply"].__func__)
        private.leave_uncompiled(self._call_function.__code__)

    def _call_function(self, apply: Callable[..., Any], kind: type[Function], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or private.compiler_callback():
            return apply(kind, *args, **kwargs)
        return self._apply(MethodType(apply, kind), args, kwargs)

    def _is_taping(self, values: Any) -> bool:
        if self._taper.thread.is_hidden or not self._mode.tap.is_on() or private.is_tracing():
            return False
        is_plain = all(private.is_ordinary(value) for value in values if isinstance(value, Tensor))
        return is_plain and private.transform_in_progress() is None

    def _apply(self, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        taper, custom, opened = self._taper, Custom(), None
        try:
            if not kwargs and self._is_taping(args) and (opened := self._mode.arrive(custom, sys._getframe())):
                with private.unobserved():
                    taper.given(opened, [value if isinstance(value, Tensor) else None for value in args])
        except Exception as error:
            opened = taper.failed(error)  # type: ignore[func-returns-value]
        if not opened:
            return apply(*args, **kwargs)
        try:
            with self._mode.within(opened.tape, custom.entries):
                result = apply(*args)
        except BaseException:
            opened.tape.spell_out_entries()
            opened.add(*custom.entries)
            raise
        try:
            tape, _, entry = opened
            outputs = [value if isinstance(value, Tensor) else None for value in _listed(result)]
            if not all(value is None or private.is_ordinary(value) for value in outputs):
                tape.has_subclass_nodes = True
                tape.spell_out_entries()
                opened.add(*custom.entries)
                return result
            custom.outputs = tape.encode(outputs, custom.entries, entry)
            for node in (value.grad_fn for value in outputs if value is not None):
                if isinstance(node, private.CUSTOM_BACKWARD[0]):
                    tape.functions[node] = custom
            entry.nodes = private.next_node_number()
            taper.close(opened, outputs)
        except Exception as error:
            taper.failed(error)
        return result

    def _backward(self, apply: Callable[..., Any], context: Any, /, *gradients: Any) -> Any:
        tape = self._taper.tape
        if (custom := tape.functions.get(context)) is None:
            return apply(context, *gradients)
        return self._called_back(tape, custom.backward, lambda: apply(context, *gradients), gradients)

    def _register_hook(self, register: Callable[..., Any], tensor: Tensor, hook: Callable[..., Any]) -> Any:
        if torch.compiler.is_compiling() or not callable(hook) or not self._is_taping([tensor]):
            return register(tensor, hook)
        # A leaf outlives the tape, and is alive when its hook runs. It is kept by id, as `swap_tensors` refuses a
        # tensor with a weak reference. Anything else may be gone by then.
        key, leaf = object(), id(tensor) if tensor.is_leaf else None
        made = None if leaf else self._taper.tape.slot_of(tensor)

        def run_hook(call: Callable[..., Any], _instance: Any, args: Any, kwargs: Any) -> Any:
            tape = self._taper.tape
            slot = tape.slot_of_leaf(leaf) if leaf else made
            if slot is None or (leaf and slot.tensor() is None) or private.is_tracing():
                return call(*args, **kwargs)
            slot.hooks = slot.hooks or {}
            return self._called_back(tape, slot.hooks.setdefault(key, []), lambda: call(*args, **kwargs), args)

        return register(tensor, StandIn(hook, run_hook))

    def _make_module_hooks(
        self, initialise: Callable[..., None], own: BackwardHook, /, module: Any, user_hooks: Any, user_pre_hooks: Any
    ) -> None:
        def run(hook: Callable[..., Any], *args: Any) -> Any:
            result = hook(*args)
            self.modules_change_gradients |= result is not None
            return result

        if not torch.compiler.is_compiling():
            user_hooks, user_pre_hooks = (
                [functools.partial(run, hook) for hook in hooks] for hooks in (user_hooks, user_pre_hooks)
            )
        initialise(own, module, user_hooks, user_pre_hooks)

    def _called_back(self, tape: Tape, calls: list[Callback], run: Callable[[], Any], gradients: Any) -> Any:
        taper, callback, backward = self._taper, Callback(), tape.backward_in_progress
        if backward is None:
            return run()
        try:
            callback.given = tape.produced(gradients, backward)
            calls.append(callback)
        except Exception as error:
            taper.failed(error)
        with self._mode.within(tape, callback.entries):
            result = run()
        try:
            callback.returned = tape.encode(_listed(result), callback.entries, backward)
            if tape.blank:
                tape.will_read(tensors_in([result]), callback.entries, backward)
        except Exception as error:
            taper.failed(error)
        return result


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple) else [result]

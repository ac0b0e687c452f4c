"""Under `opscope check`, notes the mode in which Flax's dropout and batch norm are differentiated."""

import functools
import sys
import traceback
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import jax

from opscope.capture.jax import private
from opscope.capture.jax.context import Context
from opscope.capture.patches import Function, after_import, patch
from opscope.capture.stacks import Stack

# The flag that says "not in training", which is given to the call or else to the layer.
_FLAGS = {"Dropout": "deterministic", "BatchNorm": "use_running_average"}


class FlaxModes:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session

    def install(self, undo: ExitStack) -> None:
        for name in ("flax.linen", "flax.nnx"):
            after_import(undo, name, functools.partial(self._install_in, undo))

    def _install_in(self, undo: ExitStack, library: ModuleType) -> None:
        with self._session.feature("jax", "the mode of Flax's layers", hides_harm=False):
            for name, flag in _FLAGS.items():
                patch(undo, getattr(library, name), "__call__", functools.partial(self._call, library, flag))

    def _call(self, library: ModuleType, flag: str, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get(flag, args[1] if len(args) > 1 else None)
        is_off = getattr(layer, flag, None) if given is None else given
        has_mode = isinstance(is_off, bool) and getattr(layer, "rate", None) != 0
        if has_mode and args and private.is_being_differentiated(args[0]):
            with self._session.bookkeeping("a layer's mode"), self._context.hidden():
                self._note(library, layer, is_training=not is_off)
        return call(layer, *args, **kwargs)

    def _note(self, library: ModuleType, layer: Any, *, is_training: bool) -> None:
        is_traced = private.staging_test()()
        if not (is_traced or self._session.is_sampled):
            return
        calls = [
            frame
            for frame, _ in traceback.walk_stack(sys._getframe())
            if isinstance(frame.f_locals.get("self"), library.Module)
        ]
        model, stacks = calls[-1].f_locals["self"] if calls else layer, self._session.stacks
        bound = next((own for frame in calls[::-1] if getattr(own := frame.f_locals["self"], "scope", None)), None)
        weights = bound.variables if bound else library.state(model) if hasattr(library, "state") else {}
        if any(map(private.is_being_differentiated, jax.tree.leaves(weights))):
            stack: Stack = stacks.at(calls[-1].f_back) if calls else stacks.here()
            name, kind = type(model).__name__, type(layer).__name__
            self._context.notes.write_mode(name, kind, stack, is_training=is_training, is_traced=is_traced)

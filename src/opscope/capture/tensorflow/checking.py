"""Under `opscope check`, records which variables are trainable and get gradients, and the mode of Keras's layers."""

import functools
import threading
import weakref
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import tensorflow as tf

from opscope.capture.checking.model_notes import Weight
from opscope.capture.identities import WeakIdentityMap
from opscope.capture.patches import Function, after_import, patch
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.tensors import ValueRecord


class _LayerCall(NamedTuple):
    layer: Any
    stack: Stack
    is_training: bool  # as it was given, or else as its caller was


class _Calls(threading.local):
    running: tuple[_LayerCall, ...] = ()  # from the outermost in


class CheckingHooks:
    def __init__(self, context: Context) -> None:
        self._context, self._session, self._calls = context, context.session, _Calls()
        self._weights: weakref.WeakKeyDictionary[ValueRecord, Weight] = weakref.WeakKeyDictionary()
        self._definitions: WeakIdentityMap[Any, Stack] = WeakIdentityMap()
        self._placed: set[Weight] = set()
        self._of_keras: set[Weight] = set()  # which knows better than TensorFlow whether they are trainable

    def install(self, undo: ExitStack) -> None:
        private.hook(undo, private.TAPE_GRADIENT, self._tape_gradient)
        after_import(undo, private.KERAS_LAYER.partition(":")[0], functools.partial(self._install_in_keras, undo))

    def write_weights(self, *, is_final: bool = False) -> None:
        for known, weight in list(self._weights.items()):
            if weight.is_held or weight.is_declared:
                self._context.notes.write_weight(weight, known.seq, is_final=is_final)

    def _install_in_keras(self, undo: ExitStack, module: ModuleType) -> None:
        with self._session.bookkeeping("Keras's layers"), self._context.feature(undo, "Keras's layers") as hooks:
            if module.backend.backend() == "tensorflow":
                private.hook(hooks, private.KERAS_LAYER, self._call_layer)
                patch(hooks, module.Layer, "__init__", self._make_layer)

    def _make_layer(self, initialise: Function, layer: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(layer, *args, **kwargs)
        with self._session.bookkeeping("a layer's definition"):
            here, running = self._context.locator.here(), self._calls.running
            # A library's layer makes its own parts when it is first called.
            is_part = running and running[-1].stack.user_frame is here.user_frame
            self._definitions[layer] = (self._definitions.get(running[-1].layer) if is_part else None) or here

    def _weight(self, handle: Any) -> Weight | None:
        if type(handle) is not private.EagerTensor or private.dtype_of(handle) != "resource":
            return None
        known = self._context.tensors.find(handle) or self._context.tensors.resource(handle)
        if known not in self._weights:
            self._weights[known] = self._context.notes.weight(object(), known.variable or "a variable")
        self._weights[known].stack = self._weights[known].stack or known.definition
        return self._weights[known]

    def _tape_gradient(
        self, differentiate: Function, tape: Any, targets: Any, sources: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._session.bookkeeping("the weights"):
            for variable in tape.watched_variables() if self._is_news else ():
                if (weight := self._weight(variable.handle)) and weight not in self._of_keras:
                    weight.is_declared = bool(variable.trainable)
        gradients = differentiate(tape, targets, sources, *args, **kwargs)
        with self._session.bookkeeping("the weights"):
            stack = self._context.locator.here()
            for weight, gradient in zip(map(self._weight, sources), gradients, strict=False):
                if weight:
                    weight.is_held, weight.holder_stack = True, stack
                    weight.has_gradient = weight.has_gradient or gradient is not None
        return gradients

    @property
    def _is_news(self) -> bool:
        """A function is traced only once, in whichever step."""
        return self._session.is_sampled or not tf.executing_eagerly()

    def _call_layer(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_news and private.is_taping()) or self._context.locator.thread.is_hidden:
            return call(layer, *args, **kwargs)
        outer = self._calls.running
        given = kwargs.get("training", next((own for own in args[1:2] if isinstance(own, bool)), None))
        is_training = bool(outer and outer[-1].is_training) if given is None else given is not False
        with self._session.bookkeeping("a layer's mode"):
            self._calls.running = (*outer, _LayerCall(layer, self._context.locator.here(), is_training))
        try:
            result = call(layer, *args, **kwargs)
            with self._session.bookkeeping("a layer's mode"):
                self._layer_ran(self._calls.running)
            return result
        finally:
            self._calls.running = outer

    def _layer_ran(self, calls: tuple[_LayerCall, ...]) -> None:
        model, layer = calls[0].layer, calls[-1].layer
        own_weights = self._weights_of(layer)
        if definition := self._definitions.get(layer):
            self._context.notes.write_layer("/".join(own.layer.name for own in calls), definition)
            for weight in (own for own in own_weights if own not in self._placed):
                weight.stack = definition  # that of the innermost layer, which has run first
            self._placed.update(own_weights)
        has_statistics = hasattr(layer, "moving_mean")
        if not (has_statistics or ("Dropout" in type(layer).__name__ and getattr(layer, "rate", 0) != 0)):
            return
        block = layer if has_statistics else calls[-2:][0].layer
        if all(own.layer.trainable for own in calls) and (weights := self._weights_of(block)):
            self._context.notes.write_mode(
                model.name,
                layer.name,
                calls[0].stack,
                is_training=any(own.is_training for own in calls),
                is_traced=not tf.executing_eagerly(),
                weights=weights,
            )

    def _weights_of(self, layer: Any) -> list[Weight]:
        """The trainable ones."""
        found = []
        for variable in layer.weights:
            if weight := self._weight(getattr(variable.value, "handle", None)):
                weight.name, weight.is_declared = variable.path, bool(variable.trainable and layer.trainable)
                self._of_keras.add(weight)
                found += [weight] * weight.is_declared
        return found

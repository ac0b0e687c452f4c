"""Hooks on what is no op: gradients, the making of graph ops, and Keras's layers and loss scaler."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

from opscope.capture.arrays.survey import Feed
from opscope.capture.moment import Scaling
from opscope.capture.scene import Named
from opscope.capture.tensorflow import figures, ops, private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.eager import EagerOps
from opscope.capture.tensorflow.locator import Note
from opscope.capture.tensorflow.tensors import numbers_in
from opscope.recording.vocabulary import Owner

Function = Callable[..., Any]

LOSS = ops.traits_of("gradient")
_IN_KERAS = {
    private.KERAS_LAYER: "Keras's layers",
    private.KERAS_SCALER: "Keras's loss scaler",
    private.KERAS_UPDATE: "Keras's updates",
    private.KERAS_RATE: "Keras's learning rates",
    private.KERAS_OPTIMIZER: "the making of Keras's optimizers",
}


class TrainingHooks:
    def __init__(self, context: Context, eager: EagerOps) -> None:
        self._context, self._eager, self._session, self._locator = context, eager, context.session, context.locator
        self._tensors, self._thread = context.tensors, context.locator.thread
        self._updating: set[int] = set()  # the ids of the optimizers that are at it

    def install(self, undo: ExitStack) -> None:
        self._context.survey.states = self._variables
        private.hook(undo, private.CREATE_GRAPH_OP, self._create_graph_op)
        private.hook(undo, private.RECORD_GRAPH_OP, self._record_graph_op)
        private.hook(undo, private.TAPE_GRADIENT, self._tape_gradient)
        private.hook(undo, private.GRAPH_GRADIENTS, self._graph_gradients)
        private.hook(undo, private.GRAPH_OP_GRADIENT, self._graph_op_gradient)
        for name in private.RECORD_BACKWARD_FUNCTIONS:
            private.hook(undo, name, self._record_backward_function)
        undo.enter_context(private.around_tape_gradients(self._op_gradient))
        with self._context.feature(undo, "the lines within vectorized_map") as hooks:
            private.hook(hooks, private.VECTORIZE_OP, self._vectorize)
        # By their own modules, since `import keras` is still under way when it imports TensorFlow.
        for name, hook in {
            private.KERAS_LAYER: self._call_layer,
            private.KERAS_SCALER: self._scale_loss,
            private.KERAS_UPDATE: self._update,
            private.KERAS_RATE: self._learning_rate,
            private.KERAS_OPTIMIZER: self._make_optimizer,
        }.items():
            install = functools.partial(self._install_in_keras, undo, name, hook)
            wrapt.register_post_import_hook(install, name.partition(":")[0])

    def program_ended(self) -> None:
        """A module that Keras no longer has was waited for in vain."""
        for name, what in _IN_KERAS.items() if "keras" in sys.modules else ():
            with self._session.feature("tensorflow", what, hides_harm=False):
                private.require(name)

    def _install_in_keras(self, undo: ExitStack, name: str, hook: Function, module: ModuleType) -> None:
        if not self._session.is_open:
            return
        with self._session.bookkeeping(_IN_KERAS[name]), self._context.feature(undo, _IN_KERAS[name]) as hooks:
            if module.backend.backend() == "tensorflow":
                private.hook(hooks, name, hook)
                source = Path(module.backend.__file__).parents[1]
                self._session.sources.framework_folders += [
                    f"{source / part}{os.sep}" for part in private.KERAS_PLUMBING
                ]

    def _variables(self) -> list[Named]:
        return [named for known in self._tensors.variables() if (named := known.named())]

    def _vectorize(self, begin: Function, conversion: Any, vectorizer: Any, op: Any, inputs: Any) -> None:
        begin(conversion, vectorizer, op, inputs)
        with self._session.bookkeeping("a vectorized op"):
            self._thread.vectorized = self._locator.note_of(op)

    def _make_optimizer(self, make: Function, /, *args: Any, **kwargs: Any) -> None:
        """One that the user's own line makes will be used. One that comes with a loaded model may not be."""
        with self._session.bookkeeping("an optimizer"):
            frames = [
                frame
                for frame in self._locator.here().frames
                if frame.code.co_name != "__init__" or frame.file.owner == Owner.USER
            ]
            self._context.has_optimizer |= bool(frames) and frames[-1].file.owner == Owner.USER
        make(*args, **kwargs)

    def _update(self, update: Function, optimizer: Any, /, grads: Any, *args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() and not self._thread.is_hidden:
            self._context.backlog.settle()
            with self._session.bookkeeping("an update"), self._context.hidden():
                self._update_begins(grads)
            self._context.run_pending(trains=True)
        self._updating.add(id(optimizer))
        try:
            result = update(optimizer, grads, *args, **kwargs)
        finally:
            self._updating.discard(id(optimizer))
        self._context.catch_up(trains=True)  # or the stop could come in the middle of a checkpoint
        return result

    def _learning_rate(self, find: Function, optimizer: Any) -> Any:
        rate = find(optimizer)
        if id(optimizer) in self._updating and self._is_measuring():
            with self._session.bookkeeping("the learning rate"):
                self._session.step_log.note(self._session.steps.current, learning_rate=figures.eager_figure(rate))
        return rate

    def _is_measuring(self) -> bool:
        return tf.executing_eagerly() and self._session.is_in_window and not self._thread.is_hidden

    def _update_begins(self, gradients: Any) -> None:
        harm = self._context.harm
        harm.update_begins()
        if harm.discards.is_update_at_stake and isinstance(gradients, list | tuple):
            arrays = (own.values if isinstance(own, tf.IndexedSlices) else own for own in gradients if own is not None)
            harm.discards.updated(is_zero=not any(np.asarray(own).any() for own in arrays))

    def _create_graph_op(self, create: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        op = create(graph, *args, **kwargs)
        with self._session.bookkeeping("a graph's op"):
            note = self._locator.note(op.name, op.type, self._locator.here())
            notes = self._locator.notes_of(graph)
            notes.by_op[op.name] = note
            notes.is_new |= graph.version == 1
        return op

    def _record_graph_op(self, record: Function, op_type: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        if private.is_taping() and outputs and tf.is_symbolic_tensor(outputs[0]):
            with self._session.bookkeeping("a graph's op"):
                if note := self._locator.note_of(outputs[0].op):
                    self._locator.forward_ops.add(attributes, note)
        record(op_type, inputs, attributes, outputs)

    def _op_gradient(self, differentiate: Function, op_type: str, attributes: Any, *args: Any) -> Any:
        return self._locator.in_gradient(
            self._locator.forward_ops.find(attributes), differentiate, op_type, attributes, *args
        )

    def _graph_op_gradient(self, differentiate: Function, scope: str, op: Any, *args: Any) -> Any:
        forward = self._thread.forward
        with self._session.bookkeeping("a gradient"):
            forward = self._locator.note_of(op, forward or self._here(op.type))
        return self._locator.in_gradient(forward, differentiate, scope, op, *args)

    def _record_backward_function(
        self,
        record: Function,
        op_type: Any,
        outputs: Any,
        inputs: Any,
        backward_function: Function,
        *rest: Any,
        **options: Any,
    ) -> Any:
        """How a custom gradient or a function call goes on a tape."""
        if not private.is_taping() or op_type == "_copy":
            return record(op_type, outputs, inputs, backward_function, *rest, **options)
        forward = None
        with self._session.bookkeeping("a custom gradient"):
            forward = self._here(tf.compat.as_str(op_type))

        def differentiate(*gradients: Any) -> Any:
            return self._locator.in_gradient(forward, backward_function, *gradients)

        return record(op_type, outputs, inputs, differentiate, *rest, **options)

    def _tape_gradient(
        self, differentiate: Function, tape: Any, targets: Any, sources: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._context.backlog.settle()  # a gradient op needs the site of its forward op
        if not self._thread.is_backward and not self._thread.is_hidden:
            self._differentiating(targets)
        gradients = self._locator.in_gradient(None, differentiate, tape, targets, sources, *args, **kwargs)
        if not self._thread.is_backward:
            self._note_parameters(
                [own for own, gradient in zip(sources, gradients, strict=False) if gradient is not None]
            )
            self._note_gradients([own for handle, own in zip(sources, gradients, strict=False) if _is_handle(handle)])
        if tf.executing_eagerly() and not self._thread.is_backward:
            self._context.run_pending(trains=True)
        return gradients

    def _note_parameters(self, sources: list[Any]) -> None:
        with self._session.bookkeeping("the parameters"):
            self._context.harm.discards.gradient_count = len(sources)
            handles = (
                own for own in sources if type(own) is private.EagerTensor and private.dtype_of(own) == "resource"
            )
            self._context.tracker.parameters.update(
                self._tensors.find(own) or self._tensors.resource(own) for own in handles
            )

    def _note_gradients(self, gradients: list[Any]) -> None:
        if (tensors := figures.elements_of(gradients)) and not self._thread.is_replica:
            with self._session.bookkeeping("the gradient norm"):
                if all(map(tf.is_symbolic_tensor, tensors)):
                    self._locator.notes_of(tensors[0].graph).gradients = tuple(own.name for own in tensors)
                elif self._is_measuring():
                    self._session.step_log.note(self._session.steps.current, gradient_norm=figures.eager_norm(tensors))

    def _graph_gradients(self, differentiate: Function, targets: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("src_graph") is None and not self._thread.is_backward:  # or TensorFlow is asking for itself
            self._differentiating(tf.nest.flatten(targets))
        return self._locator.in_gradient(self._thread.forward, differentiate, targets, *args, **kwargs)

    def _differentiating(self, targets: list[Any]) -> None:
        session, is_eager = self._session, tf.executing_eagerly()
        with session.bookkeeping("a loss"):
            stack = self._locator.here()
            for target in filter(tf.is_symbolic_tensor, targets):
                self._locator.notes_of(target.graph).losses[target.name] = self._here(LOSS.type.op)
            if is_eager:
                session.steps.backward_began(stack)
                self._context.journal.gradient_began()
                self._context.scaling.gradient_began()
            for target in targets if is_eager and session.is_in_window else ():
                if type(target) is not private.EagerTensor or (array := numbers_in(target)) is None:
                    continue
                known = self._tensors.get(target, stack)
                session.check_count += 1
                event = self._eager.mark(LOSS, () if known.seq is None else (known.seq,), stack)
                if array.size == 1 and array.dtype.kind != "c" and not self._thread.replica:
                    session.log_step(float(array.item()))
                if known.taint:
                    self._context.check_loss(known.taint, array.size, event)
        if is_eager:
            self._context.model_ran()
            self._context.run_pending(trains=True)

    def _call_layer(self, call: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        outer = thread.module
        if outer is None and not thread.is_backward and not thread.is_hidden and tf.executing_eagerly():
            self._model_called(layer, args, kwargs)
        thread.module = f"{outer}/{layer.name}" if outer else layer.name
        try:
            return call(layer, *args, **kwargs)
        finally:
            thread.module = outer

    def _model_called(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        session = self._session
        named = [*((f"args[{at}]", value) for at, value in enumerate(args)), *kwargs.items()]
        leaves = [(name, leaf) for name, value in named for leaf in tf.nest.flatten(value)]
        if any(type(leaf).__name__ == "KerasTensor" for _, leaf in leaves):
            return  # the model is only being put together
        with session.bookkeeping("a call of a model"):
            stack = self._locator.here()
            session.steps.model_called(
                stack, id(layer), expects_backward=private.is_taping(), will_train=self._context.will_train(stack)
            )
            given = [(name, own) for name, own in leaves if session.is_in_window and type(own) is private.EagerTensor]
            feeds = [(self._tensors.get(leaf, stack, is_feed=True).seq, name, leaf) for name, leaf in given]
            self._context.events.add_feeds([feed[:2] for feed in feeds])
            self._context.survey.feeds = lambda: [Feed(seq, name, numbers_in(leaf)) for seq, name, leaf in feeds]
        self._context.model_ran()
        self._context.run_pending(trains=private.is_taping())

    def _scale_loss(self, scale: Function, scaler: Any, loss: Any) -> Any:
        self._context.clock.scaling, self._context.scaling.is_undecided = Scaling.EVERY_GRADIENT, False
        self._context.tracker.scalers.add(scaler)
        if self._is_measuring():
            with self._session.bookkeeping("the loss scale"):
                factor = figures.eager_figure(scaler.dynamic_scale if scaler.built else scaler.initial_scale)
                self._session.step_log.scaled(self._session.steps.current, factor)
        scaled = scale(scaler, loss)
        if tf.is_symbolic_tensor(scaled) and scaled.op.type == "Mul":
            with self._session.bookkeeping("the loss scale"):
                self._locator.notes_of(scaled.graph).scaling = tuple(own.name for own in scaled.op.inputs)
        return scaled

    def _here(self, op_type: str) -> Note:
        return self._locator.note("", op_type, self._locator.here())


def _is_handle(source: Any) -> bool:
    """Of a variable, which tells its gradient from that of an input."""
    return bool(getattr(source, "dtype", None) == tf.resource)

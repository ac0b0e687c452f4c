"""Keeps the batch of each step of Keras's `fit`. A stop saves it with the variables, and a retry puts both back."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from opscope.capture.patches import Function, after_import, patch
from opscope.capture.retry.calls import checksum, note_program, save_call, saved_arrays
from opscope.capture.retry.saving import keeping, not_saved
from opscope.capture.retry.trial import Trial
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.context import Context
from opscope.recording.saved_step import INPUTS, OPTIMIZER, WEIGHTS

_SEED = "seed_generator_state"
_DRAWING = ("Random", "TruncatedNormal", "Multinomial")


class _Step(NamedTuple):
    model: Any
    run: Any
    batch: Any
    seeds: dict[str, Any]  # which the call advances
    updates: int  # at most so many had been made


class SavedFits:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session
        self._trial = Trial.active if Trial.active and Trial.active.session is self._session else None
        self._is_making = False
        self._last: _Step | None = None
        self._seeds: dict[str, Any] = {}
        self._count = 0

    def install(self, undo: ExitStack) -> None:
        if self._trial or (self._session.options.max_state and not self._session.options.keep_going):
            after_import(undo, private.KERAS_TRAINER_MODULE, functools.partial(self._hook, undo))
            self._session.step_savers.append(self._save)
            undo.callback(self._forget)

    def _hook(self, undo: ExitStack, module: ModuleType) -> None:
        with suppress(AttributeError):  # on such a release no step is saved, and a retry says so
            patch(undo, *private.keras_step_wrapping(module), self._wrap_step)
            patch(undo, private.keras_step_wrapping(module)[0], "make_train_function", self._make)

    def _make(self, make: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._is_making = True
        try:
            return make(*args, **kwargs)
        finally:
            self._is_making = False

    def _wrap_step(self, wrap: Function, model: Any, run: Any) -> Any:
        if not self._is_making or model.steps_per_execution != 1 or tf.distribute.has_strategy():
            return wrap(model, run)

        def step(batch: Any) -> Any:
            if not (self._session.is_open and tf.executing_eagerly()) or self._session.is_stopping:
                return run(batch)
            return self._retry(self._trial, model, run, batch) if self._trial else self._keep(model, run, batch)

        return wrap(model, tf.autograph.experimental.do_not_convert(step))

    def _keep(self, model: Any, run: Any, batch: Any) -> Any:
        self._session.save_step()  # of a bad loss, for which a scaler has skipped the update
        with keeping(self._session, self._forget), self._context.hidden():
            last = self._last if self._last and self._last.run is run else None
            if self._count < 2 or not last:  # the first step may build the model
                self._seeds = {name: own for name, own in _variables(model).items() if _SEED in name}
            self._count = self._count + 1 if last else 1
            updates = last.updates + 1 if last else int(model.optimizer.iterations.numpy())
            self._last = _Step(model, run, batch, {name: own.numpy() for name, own in self._seeds.items()}, updates)
        return run(batch)

    def _save(self, step: int) -> None:
        if self._last is None:
            return
        model, run, batch, seeds, updates = self._last
        with keeping(self._session, self._forget), private.eager_mode():
            if not all(isinstance(own, tf.Tensor) and own.dtype != tf.string for own in _parts(batch).values()):
                return not_saved(self._session, "the batch holds text, or is ragged, sparse or spread over replicas")
            groups = {
                INPUTS: {name: own.numpy() for name, own in _parts(batch).items()},
                WEIGHTS: {name: np.asarray(own.numpy()) for name, own in _variables(model).items()} | seeds,
                OPTIMIZER: {name: np.asarray(own.numpy()) for name, own in _named(model.optimizer.variables).items()},
            }
            sizes = {name: own.shape[:1] for name, own in groups[INPUTS].items()}
            doubts = list(_doubts(model, graph := _graph(run, batch)))
            if int(model.optimizer.iterations.numpy()) > updates:
                doubts.append("an update had been applied by the time of the harm, so the weights are from after it")
            if spoilt := self._session.facts.get("spoilt"):
                doubts.append(f"the stop could not put back {spoilt[0]}")
            save_call(self._session, step, groups, doubts, program=_checksum(graph), sizes=sizes)

    def _retry(self, trial: Trial, model: Any, run: Any, batch: Any) -> Any:
        with trial.guarded(), self._context.hidden():
            private.build_keras_model(model, batch)
            variables, parts = _variables(model) | _named(model.optimizer.variables), _parts(batch)
            # The size of a batch is its own, as the last of an epoch may be short.
            sizes = {name: [*trial.saved["sizes"].get(name, ()), *own.shape[1:]] for name, own in parts.items()}
            if arrays := saved_arrays(trial, {name: own.shape for name, own in variables.items()} | sizes):
                for name, variable in variables.items():
                    variable.assign(arrays[name])
                saved = iter(tf.constant(arrays[name], own.dtype) for name, own in parts.items())
                batch = tf.nest.map_structure(lambda own: None if own is None else next(saved), batch)
                trial.when_ending.append(lambda: note_program(trial, _checksum(_graph(run, batch))))
        self._context.run_pending()
        logs = run(batch)
        trial.finish()
        self._context.run_pending()
        return logs

    def _forget(self) -> None:
        self._last, self._seeds = None, {}


def _parts(batch: Any) -> dict[str, Any]:
    return {f"batch[{at}]": own for at, own in enumerate(tf.nest.flatten(batch)) if own is not None}


def _variables(model: Any) -> dict[str, Any]:
    """Without the metrics' totals."""
    metrics = set(map(id, model.metrics_variables))
    return _named([own for own in model.variables if id(own) not in metrics])


def _named(variables: list[Any]) -> dict[str, Any]:
    counts, named = Counter[str](), {}
    for variable in variables:
        counts[name := variable.path] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = variable
    return named


def _graph(run: Any, batch: Any) -> Any:
    return run.get_concrete_function(batch).graph if hasattr(run, "get_concrete_function") else None


def _checksum(graph: Any) -> int:
    ops = graph.get_operations() if graph else []
    return checksum(" ".join(f"{op.type} {op.get_attr('value') if op.type == 'Const' else ''}" for op in ops))


def _doubts(model: Any, graph: Any) -> Iterator[str]:
    if graph is None:
        yield "the model ran eagerly, so the step may read Python values that were not kept"
        return
    known = {id(own.value) for own in (*model.variables, *model.optimizer.variables, *model.metrics_variables)}
    if (other := next((own for own in graph.variables if id(own) not in known), None)) is not None:
        yield f"the step reads the variable {other.name}, which is no part of the model and was not kept"
    if op := next((own for own in graph.get_operations() if own.type.startswith(_DRAWING)), None):
        yield f"the step's {op.type} draws from TensorFlow's own random state, which cannot be saved"

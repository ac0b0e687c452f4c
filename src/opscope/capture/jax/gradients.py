"""Hooks in differentiation, which tell the loss, the parameters and the start of a step."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import numpy as np

from opscope.capture.arrays.values import is_float
from opscope.capture.jax import primitives, private
from opscope.capture.jax.context import Context
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.op_location import LOSS_SCOPE
from opscope.capture.jax.value_records import to_host
from opscope.capture.patches import patch, patch_item
from opscope.recording.summary import UNMEASURED
from opscope.recording.vocabulary import Phase

Function = Callable[..., Any]


class GradientHooks:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session

    def install(self, undo: ExitStack) -> None:
        patch(undo, *private.LINEARIZE, self._linearize)
        patch(undo, *private.LOWER, _lower_unmarked)
        patch_item(undo, private.TRANSPOSE_RULES, private.CUSTOM_BACKWARD, _run_custom_backward)
        for primitive, callee_of in private.LINEARIZED_CALLS.items():
            patch_item(undo, private.LINEARIZE_RULES, primitive, functools.partial(self._linearize_call, callee_of))

    def _linearize(self, linearize: Function, function: Function, primals: Any, /, **options: Any) -> Any:
        """`grad` and `vjp` come here. The loss is the function's result, if that is one number."""
        if self._context.is_aside() or not options.get("is_vjp"):
            return linearize(function, primals, **options)
        self._context.harm.discards.gradient_count = len(primals)
        if not private.is_staging():
            with self._session.bookkeeping("a gradient"):
                self._begin(function, primals)
            self._context.run_pending(trains=True)
        linearized = linearize(function, primals, **options)
        results = list(linearized[0])
        if len(results) == 1 and np.ndim(results[0]) == 0 and is_float(str(getattr(results[0], "dtype", None))):
            self._mark_loss(results[0])
        return linearized

    def _begin(self, function: Function, primals: Any) -> None:
        context, spot = self._context, self._context.locator.here()
        if spot is None or spot.where.is_differentiated or spot.where.is_transposed:
            return
        context.gradient_began(spot)
        context.scaling.gradient_began()
        records = [context.records.find(value) for value in primals]
        if any(record and not record.parameter for record in records):
            paths = [path for path, _ in jax.tree.flatten_with_path(primals.unflatten())[0]]
            for record, path in zip(records, paths, strict=False):
                if record:
                    record.parameter = f"the parameter {jax.tree_util.keystr(path[1:])}" if path[1:] else "a parameter"
                    record.is_gradient = False
        for value, record in zip(primals, records, strict=True):
            if record and record.taint and record.parameter:
                context.taken_up(value, record.taint, record.parameter)

    def _mark_loss(self, loss: Any) -> None:
        if private.is_being_differentiated(loss):
            return  # a gradient within the function that is being differentiated
        if isinstance(loss, jax.core.Tracer):
            # An unused op that every transformation knows, and that is never compiled. Its scope is the mark.
            with jax.named_scope(LOSS_SCOPE):
                jax.lax.neg(loss)
            return
        with self._context.hidden(), self._session.bookkeeping("a loss"):
            spot = self._context.locator.here()
            if spot and self._session.is_in_window:
                check_loss(self._context, loss, spot)
        self._context.run_pending(trains=True)

    def _linearize_call(self, callee_of: Function, rule: Function, /, *args: Any, **params: Any) -> Any:
        thread = self._context.thread
        thread.primal_count = len(callee_of(params).out_avals)
        try:
            return rule(*args, **params)
        finally:
            thread.primal_count = None


def check_loss(context: Context, loss: Any, spot: Spot) -> None:
    """Of a gradient that is taken eagerly."""
    if spot.where.is_differentiated or (array := to_host(loss)) is None:
        return
    with context.session.lock:
        context.log_loss(float(array.real) if array.ndim == 0 else None)
        if (record := context.records.find(loss)) and record.taint and record.seq is not None:
            site = context.locator.only_site(spot, primitives.traits_of("grad").type, Phase.FORWARD, None)
            seq = context.events.add(site, (record.seq,), None, None, UNMEASURED, [])
            context.harm.loss(record.taint, array.size, (seq, site))


def _lower_unmarked(lower: Function, /, ctx: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
    """JAX leaves dead code in a `while`, so the mark of a loss there would reach what the program exports."""
    return lower(ctx, private.without_scope(jaxpr, LOSS_SCOPE), *args, **kwargs)


def _run_custom_backward(transpose: Function, /, *args: Any, **params: Any) -> Any:
    """JAX credits the ops of a hand-written backward rule to the forward call, which would hide the rule's lines."""
    if private.source_file(params["bwd"]).startswith(private.FOLDER):
        return transpose(*args, **params)
    with private.own_traceback():
        return transpose(*args, **params)

"""Hooks in differentiation, which tell the loss, the parameters and the start of a step."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import cond_p, custom_lin_p, jit_p, scan_p
from jax.interpreters import partial_eval

from opscope.capture.arrays.values import is_float
from opscope.capture.jax import primitives, private
from opscope.capture.jax.checking import mark_weights, write_eager_weights
from opscope.capture.jax.context import Context
from opscope.capture.jax.features import Need
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.op_location import LOSS_SCOPE
from opscope.capture.jax.value_records import to_host
from opscope.capture.patches import patch, patch_item
from opscope.capture.scene import Named
from opscope.recording.summary import UNMEASURED
from opscope.recording.vocabulary import Phase

Function = Callable[..., Any]


class GradientHooks:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session

    def install(self, undo: ExitStack) -> None:
        hooking = self._context.features.hooking
        with hooking("losses and steps", Need.GRADIENT, hides_harm=True):
            patch(undo, *private.vjp(), functools.partial(self._vjp, private.staging_test()))
        with hooking("the factors of a derivative", Need.NON_FINITE_VALUE, hides_harm=False):
            for primitive in (jit_p, scan_p, cond_p):  # which return what the gradient needs after their results
                patch_item(undo, private.linearization_rules(), primitive, self._linearize_call)
        with hooking("the lines of a custom backward rule", Need.NON_FINITE_VALUE, hides_harm=False):
            patch_item(undo, private.transpose_rules(custom_lin_p), custom_lin_p, _run_custom_backward)
        with suppress(AttributeError):  # what is recorded does not depend on it
            patch(undo, *private.lowering(), _lower_unmarked)
        with suppress(AttributeError):  # older releases lack it, and drop nothing there
            patch(undo, *private.expansion(), self._expand)
            if partial_eval.dce_rules.setdefault(jax.lax.neg_p, self._keep_mark) == self._keep_mark:
                undo.callback(partial_eval.dce_rules.pop, jax.lax.neg_p)

    def _vjp(self, is_staging: Callable[[], bool], vjp: Function, /, *args: Any, **options: Any) -> Any:
        """`grad` comes here too. The loss is the function's result, if that is one number."""
        if self._context.is_aside():
            return vjp(*args, **options)
        self._context.harm.discards.gradient_count = len(jax.tree.leaves(args[1:]))
        if not is_staging():
            with self._session.bookkeeping("a gradient"):
                self._begin(args[1:])
            self._context.run_pending(trains=True)
        elif self._session.options.checks:
            mark_weights(args[1:])
        returned = vjp(*args, **options)
        results = jax.tree.leaves(returned[0])
        if len(results) == 1 and np.ndim(results[0]) == 0 and is_float(str(getattr(results[0], "dtype", None))):
            self._mark_loss(results[0])
        return returned

    def _begin(self, primals: tuple[Any, ...]) -> None:
        context, spot = self._context, self._context.locator.here()
        if spot is None or spot.where.is_differentiated or spot.where.is_transposed:
            return
        context.gradient_began(spot)
        context.scaling.gradient_began()
        if self._session.is_sampled:
            write_eager_weights(context, spot, primals)
        values = jax.tree.leaves(primals)
        records = [context.records.find(value) for value in values]
        if any(record and not record.parameter for record in records):
            for record, (path, _) in zip(records, jax.tree.leaves_with_path(primals), strict=True):
                if record:
                    record.parameter = f"the parameter {jax.tree_util.keystr(path[1:])}" if path[1:] else "a parameter"
                    record.is_gradient = False
        context.survey.states = lambda: [
            Named(own.parameter, "parameter", own.seq)
            for own in records
            if own and own.parameter and own.seq is not None
        ]
        for value, record in zip(values, records, strict=True):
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

    def _expand(self, expand: Function, /, *args: Any, **options: Any) -> Any:
        """JAX drops dead code before it expands an op such as `searchsorted`, and the mark of a loss is dead code."""
        thread = self._context.thread
        was_expanding, thread.is_expanding = thread.is_expanding, True
        try:
            return expand(*args, **options)
        finally:
            thread.is_expanding = was_expanding

    def _keep_mark(self, is_used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        equation = rest[-1]
        is_kept = is_used[0] or (self._context.thread.is_expanding and private.is_in_scope(equation, LOSS_SCOPE))
        return [is_kept], equation if is_kept else None

    def _linearize_call(self, rule: Function, /, *args: Any, **params: Any) -> Any:
        thread = self._context.thread
        thread.primal_count = next((len(callee.outvars) for callee in private.jaxprs_in(params)), None)
        try:
            return rule(*args, **params)
        finally:
            thread.primal_count = None


def check_loss(context: Context, loss: Any, spot: Spot) -> None:
    """Of a gradient that is taken eagerly."""
    if spot.where.is_differentiated or spot.where.weight is not None or (array := to_host(loss)) is None:
        return
    with context.session.lock:
        context.log_loss(float(array.real) if array.ndim == 0 else None)
        record = context.records.find(loss)
        if record and record.seq is not None and (record.taint or context.session.options.checks):
            site = context.locator.only_site(spot, primitives.traits_of("grad").type, Phase.FORWARD, None)
            seq = context.events.add(site, (record.seq,), None, None, UNMEASURED, [])
            if record.taint:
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

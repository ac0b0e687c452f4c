"""Attaches to JAX: leads every call to the dispatcher, and watches the ways by which values come and go."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core.primitives import jit_p

from opscope.capture.arrays.values import in_own_memory
from opscope.capture.jax import primitives, private
from opscope.capture.jax.ahead_of_time import AheadOfTime
from opscope.capture.jax.context import Context
from opscope.capture.jax.dispatch import Dispatcher
from opscope.capture.jax.eager import EagerOp
from opscope.capture.jax.features import Need
from opscope.capture.jax.flax_modes import FlaxModes
from opscope.capture.jax.gradients import GradientHooks
from opscope.capture.jax.op_location import ALLOWED_SCOPE
from opscope.capture.jax.read_outs import ReadOuts
from opscope.capture.patches import patch, patch_item
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stop import Rollback

Function = Callable[..., Any]

source_info_util.register_exclusion(OWN_FOLDER)  # JAX's errors name the innermost line outside such folders


class JaxAdapter:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session = session
        context = self._context = Context(session, lambda: ReadOuts(context).install(undo))
        self._dispatcher = Dispatcher(context)
        self._transfer = EagerOp(context, primitives.traits_of("device_put"), ["x"], None)
        session.sources.framework_folders.append(private.FOLDER)
        session.facts["versions"]["jax"] = jax.__version__
        session.allowance_marks.append(lambda: jax.named_scope(ALLOWED_SCOPE))
        patch(undo, *private.CALL, self._call)
        with context.features.hooking("`device_put`", Need.NON_FINITE_VALUE, hides_harm=True):
            patch(undo, *private.device_put(), self._device_put)
        with context.features.hooking("the lines of an inlined function", Need.NON_FINITE_VALUE, hides_harm=False):
            patch_item(undo, private.staging_rules(), jit_p, _stage_call)
        GradientHooks(context).install(undo)
        if session.options.checks:
            FlaxModes(context).install(undo)
        AheadOfTime(context, self._dispatcher).install(undo)
        with suppress(AttributeError):  # it only saves time
            private.shorten_python_path(undo, self._dispatcher.call)
        private.forget_cached_calls()

    def step_began(self) -> None:
        context = self._context
        if not context.locator.has_spots:  # JAX is only imported, as it is by TensorFlow
            return
        context.backlog.settle()
        context.updates.step_ended(has_optimizer=context.has_optimizer)
        context.step_ended()
        if not (context.journal.is_idle or context.updates):
            context.journal.step_began(keeps_damage=context.updates.is_unsettled)

    def step_marked(self) -> None:
        pass

    def unobserved(self) -> AbstractContextManager[None]:
        return self._context.hidden()

    def roll_back(self) -> Rollback:
        self._context.backlog.settle()
        rollback = self._context.journal.roll_back()
        private.reattach_keras_variables(sys._getframe())
        return rollback

    def finish(self, failure: BaseException | None) -> None:
        context, harm = self._context, self._context.harm
        context.backlog.settle()
        context.updates.settle(is_last=True)
        if isinstance(failure, FloatingPointError):
            for record in filter(None, map(context.records.find, self._dispatcher.refused)):
                if record.taint and record.taint.parts:
                    harm.refused(record.taint.flows, (record.taint.flows[0].seq, record.taint.flows[0].site))
        harm.program_ended(failure)
        if self._session.facts["framework"] == "jax":
            names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
            flags = {name: getattr(jax.config, name, None) for name in (*names, "jax_threefry_partitionable")}
            self._session.facts["settings"] = flags | {"XLA_FLAGS": os.environ.get("XLA_FLAGS")}

    def _call(self, _call: Function, /, *arguments: Any, **params: Any) -> Any:
        return private.as_uncached(self._dispatcher.call(arguments, params))

    def _device_put(self, put: Function, /, *values: Any, **options: Any) -> Any:
        context, session = self._context, self._session
        if context.is_aside():
            return put(*values, **options)
        with context.hidden():
            if context.backlog.is_needed:
                values = tuple(map(in_own_memory, values))  # which the results may share
            results = put(*values, **options)
            with session.bookkeeping("device_put"):
                if spot := context.locator.here():
                    session.steps.visit(spot.stack)
                    for value, result in zip(values, results, strict=True) if session.is_in_window else ():
                        if result is not value:
                            self._transfer.record(spot, [value], [result])
        context.run_pending()
        return results


def _stage_call(stage: Function, /, *arguments: Any, **params: Any) -> Any:
    """Inlining credits every op to the call, which would hide the lines of a function of the program's."""
    if private.is_inlined_when_traced(params) and not private.source_file(params["jaxpr"]).startswith(private.FOLDER):
        params["inline"] = private.default_params()["inline"]
    return stage(*arguments, **params)

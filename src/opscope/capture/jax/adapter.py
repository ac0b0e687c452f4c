"""Attaches to JAX: leads every call to the dispatcher, and watches the ways by which values come and go."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import jax

from opscope.capture.arrays.values import in_own_memory
from opscope.capture.jax import primitives, private
from opscope.capture.jax.ahead_of_time import AheadOfTime
from opscope.capture.jax.dispatch import Dispatcher
from opscope.capture.jax.eager import EagerOp
from opscope.capture.jax.gradients import GradientHooks
from opscope.capture.jax.kit import Kit
from opscope.capture.jax.read_outs import ReadOuts
from opscope.capture.jax.whereabouts import ALLOWED_SCOPE
from opscope.capture.patches import patch, patch_item
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stop import Rollback

Function = Callable[..., Any]

private.exclude_from_messages(OWN_FOLDER)


class JaxAdapter:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        self._session = session
        kit = self._kit = Kit(session, lambda: ReadOuts(kit).install(undo))
        self._dispatcher = Dispatcher(kit)
        self._transfer = EagerOp(kit, primitives.traits_of("device_put"), ["x"], None)
        session.sources.framework_folders.append(private.FOLDER)
        session.facts["versions"]["jax"] = jax.__version__
        session.allowance_marks.append(lambda: jax.named_scope(ALLOWED_SCOPE))
        patch(undo, *private.CALL, self._call)
        patch(undo, *private.DEVICE_PUT, self._device_put)
        patch_item(undo, private.STAGING_RULES, private.JIT, _stage_call)
        GradientHooks(kit).install(undo)
        AheadOfTime(kit, self._dispatcher).install(undo)
        private.shorten_python_path(undo, self._dispatcher.call)
        private.forget_cached_calls()

    def step_began(self) -> None:
        self._kit.backlog.settle()
        self._kit.updates.settle()
        self._kit.journal.step_began()

    def step_marked(self) -> None:
        pass

    def unobserved(self) -> AbstractContextManager[None]:
        return self._kit.hidden()

    def roll_back(self) -> Rollback:
        self._kit.backlog.settle()
        rollback = self._kit.journal.roll_back()
        private.reattach_keras_variables(sys._getframe())
        return rollback

    def finish(self, failure: BaseException | None) -> None:
        kit, harm = self._kit, self._kit.follower.harm
        kit.backlog.settle()
        kit.updates.settle(is_last=True)
        if isinstance(failure, FloatingPointError):
            for note in filter(None, map(kit.notes.find, self._dispatcher.refused)):
                if note.taint and note.taint.strands:
                    harm.refused(note.taint, (note.taint.flows[0].seq, note.taint.flows[0].site))
        harm.program_ended(failure)
        if self._session.facts["framework"] == "jax":
            names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
            flags = {name: getattr(jax.config, name) for name in (*names, "jax_threefry_partitionable")}
            self._session.facts["settings"] = flags | {"XLA_FLAGS": os.environ.get("XLA_FLAGS")}

    def _call(self, _call: Function, /, *arguments: Any, **params: Any) -> Any:
        return private.as_uncached(self._dispatcher.call(arguments, params))

    def _device_put(self, put: Function, /, *values: Any, **options: Any) -> Any:
        kit, session = self._kit, self._session
        if kit.is_aside():
            return put(*values, **options)
        with kit.hidden():
            if kit.backlog.is_needed:
                values = tuple(map(in_own_memory, values))  # which the results may share
            results = put(*values, **options)
            with session.bookkeeping("device_put"):
                if spot := kit.locator.here():
                    session.steps.visit(spot.stack)
                    for value, result in zip(values, results, strict=True) if session.is_in_window else ():
                        if result is not value:
                            self._transfer.record(spot, [value], [result])
        kit.attend()
        return results


def _stage_call(stage: Function, /, *arguments: Any, **params: Any) -> Any:
    """Inlining credits every op to the call, which would hide the lines of a function of the program's."""
    if params["inline"] and not private.source_file(params["jaxpr"].jaxpr).startswith(private.FOLDER):
        params["inline"] = False
    return stage(*arguments, **params)

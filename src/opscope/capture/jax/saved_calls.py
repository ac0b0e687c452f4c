"""Keeps the arguments of a jitted training step that has gone wrong, and gives them to today's in a retry."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opscope.capture.jax import private
from opscope.capture.jax.compiled import CompiledFunction, Notes
from opscope.capture.jax.plan import Plan
from opscope.capture.retry.calls import checksum, note_program, save_call, saved_arrays
from opscope.capture.retry.saving import Arrays, keeping, not_saved
from opscope.capture.retry.trial import Trial
from opscope.capture.session import Session
from opscope.recording.saved_step import INPUTS, OPTIMIZER, WEIGHTS


class SavedCalls:
    """A healthy call leaves nothing here."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._trial = Trial.active if Trial.active and Trial.active.session is session else None
        self._is_on = bool(session.options.max_state) and not session.options.keep_going
        self._first: int | None = None  # the id of the first function that trained
        self._kept: tuple[int, dict[str, Arrays], list[str], dict[str, Any]] | None = None
        session.step_savers.append(self._save)

    def arguments_for(self, function: CompiledFunction, params: private.Params, given: Sequence[Any]) -> Sequence[Any]:
        trial = self._trial
        if trial is None or trial.has_begun or not function.plan.roles.has_gradient:
            return given
        with trial.guarded():
            names = _names(function.plan)
            if arrays := saved_arrays(
                trial, {name: np.shape(_bits(own)) for name, own in zip(names, given, strict=True)}
            ):
                note_program(trial, checksum(str(params["jaxpr"])))
                today, saved = _constants(function.plan), trial.saved["constants"]
                if any(shape in saved and own != saved[shape] for shape, own in today.items()):
                    trial.findings.doubts.append("an array that the step closes over has other values than it had")
                trial.when_step_ended = trial.finish
                return [_like(own, arrays[name]) for name, own in zip(names, given, strict=True)]
        return given

    def ran(self, function: CompiledFunction, params: private.Params, given: Sequence[Any], notes: Notes) -> None:
        session, plan = self._session, function.plan
        if not plan.roles.has_gradient:
            return
        self._first = self._first or id(function)
        taints = [own.taint for own in notes.results if own.taint]
        is_bad = session.is_stopping or any(flow.is_unintended for taint in taints for flow in taint.flows)
        if self._trial and not is_bad:  # else the program may yet test the results, and discard them
            self._trial.finish()
        elif is_bad and self._is_on and not (self._kept and self._kept[0] == session.steps.current - 1):
            with keeping(session, self._give_up):
                self._keep(function, params, given)
        elif not is_bad:
            self._kept = None

    def _keep(self, function: CompiledFunction, params: private.Params, given: Sequence[Any]) -> None:
        """On the host, as the call may donate them."""
        plan, roles = function.plan, function.plan.roles
        if self._session.is_rank or roles.training_loop:
            return not_saved(self._session, "the call spans several processes, or holds a loop over steps")
        state = {at for at, is_state in zip(roles.updates, roles.returns_state, strict=True) if is_state}
        groups: dict[str, Arrays] = {INPUTS: {}, WEIGHTS: {}, OPTIMIZER: {}}
        for at, name in enumerate(_names(plan)):
            groups[WEIGHTS if at in state else INPUTS][name] = np.array(_bits(given[at]))
        doubts = [] if state else ["the update is made outside the jitted function, and its state was not kept"]
        if id(function) != self._first:
            doubts.append("the step was compiled more than once, perhaps for a Python value that was not kept")
        facts = {"program": checksum(str(params["jaxpr"])), "constants": _constants(plan)}
        self._kept = self._session.steps.current, groups, doubts, facts

    def _save(self, step: int) -> None:
        if self._kept and self._kept[0] <= step:
            save_call(self._session, *self._kept[:3], **self._kept[3])

    def _give_up(self) -> None:
        self._is_on = False


def _names(plan: Plan) -> list[str]:
    counts, names = Counter[str](), []
    for name in plan.program.argument_names:
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}#{counts[name]}")
    return names


def _constants(plan: Plan) -> dict[str, list[int]]:
    """The checksums of those of each shape."""
    found: dict[str, list[int]] = {}
    for array in (np.asarray(_bits(own)) for own in plan.program.constants):
        found.setdefault(str(array.shape), []).append(zlib.crc32(array.tobytes()))
    return found


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def _bits(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(value) else value


def _like(today: Any, saved: Any) -> Any:
    if _is_key(today):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(today))
    if type(today) is private.ArrayImpl:
        placed = jax.device_put(saved.astype(today.dtype), today.sharding if today.committed else None)
        return private.with_weak_type_of(today, placed)
    return saved.astype(today.dtype) if isinstance(today, np.ndarray | np.generic) else saved.item()

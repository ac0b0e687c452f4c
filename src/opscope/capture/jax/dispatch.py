"""Receives every call of a jitted function and every eager primitive, runs it once, and has it recorded."""

import time
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import jax

from opscope.capture.failures import in_one_line, pass_on_signal
from opscope.capture.jax import private
from opscope.capture.jax.compiled import CompiledFunction
from opscope.capture.jax.context import Context
from opscope.capture.jax.donation import Donation
from opscope.capture.jax.eager import EagerOp, library_op
from opscope.capture.jax.features import Need
from opscope.capture.jax.gradients import check_loss
from opscope.capture.jax.locator import Spot
from opscope.capture.jax.op_location import is_library_function
from opscope.capture.jax.program import CannotEnter
from opscope.capture.jax.saved_calls import SavedCalls
from opscope.capture.rules.runs import Traits
from opscope.capture.sites import OpType
from opscope.recording.vocabulary import GapId, Kind


class _Function:
    """One jaxpr with one set of options, and how its calls are recorded once that is known."""

    def __init__(self, given: private.Params) -> None:
        original, params = weakref.ref(given["jaxpr"]), private.with_own_jaxpr(given)
        self.params, self.name = params, params["name"]
        self.as_given = private.executable(params, original)
        self.donation = Donation(params) if any(params["donated_invars"]) else None
        self.has_run = False
        self.recorded_as: EagerOp | CompiledFunction | None = None


class Dispatcher:
    def __init__(self, context: Context) -> None:
        self.refused: Sequence[Any] = ()  # the results on which `jax_debug_nans` last raised
        self._context, self._session = context, context.session
        self._saved_calls = SavedCalls(context.session)
        self._functions: weakref.WeakKeyDictionary[Any, list[_Function]] = weakref.WeakKeyDictionary()

    def call(self, arguments: Sequence[Any], params: private.Params) -> Sequence[Any]:
        try:
            function, thread = self._function(params), self._context.thread
        except Exception as error:
            self._session.failed("a call", error)
            return list(private.call_plainly(arguments, params)[0])
        if thread.is_hidden:
            return function.as_given(*arguments)
        check = self._special_value_check() if private.needs_special_value_check() else None
        try:
            thread.is_hidden = True
            with _without_jax_checks() if check else nullcontext():
                spot = self._arrive(function)
                results = None if spot is None else self._recorded(function, spot, arguments)
            if results is None:
                return function.as_given(*arguments)
        finally:
            thread.is_hidden, thread.primal_count = False, None
        self.run_pending_after(arguments, trains=_trains(function, spot))
        if function.donation and isinstance(function.recorded_as, CompiledFunction):
            self._give_up_donated(function.donation, arguments, results)
        if check:
            self.refused = results
            check("jit", results)
            self.refused = ()
        return results

    def _special_value_check(self) -> Any:
        with self._session.feature("jax", "the value on which `jax_debug_nans` raises", hides_harm=True):
            return private.special_value_check()
        return None

    def run_pending_after(self, arguments: Sequence[Any], *, trains: bool) -> None:
        """A stop waits if the call has consumed an argument, as its results are then all that the program has."""
        if not (
            self._session.is_stopping and any(type(own) is private.ArrayImpl and own.is_deleted() for own in arguments)
        ):
            self._context.run_pending(trains=trains)

    def _give_up_donated(self, donation: Donation, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        """They had to outlive the call, for a replay or a stop. One that a later stop may put back is spared."""
        with self._session.bookkeeping("donated arrays"):
            held = self._context.journal.held()
            for value in donation.taken(arguments, results):
                if id(value) not in held:
                    value.delete()

    def _function(self, params: private.Params) -> _Function:
        alike = self._functions.setdefault(params["jaxpr"], [])
        for function in alike:
            if function.params == params | {"jaxpr": function.params["jaxpr"]}:
                return function
        alike.append(function := _Function(params))
        return function

    def _arrive(self, function: _Function) -> Spot | None:
        """Count the steps. Returns where the program is, if the call is to be recorded."""
        session, spot = self._session, None
        try:
            if (spot := self._context.locator.here()) is None:
                return None
            with session.lock:
                if not session.op_count:
                    session.uses("jax")
                if not spot.where.is_transposed:
                    session.steps.visit(spot.stack)
                recorded_as = function.recorded_as = function.recorded_as or self._choose(function, spot)
                if isinstance(recorded_as, CompiledFunction):
                    recorded_as.announce(spot)
        except Exception as error:
            session.failed(function.name, error)
            return None
        if trains := _trains(function, spot):
            self._context.features.met(Need.GRADIENT)
        self._context.run_pending(trains=trains)
        has_own_steps = isinstance(recorded_as, CompiledFunction) and recorded_as.plan.roles.training_loop
        return spot if session.is_in_window or (has_own_steps and not session.stopper.has_stopped_program) else None

    def _choose(self, function: _Function, spot: Spot) -> EagerOp | CompiledFunction:
        jaxpr = private.opened(function.params["jaxpr"])
        is_primitive = private.is_one_primitive(jaxpr)
        has_body = is_primitive and any(equation.primitive.name in ("scan", "while", "cond") for equation in jaxpr.eqns)
        if is_library_function(jaxpr) or (is_primitive and not has_body):
            return library_op(self._context, function.params, None if function.donation else function.as_given, spot)
        try:
            return CompiledFunction(self._context, function.params, spot)
        except Exception as error:
            pass_on_signal(error)
            return self._as_one_op(function, error)

    def _as_one_op(self, function: _Function, error: Exception) -> EagerOp:
        names = private.argument_names(function.params["jaxpr"])
        reason = str(error) if isinstance(error, CannotEnter) else f"that failed ({in_one_line(error)})"
        return opaque_op(self._context, function.name, names, reason)

    def _recorded(self, function: _Function, spot: Spot, arguments: Sequence[Any]) -> Sequence[Any]:
        failure = None
        if isinstance(compiled := function.recorded_as, CompiledFunction):
            try:
                return self._run_instrumented(function, compiled, spot, arguments)
            except Exception as error:
                pass_on_signal(error)
                if compiled.plan.has_effects and (function.has_run or isinstance(error, jax.errors.JaxRuntimeError)):
                    raise  # its callbacks may have run, and must not run again
                failure = error
        results = function.as_given(*arguments)  # an error here is the program's own
        try:
            if failure is not None:
                function.recorded_as = self._as_one_op(function, failure)
            assert isinstance(function.recorded_as, EagerOp)
            if spot.where.is_loss:
                check_loss(self._context, arguments[0], spot)
            else:
                function.recorded_as.record(spot, arguments, results)
        except Exception as error:
            self._session.failed(function.name, error)
        return results

    def _run_instrumented(
        self, function: _Function, compiled: CompiledFunction, spot: Spot, arguments: Sequence[Any]
    ) -> Sequence[Any]:
        with self._session.lock:
            self._context.backlog.settle()
            caller = compiled.caller(spot)
        arguments = self._saved_calls.arguments_for(compiled, function.params, arguments)
        started = time.perf_counter_ns()
        ran, notes = compiled.run(caller, arguments)
        function.has_run = True
        ran = compiled.with_peers(caller, arguments, ran) if ran.joint else ran
        try:
            with self._session.lock:
                compiled.record(spot, caller, arguments, ran, notes, started)
                self._saved_calls.ran(compiled, function.params, arguments, notes)
        except Exception as error:
            self._session.failed(f"a call of {function.name}", error)
        return ran.results


def opaque_op(context: Context, name: str, argument_names: Sequence[str], reason: str) -> EagerOp:
    """The losses and choices inside it go unchecked, so the run can no longer be called healthy."""
    text = f"{name} was recorded as one op with checked outputs, and not entered: {reason}"
    context.session.gap(GapId.OPAQUE_OP, text, hides_harm=True, warns=True)
    doubt = f"it arose inside {name}, which was not entered: {reason}"
    return EagerOp(context, Traits(OpType(name, "jit", Kind.OTHER)), argument_names, None, doubt=doubt)


def _without_jax_checks() -> AbstractContextManager[Any]:
    """`jax_debug_nans` raises after the call is recorded, so that the value which it refuses has a history."""
    checks = ExitStack()
    checks.enter_context(jax.debug_nans(False))
    checks.enter_context(jax.debug_infs(False))
    return checks


def _trains(function: _Function, spot: Spot | None) -> bool:
    roles = function.recorded_as.plan.roles if isinstance(function.recorded_as, CompiledFunction) else None
    return bool(spot and spot.where.is_transposed) or bool(roles and roles.has_gradient)

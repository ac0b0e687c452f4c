"""Turns what one `Session.run` brought back into a call of its plan."""

import functools
import weakref
from typing import Any

import numpy as np

from opscope.capture.arrays.values import Array, as_real, is_number, summarize
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.call_checker import CallChecker, Ran
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.kernels import scratch_variable
from opscope.capture.tensorflow.plan import Plan, Value, Variable
from opscope.capture.tensorflow.planner import Planner
from opscope.capture.tensorflow.reports import Report, Watched
from opscope.capture.tensorflow.rewriter import Extra
from opscope.capture.tensorflow.tensors import ValueRecord
from opscope.capture.tensorflow.v1.session_plans import Fetch, list_run, read_variables
from opscope.capture.tensorflow.v1.session_taps import Taps
from opscope.recording.vocabulary import Cause

_State = dict[Variable, Array | None]


class Signature:
    """One set of feeds, fetches and targets in one session."""

    def __init__(
        self, context: Context, graph: Any, feeds: list[Any], fetches: list[Any], targets: list[Any], fetch: Fetch
    ) -> None:
        session = context.session
        named = {watch.node for watch in session.options.watch if watch.node}
        library, listing = list_run(graph, feeds, fetches, targets, named, fetch)
        caller = context.locator.note("", "Session.run", session.stacks.here())
        plan = self.plan = Planner(session, context.locator, context.gauges, library, lambda _: None, caller).plan(
            listing, ""
        )
        self.checker, self.taps = CallChecker(context, plan), Taps(plan)
        outputs = (value for op in plan.top.ops for value in op.outputs if is_number(value.dtype_name))
        wanted = [value for value in outputs if value.is_kept or value.cell is not None]
        self.fetched = {value: graph.get_tensor_by_name("{}:{}".format(*value.key)) for value in wanted}
        self.variables = {variable: graph.get_operation_by_name(variable.name) for variable in plan.variables}
        self.targets = [graph.get_operation_by_name(name) for name in listing.targets]
        self.targets = [op for op in self.targets if op.type not in ops.VARIABLES or op in targets]  # read apart
        self.target_names = [op.name for op in targets]
        self.has_shown_graph = False


class RunRecords:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session
        self._variables: weakref.WeakKeyDictionary[Any, dict[str, ValueRecord]] = weakref.WeakKeyDictionary()

    def add(
        self,
        signature: Signature,
        owner: Any,
        fed: list[Array],
        results: list[Any],
        before: _State,
        fetch: Fetch,
        duration: int,
    ) -> None:
        context, session, plan = self._context, self._session, signature.plan
        stack, count = session.stacks.here(), len(plan.top.results)
        written = [variable for variable in plan.variables if variable.is_written]
        after = dict(zip(written, read_variables([signature.variables[own] for own in written], fetch), strict=True))
        tapped, went_bad = signature.taps.collect()
        arrays = _arrays(signature, results[count:], before, after)
        arrays |= {value: taken[0] for value, taken in tapped.items() if not value.is_in_v1_flow}
        arguments = [_tensor(array) for array in fed]
        known = [
            context.tensors.get(tensor, stack, is_feed=True)
            if tensor is not None
            else ValueRecord(context.tensors, None)
            for tensor in arguments
        ]
        states = [self._state(owner, variable, before[variable], stack) for variable in plan.variables]

        probes = _probes(signature, arrays | dict(zip(plan.top.own_arguments, fed, strict=True)))
        is_suspect = bool(went_bad) or any(
            array is not None and summarize(np.asarray(array)).bad for array in after.values()
        )
        is_healthy = np.isfinite(probes).all() and not any(own.taint for own in (*known, *states))
        # Tensors of ours are made only for a replay.
        is_plain = is_healthy and not (is_suspect or plan.has_bad_constant or signature.checker.replays_always)
        kept = {} if is_plain else arrays | {(variable,): array for variable, array in before.items()}
        held = {key: _tensor(array) for key, array in kept.items() if array is not None}
        handles = [
            None if is_plain else scratch_variable(variable.dtype, _tensor(after.get(variable, before[variable])))
            for variable in plan.variables
        ]
        given = [_tensor(array) for array in results[:count]]
        report, watched = Report(probes, held, went_bad=went_bad), _watched(plan, arrays, tapped, before)
        ran = Ran(report, arguments, known, given, handles, states, watched, duration, is_suspect)
        reviewed = signature.checker.check(ran)
        self._note_feeds_and_fetches(signature, known, reviewed, results[:count])

    def variables(self) -> list[ValueRecord]:
        return [known for states in self._variables.values() for known in states.values()]

    def _note_feeds_and_fetches(
        self, signature: Signature, known: list[ValueRecord], reviewed: list[Any], results: list[Any]
    ) -> None:
        session, top, first = self._session, signature.plan.top, signature.checker.last_seq
        events = self._context.events
        add_fetch = functools.partial(session.writer.add, "fetches", step=session.steps.current)
        for value, given in zip(top.own_arguments, known, strict=True):
            events.add_feeds([(first + value.position if given.seq is None else given.seq, value.site.name)])
        for result, (seq, taint), array in zip(top.results, reviewed, results, strict=True):
            assert result is not None
            events.held_rows.do(functools.partial(add_fetch, seq=seq, name=result.site.name))
            if taint:
                self._context.follower.harm.read_out(
                    taint, np.asarray(array), result.site.place.stack, (seq, result.site), "a fetch"
                )
        for op in (op for op in top.ops if op.node.name in signature.target_names):
            events.held_rows.do(functools.partial(add_fetch, seq=first + op.first.position, name=op.node.name))

    def _state(self, owner: Any, variable: Variable, array: Array | None, stack: Stack) -> ValueRecord:
        tensors = self._context.tensors
        state = self._variables.setdefault(owner, {}).setdefault(variable.name, ValueRecord(tensors, None))
        state.variable = variable.name
        if array is not None and is_number(np.asarray(array).dtype.name):
            if state.seq is None:
                state.seq, state.taint = tensors.enter(np.asarray(array), stack, None, Cause.EARLIER)
            elif state.taint is None and summarize(np.asarray(array)).bad:
                state.seq, state.taint = tensors.enter(np.asarray(array), stack, None, Cause.OUTSIDE)
        return state


def _arrays(signature: Signature, fetched: list[Any], before: _State, after: _State) -> dict[Extra, Array | None]:
    arrays: dict[Extra, Array | None] = dict(zip(signature.fetched, map(np.asarray, fetched), strict=True))
    for op in signature.plan.top.ops:
        if op.node.op in ops.VARIABLES and op.first.variable and op.first.is_plain:
            arrays[op.first] = before[op.first.variable]
        written = (write for write in op.writes if write.value not in arrays and not write.value.is_in_v1_flow)
        arrays |= {write.value: after[write.variable] for write in written}
    return arrays


def _watched(
    plan: Plan, arrays: dict[Extra, Array | None], tapped: dict[Value, list[Array]], before: _State
) -> list[Watched]:
    found = [
        Watched(value, _tensor(before[value.variable]), None, 0) for value in plan.watched_variables if value.variable
    ]
    for value in plan.top.values():
        if value.is_wanted and not value.variable and value not in plan.top.own_arguments:
            taken = [array for array in tapped.get(value, [arrays.get(value)]) if array is not None]
            tensors = [tensor for tensor in map(_tensor, taken) if tensor is not None]
            found += [Watched(value, tensor, at if len(taken) > 1 else None, 0) for at, tensor in enumerate(tensors)]
    return found


def _tensor(array: Any) -> Any:
    array = None if array is None else np.asarray(array)
    return private.tensor_of(array) if array is not None and is_number(array.dtype.name) else None


def _probes(signature: Signature, arrays: dict[Extra, Array | None]) -> Array:
    """What a rewritten function would have given."""
    probes = np.zeros(len(signature.plan.top.cells), np.float32)
    probes[[body.cells.start for body in signature.plan.top.walk()]] = 1
    for value, array in arrays.items():
        if isinstance(value, Value) and value.cell is not None and array is not None:
            with np.errstate(all="ignore"):
                probes[value.cell] = as_real(np.asarray(array)).sum()
            if value.size_cell is not None:
                probes[value.size_cell] = np.size(array)
    return probes

"""Records `Session.run`. The user's own session runs the user's own graph, and is asked for more of its tensors."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.arrays.values import Array, as_real, is_number, summarize
from opscope.capture.patches import patch
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.kernels import scratch_variable
from opscope.capture.tensorflow.kit import Kit
from opscope.capture.tensorflow.plan import Value, Variable
from opscope.capture.tensorflow.planner import Planner, WatchError
from opscope.capture.tensorflow.reports import Report, Watched
from opscope.capture.tensorflow.review import Ran, Reviewer
from opscope.capture.tensorflow.rewriter import Extra
from opscope.capture.tensorflow.session_plans import Fetch, list_run, read_variables
from opscope.capture.tensorflow.session_taps import Taps
from opscope.capture.tensorflow.tensors import Known
from opscope.recording.vocabulary import Cause

Function = Callable[..., Any]


class _Signature:
    """One set of feeds, fetches and targets in one session."""

    def __init__(
        self, kit: Kit, graph: Any, feeds: list[Any], fetches: list[Any], targets: list[Any], fetch: Fetch
    ) -> None:
        session = kit.session
        named = {watch.node for watch in session.options.watch if watch.node}
        library, listing = list_run(graph, feeds, fetches, targets, named, fetch)
        caller = kit.locator.note("", "Session.run", session.stacks.here())
        plan = self.plan = Planner(session, kit.locator, library, lambda _: None, caller).plan(listing, "")
        self.reviewer, self.taps = Reviewer(kit, plan), Taps(plan)
        outputs = (value for op in plan.top.ops for value in op.outputs if is_number(value.dtype_name))
        wanted = [value for value in outputs if value.is_kept or value.cell is not None]
        self.fetched = {value: graph.get_tensor_by_name("{}:{}".format(*value.key)) for value in wanted}
        self.variables = {variable: graph.get_operation_by_name(variable.name) for variable in plan.variables}
        self.targets = [graph.get_operation_by_name(name) for name in listing.targets]
        self.targets = [op for op in self.targets if op.type not in ops.VARIABLES or op in targets]
        self.target_names = [op.name for op in targets]
        self.has_shown_graph = False


class SessionRuns:
    def __init__(self, kit: Kit) -> None:
        self._kit, self._session = kit, kit.session
        self._signatures: weakref.WeakKeyDictionary[Any, dict[Hashable, _Signature]] = weakref.WeakKeyDictionary()
        self._variables: weakref.WeakKeyDictionary[Any, dict[str, Known]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        patch(undo, *private.SESSION_RUN, self._run)
        patch(undo, *private.SESSION_CALLABLE, self._make_callable)
        patch(undo, *private.SESSION_CALL, self._call)
        patch(undo, *private.SESSION_RAW_CALLABLE, self._unrecorded)

    def _make_callable(
        self, make: Function, owner: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
    ) -> Any:
        if feed_list is not None:
            return make(owner, fetches, feed_list, accept_options)
        make(owner, fetches)  # for its checks; what it returns would go around `run`
        return functools.partial(owner.run, fetches, None)

    def _call(self, call: Function, /, *args: Any) -> Any:
        """A callable that was made before the recording comes here without passing through `run`."""
        return call(*args) if private.is_session_run(sys._getframe(2)) else self._unrecorded(call, *args)

    def _unrecorded(self, run: Function, /, *args: Any) -> Any:
        self._session.gap(
            "a session's partial runs, and some of its callables, are not recorded", hides_harm=True, warns=True
        )
        return run(*args)

    def _run(
        self,
        run: Function,
        owner: Any,
        handle: Any,
        targets: list[Any],
        fetches: list[Any],
        feeds: dict[Any, Any],
        options: Any,
        metadata: Any,
    ) -> Any:
        session, kit = self._session, self._kit
        as_asked = functools.partial(run, owner, handle, targets, fetches, feeds, options, metadata)
        if kit.locator.thread.is_hidden:
            return as_asked()
        if handle is not None:
            return self._unrecorded(as_asked)
        with session.lock:
            session.steps.run_began()
            kit.model_ran()
        session.attend(stop_again=True)
        if not session.is_in_window:
            return as_asked()

        def fetch(tensors: list[Any]) -> list[Any]:
            return list(run(owner, None, [], tensors, {}, None, None)) if tensors else []

        try:
            with session.lock, kit.hidden():
                signature = self._signature(owner, [key.deref() for key in feeds], fetches, targets, fetch)
            before = dict(
                zip(signature.variables, read_variables(list(signature.variables.values()), fetch), strict=True)
            )
        except WatchError:
            raise
        except Exception as error:
            session.failed("a session's run", error)
            return as_asked()
        started = time.perf_counter_ns()
        results = self._run_tapped(
            signature, run, owner, [*fetches, *signature.fetched.values()], feeds, options, metadata
        )
        duration = time.perf_counter_ns() - started
        with session.bookkeeping("a session's run"), kit.hidden(), private.eager_mode():
            self._record(signature, owner, list(feeds.values()), results, before, fetch, duration)
        session.attend()
        return results[: len(fetches)]

    def _signature(
        self, owner: Any, feeds: list[Any], fetches: list[Any], targets: list[Any], fetch: Fetch
    ) -> _Signature:
        key = tuple(tuple(item.name for item in items) for items in (feeds, fetches, targets))
        signatures = self._signatures.setdefault(owner, {})
        if key not in signatures:
            signatures[key] = _Signature(self._kit, owner.graph, feeds, fetches, targets, fetch)
        return signatures[key]

    def _run_tapped(
        self,
        signature: _Signature,
        run: Function,
        owner: Any,
        fetches: list[Any],
        feeds: Any,
        options: Any,
        metadata: Any,
    ) -> list[Any]:
        if not signature.taps:
            return list(run(owner, None, signature.targets, fetches, feeds, options, metadata))
        tapping = tf.compat.v1.RunOptions.FromString(private.bytes_in(options))
        signature.taps.add_to(tapping)
        shows_graph = not signature.has_shown_graph and metadata is None
        tapping.output_partition_graphs |= shows_graph
        with private.buffer(tapping.SerializeToString()) as own_options, private.buffer(None) as own_metadata:
            try:
                results = run(owner, None, signature.targets, fetches, feeds, own_options, metadata or own_metadata)
            except BaseException:
                signature.taps.collect()  # or the next run would take them for its own
                raise
            if shows_graph:
                signature.has_shown_graph, graph = True, private.GraphDef()
                for partition in tf.compat.v1.RunMetadata.FromString(private.bytes_in(own_metadata)).partition_graphs:
                    graph.MergeFrom(partition)
                self._session.rewritten_graphs[f"Session.run at step {self._session.steps.current}"] = graph
        return list(results)

    def _record(
        self,
        signature: _Signature,
        owner: Any,
        fed: list[Array],
        results: list[Any],
        before: dict[Variable, Array | None],
        fetch: Fetch,
        duration: int,
    ) -> None:
        kit, session, plan = self._kit, self._session, signature.plan
        stack, count = session.stacks.here(), len(plan.top.results)
        written = [variable for variable in plan.variables if variable.is_written]
        after = dict(zip(written, read_variables([signature.variables[own] for own in written], fetch), strict=True))
        arrays: dict[Extra, Array | None] = dict(zip(signature.fetched, map(np.asarray, results[count:]), strict=True))
        for op in plan.top.ops:
            if op.node.op in ops.VARIABLES and op.first.variable and op.first.is_plain:
                arrays[op.first] = before[op.first.variable]
            arrays |= {write.value: after[write.variable] for write in op.writes if write.value not in arrays}
        tapped, went_bad = signature.taps.collect()
        arrays |= {value: taken[0] for value, taken in tapped.items() if not value.is_in_v1_flow}
        arguments = [_tensor(array) for array in fed]
        known = [
            kit.tensors.get(tensor, stack, is_feed=True) if tensor is not None else Known(kit.tensors, None)
            for tensor in arguments
        ]
        states = {variable: self._state(owner, variable, before[variable], stack) for variable in plan.variables}

        probes = _probes(signature, arrays | dict(zip(plan.top.own_arguments, fed, strict=True)))
        is_suspect = bool(went_bad) or any(
            array is not None and summarize(np.asarray(array)).bad for array in after.values()
        )
        is_healthy = np.isfinite(probes).all() and not any(own.taint for own in (*known, *states.values()))
        # Tensors of ours are made only for a replay.
        is_plain = is_healthy and not (is_suspect or plan.has_bad_constant or signature.reviewer.replays_always)
        held = (
            {} if is_plain else {key: _tensor(array) for key, array in (arrays | before).items() if array is not None}
        )
        variables = {
            variable: (
                None if is_plain else scratch_variable(variable.dtype, _tensor(after.get(variable, before[variable]))),
                state,
            )
            for variable, state in states.items()
        }
        given = [_tensor(array) for array in results[:count]]
        ran = Ran(Report(probes, held, went_bad=went_bad), arguments, known, given, variables, [], duration, is_suspect)
        ran.watched = [
            Watched(value, _tensor(before[value.variable]), None, 0)
            for value in plan.watched_variables
            if value.variable
        ]
        for value in (value for op in plan.top.ops for value in op.values if value.is_wanted and not value.variable):
            taken = tapped.get(value) or [array for array in [arrays.get(value)] if array is not None]
            iterations = range(len(taken)) if len(taken) > 1 else [None] * len(taken)
            ran.watched += [Watched(value, _tensor(array), at, 0) for array, at in zip(taken, iterations, strict=True)]
        reviewed = signature.reviewer.review(ran)
        self._note_feeds_and_fetches(signature, known, reviewed, results[:count])

    def _note_feeds_and_fetches(
        self, signature: _Signature, known: list[Known], reviewed: list[Any], results: list[Any]
    ) -> None:
        session, top, first = self._session, signature.plan.top, signature.reviewer.last_seq
        step = session.steps.current
        for value, given in zip(top.own_arguments, known, strict=True):
            seq = first + value.position if given.seq is None else given.seq
            session.writer.add("feeds", step=step, seq=seq, name=value.site.name)
        for result, (seq, taint), array in zip(top.results, reviewed, results, strict=True):
            assert result is not None
            session.writer.add("fetches", step=step, seq=seq, name=result.site.name)
            if taint:
                self._kit.follower.harm.read_out(taint, np.asarray(array), (seq, result.site), "a fetch")
        for op in (op for op in top.ops if op.node.name in signature.target_names):
            session.writer.add("fetches", step=step, seq=first + op.first.position, name=op.node.name)

    def _state(self, owner: Any, variable: Variable, array: Array | None, stack: Stack) -> Known:
        tensors = self._kit.tensors
        state = self._variables.setdefault(owner, {}).setdefault(variable.name, Known(tensors, None))
        if array is not None and is_number(np.asarray(array).dtype.name):
            if state.seq is None:
                state.seq, state.taint = tensors.enter(np.asarray(array), stack, None, Cause.EARLIER)
            elif state.taint is None and summarize(np.asarray(array)).bad:
                state.seq, state.taint = tensors.enter(np.asarray(array), stack, None, Cause.OUTSIDE)
        return state


def _tensor(array: Any) -> Any:
    array = None if array is None else np.asarray(array)
    return private.tensor_of(array) if array is not None and is_number(array.dtype.name) else None


def _probes(signature: _Signature, arrays: dict[Extra, Array | None]) -> Array:
    """What a rewritten function would have given."""
    probes = np.zeros(len(signature.plan.top.cells), np.float32)
    probes[[body.cells.start for body in signature.plan.top.walk()]] = 1
    for value, array in arrays.items():
        if isinstance(value, Value) and value.cell is not None and array is not None:
            with np.errstate(all="ignore"):
                probes[value.cell] = as_real(np.asarray(array)).sum()
            if value.first_dimension_cell is not None:
                probes[value.first_dimension_cell :][: np.ndim(array)] = np.shape(array)
    return probes

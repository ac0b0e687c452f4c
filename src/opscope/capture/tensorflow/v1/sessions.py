"""Records `Session.run`. The user's own session runs the user's own graph, and is asked for more of its tensors."""

import functools
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from typing import Any

import tensorflow as tf

from opscope.capture.patches import patch
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.planner import WatchError
from opscope.capture.tensorflow.v1.session_plans import Fetch, read_variables
from opscope.capture.tensorflow.v1.session_records import RunRecords, Signature
from opscope.recording.vocabulary import GapId

Function = Callable[..., Any]


class SessionRuns:
    def __init__(self, context: Context) -> None:
        self._context, self._session = context, context.session
        self.records = RunRecords(context)
        self._signatures: weakref.WeakKeyDictionary[Any, dict[Hashable, Signature]] = weakref.WeakKeyDictionary()

    def install(self, undo: ExitStack) -> None:
        with self._context.feature(undo, "sessions") as hooks:
            private.require(*private.SESSION_ESSENTIALS)
            private.hook(hooks, private.SESSION_RUN, self._run)
            private.hook(hooks, private.SESSION_CALLABLE, self._make_callable)
            private.hook(hooks, private.SESSION_CALL, self._call)
            private.hook(hooks, private.SESSION_RAW_CALLABLE, self._unrecorded)
            return
        # That hides harm only from a program that has a session, which the public names tell.
        with suppress(AttributeError):
            for owner in (tf.compat.v1.Session, tf.compat.v1.InteractiveSession):
                for name in ("run", "partial_run", "make_callable"):
                    patch(undo, owner, name, self._unhooked)

    def _unhooked(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        text = "a session ran, which cannot be recorded on this release of TensorFlow"
        self._session.gap(GapId.UNRECORDED_RUN, text, hides_harm=True, warns=True)
        return run(*args, **kwargs)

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
            GapId.UNRECORDED_RUN,
            "a session's partial runs, and some of its callables, are not recorded",
            hides_harm=True,
            warns=True,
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
        session, context = self._session, self._context
        as_asked = functools.partial(run, owner, handle, targets, fetches, feeds, options, metadata)
        if context.locator.thread.is_hidden:
            return as_asked()
        if handle is not None:
            return self._unrecorded(as_asked)
        with session.lock:
            session.steps.run_began()
            context.model_ran()
        context.run_pending()
        if not session.is_in_window:
            return as_asked()

        def fetch(tensors: list[Any]) -> list[Any]:
            return list(run(owner, None, [], tensors, {}, None, None)) if tensors else []

        try:
            with session.lock, context.hidden():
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
        with session.bookkeeping("a session's run"), context.hidden(), private.eager_mode():
            self.records.add(signature, owner, list(feeds.values()), results, before, fetch, duration)
        context.run_pending(trains=bool(signature.plan.passes))
        return results[: len(fetches)]

    def _signature(
        self, owner: Any, feeds: list[Any], fetches: list[Any], targets: list[Any], fetch: Fetch
    ) -> Signature:
        key = tuple(tuple(item.name for item in items) for items in (feeds, fetches, targets))
        signatures = self._signatures.setdefault(owner, {})
        if key not in signatures:
            signatures[key] = Signature(self._context, owner.graph, feeds, fetches, targets, fetch)
        return signatures[key]

    def _run_tapped(
        self,
        signature: Signature,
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

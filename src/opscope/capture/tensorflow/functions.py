"""Has each `tf.function` call, and each function of a dataset, run in its rewritten form."""

import functools
import inspect
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.survey import Feed, InCall
from opscope.capture.failures import pass_on_signal
from opscope.capture.scene import Named
from opscope.capture.stacks import Stack, is_constructing
from opscope.capture.tensorflow import exports, private
from opscope.capture.tensorflow.call_checker import Ran
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.eager import EagerOps
from opscope.capture.tensorflow.listings import Library
from opscope.capture.tensorflow.planner import WatchError
from opscope.capture.tensorflow.programs import DatasetProgram, Program, variables_among
from opscope.capture.tensorflow.reports import Report, Reports, Watched, wanted_values
from opscope.capture.tensorflow.tensors import ValueRecord, numbers_in, read_variable
from opscope.recording.vocabulary import GapId

Function = Callable[..., Any]

_YET_TO_RUN = Report(None, {})

# What must outlive a recording: a seeded random op keeps its place in its stream only within the function that it ran
# in, and a dataset goes on calling the function that it was made with.
_pinned: dict[bytes, tuple[bytes, int]] = {}
_callbacks: list[private.Callback] = []


class Functions:
    def __init__(self, context: Context, eager: EagerOps) -> None:
        self._context, self._session, self._eager, self._thread = (
            context,
            context.session,
            eager,
            context.locator.thread,
        )
        self._programs: dict[bytes, Program | None] = {}
        self._failed: tuple[int, Program, list[Any], list[Any]] | None = None
        # The callback is C, as one in Python could swallow what a signal handler raises.
        self._lifetimes: dict[weakref.ref[Any], tuple[bytes, list[str]]] = {}
        self._dead: deque[weakref.ref[Any]] = deque()

    def install(self, undo: ExitStack) -> None:
        private.hook(undo, private.CALL_FUNCTION, self._call)
        with self._context.feature(undo, "the inside of tf.data's functions") as hooks:
            exports.follow_datasets()  # first, or a plain shadow would pass through the hooks that rewrite
            for name in private.DATASETS_WITH_FUNCTIONS:
                private.hook(hooks, name, self._make_dataset)
        undo.callback(self._retire)

    def program_ended(self) -> None:
        """If no op has run since a call failed, the program ended on that error, even if it caught it."""
        if self._failed is None or self._failed[0] != self._session.op_count:
            return
        _, program, inputs, fitted = self._failed
        self._context.survey.fitted = lambda: fitted  # the call of `fit` has ended
        known = program.known(inputs)
        now = {variable: read_variable(inputs[variable.slot], variable.dtype) for variable in program.plan.variables}
        report = Report(
            None, {(variable,): private.tensor_of(array) for variable, array in now.items() if array is not None}
        )
        try:
            with self._surveying(program, known, inputs):
                program.checker.explain_failure(Ran(report, inputs, known, [], inputs, known))
        except Exception as error:  # the answer is then the program's own exception
            pass_on_signal(error)

    def _call(self, call: Function, runtime: Any, name: bytes, inputs: list[Any], count: int) -> Any:
        session = self._session
        self._forget_dead()
        if name not in self._programs:
            self._prepare(name, inputs)
        if (program := self._programs[name]) is None:
            return self._call_as_it_is(call, runtime, name, inputs, count)
        ran = None
        if program.lets_datasets_out:
            inputs = exports.plain(inputs)
        if not self._thread.is_hidden:
            try:
                with session.lock:
                    ran = self._begin(program, inputs)
            except Exception as error:
                session.failed("a call of a function", error)
            self._context.run_pending(trains=program.trains)
        rewritten, started = program.rewritten, time.perf_counter_ns()
        try:
            outputs = call(runtime, rewritten.name.encode(), inputs, count + 1 + len(rewritten.extras))
        except tf.errors.OpError as error:
            if program.may_have_caused(error):
                return self._call_instead(program, error, call, runtime, name, inputs, count)
            private.rename_in_error(error, rewritten.original_names)
            is_kept = ran and _is_about_values(error)
            self._failed = (session.op_count, program, inputs, self._context.survey.fitted()) if is_kept else None
            raise
        program.has_run = True
        if self._failed and self._failed[0] != session.op_count:
            self._failed = None  # which would keep that call's arguments alive
        if ran is not None:
            ran.duration = time.perf_counter_ns() - started
            try:
                with session.lock, self._surveying(program, ran.known, inputs):
                    self._end(program, ran, outputs[:count], outputs[count:])
            except Exception as error:
                session.failed("a call of a function", error)
            if not self._thread.is_backward:
                self._context.run_pending(trains=program.trains)
        return outputs[:count] or None

    def _begin(self, program: Program, inputs: list[Any]) -> Ran | None:
        context, session, thread = self._context, self._session, self._thread
        stack = context.locator.here()
        context.backlog.settle()
        if not thread.is_backward:
            self._count_step(program, stack)
        if not session.is_in_window:
            return None
        program.caller.run_stack = stack
        if program.callbacks:
            program.reports = Reports(program.plan)
        for dataset in program.datasets:
            dataset.last_step = None
        known = program.known(inputs)
        if not thread.is_backward and thread.module is None:
            context.events.add_feeds([(known[at].seq, name) for at, name in program.feeds if known[at].seq is not None])
        ran = Ran(_YET_TO_RUN, inputs, known, [], inputs, known)
        for value in program.plan.watched_variables:
            assert value.variable is not None
            array = read_variable(inputs[value.variable.slot], value.variable.dtype)
            ran.watched.append(Watched(value, None if array is None else private.tensor_of(array), None, 0))
        return ran

    def _surveying(self, program: Program, known: list[ValueRecord], inputs: list[Any]) -> InCall:
        def feeds() -> list[Feed]:
            return [Feed(known[at].seq, name, numbers_in(inputs[at])) for at, name in program.feeds]

        def states() -> Iterator[Named]:
            for variable, write in program.plan.last_writes.items():
                if named := known[variable.slot].named():
                    yield named._replace(update_stack=write.site.place.stack)

        is_outermost = not (self._thread.is_backward or self._thread.module)
        return InCall(self._context.survey, feeds if is_outermost else None, states)

    def _count_step(self, program: Program, stack: Stack) -> None:
        steps = self._session.steps
        if program.trains:
            steps.training_call_began(stack)
            self._context.journal.gradient_began()
        elif program.computes and self._thread.module is None and not is_constructing(stack):
            steps.model_called(
                stack, id(program), expects_backward=private.is_taping(), will_train=self._context.will_train(stack)
            )
        else:
            steps.visit(stack)
            return
        self._context.model_ran()

    def _end(self, program: Program, ran: Ran, results: list[Any], extras: list[Any]) -> None:
        top, tensors = program.plan.top, self._context.tensors
        self._context.inbox.empty()
        held = dict(zip(program.rewritten.extras, extras[1:], strict=True))
        ran.report, ran.results = Report(private.array_of(extras[0]), held, program.reports.take(top)), results
        if program.is_watched:
            ran.watched += wanted_values(top, ran.report) + program.reports.watched
        with self._context.hidden():
            reviewed = program.checker.check(ran)
            for group, at in program.last_keys:
                self._context.tracker.collectives.checked(group, private.array_of(ran.arguments[at]))
        for has_record, tensor, (seq, taint) in zip(program.has_record, results, reviewed, strict=True):
            if has_record:
                tensors.set(tensor, seq, taint)

    def _call_instead(
        self,
        program: Program,
        ours: Exception,
        call: Function,
        runtime: Any,
        name: bytes,
        inputs: list[Any],
        count: int,
    ) -> Any:
        """If the user's own function fails too, the error is the program's. Otherwise it runs as it is from now on."""
        try:
            outputs = self._call_as_it_is(call, runtime, name, inputs, count)
        except tf.errors.OpError as error:
            self._failed = (self._session.op_count, program, inputs, []) if _is_about_values(error) else None
            raise error from None
        self._programs[name] = None
        self._session.failed(f"the inside of {name.decode()}", ours)
        return outputs

    def _call_as_it_is(self, call: Function, runtime: Any, name: bytes, inputs: list[Any], count: int) -> Any:
        outputs = call(runtime, name, inputs, count)
        if not self._thread.is_hidden:
            with self._session.bookkeeping("a call of a function"):
                self._eager.record_opaque(name.decode(), inputs, outputs or ())
            self._context.run_pending()
        return outputs

    def _prepare(self, name: bytes, inputs: list[Any]) -> None:
        session, context = self._session, self._context
        try:
            with session.lock, context.hidden():
                function = private.calling_function(sys._getframe())
                library = self._library(function)
                graph = library.function(name.decode()).graph
                if name in _pinned or (
                    library.draws_seeded_numbers(name.decode()) and not context.locator.has_seen(graph)
                ):
                    self._programs[name] = None
                    text = f"{name.decode()} has a seeded random op, and is older than the recording"
                    session.gap(
                        GapId.OPAQUE_OP,
                        f"{text}; it is one op, as rewriting it would restart its stream",
                        hides_harm=True,
                        warns=True,
                    )
                    return
                caller = context.locator.note("", "PartitionedCall", context.locator.here())
                device = next((tensor.device for tensor in inputs), "")
                variables = variables_among(context, inputs)
                self._programs[name] = program = Program(
                    context, library, name.decode(), variables, caller, device, reports=False
                )
                if function is not None:
                    self._lifetimes[weakref.ref(function, self._dead.append)] = name, program.function_names()
        except WatchError:
            raise
        except Exception as error:
            session.failed(f"the inside of {name.decode()}", error)
            self._programs[name] = None

    def _library(self, function: Any) -> Library:
        graphs = {} if function is None else private.graphs_of(function)
        named = {watch.node for watch in self._session.options.watch if watch.node}
        for graph in graphs.values() if self._session.options.checks else ():  # a loss that nothing needs must run too
            named.update(name.partition(":")[0] for name in self._context.locator.notes_of(graph).losses)
        return Library(private.eager_context().get_function_def, graphs, named)

    def _make_dataset(self, make: Function, /, *args: Any, **kwargs: Any) -> Any:
        session, context = self._session, self._context
        if not tf.executing_eagerly() or self._thread.is_hidden:
            return make(*args, **kwargs)
        arguments, rewritten = inspect.signature(make).bind(*args, **kwargs).arguments, None
        try:
            with session.lock, context.hidden():
                function = private.atomic_function_of(arguments["f"])
                library, name, captured = self._library(function), function.name.decode(), arguments["other_arguments"]
                variables = variables_among(context, captured, len(library.function(name).arguments) - len(captured))
                caller = context.locator.note("", "MapDataset", context.locator.here())
                source = context.tensors.find(arguments["input_dataset"])
                if program := DatasetProgram.make(
                    context, library, name, variables, caller, source.taint if source else None
                ):
                    _callbacks.extend(program.all_callbacks())
                    rewritten = program.rewritten.name
        except WatchError:
            raise
        except Exception as error:
            session.failed("a tf.data function", error)
        if rewritten is None:
            return make(**arguments)
        made = make(**arguments | {"f": rewritten})
        if type(made) is private.EagerTensor:  # unlike the results of a reduction
            exports.keep_plain_form(made, make, arguments)
        return made

    def _forget_dead(self) -> None:
        while self._dead:
            with self._session.lock:
                name, functions = self._lifetimes.pop(self._dead.popleft()) if self._dead else (b"", [])
                self._programs.pop(name, None)
                _remove(name, functions)

    def _retire(self) -> None:
        self._forget_dead()
        for reference, (name, functions) in self._lifetimes.items():
            if (function := reference()) is not None:
                weakref.finalize(function, _remove, name, functions).atexit = False
        for name, program in self._programs.items():
            if program and program.library.draws_seeded_numbers(name.decode()):
                _keep_pinned_functions()
                _pinned[name] = program.rewritten.name.encode(), 1 + len(program.rewritten.extras)
                _callbacks.extend(program.all_callbacks())
        for callback in _callbacks:
            callback.mute()
        self._programs.clear()
        self._lifetimes.clear()


def _remove(name: bytes, functions: list[str]) -> None:
    _pinned.pop(name, None)
    for function in functions:
        private.eager_context().remove_function(function)


@functools.cache
def _keep_pinned_functions() -> None:
    def call_pinned(call: Function, runtime: Any, name: bytes, inputs: list[Any], count: int) -> Any:
        if name not in _pinned:
            return call(runtime, name, inputs, count)
        rewritten, extras = _pinned[name]
        return call(runtime, rewritten, inputs, count + extras)[:count] or None

    private.hook(ExitStack(), private.CALL_FUNCTION, call_pinned)


def _is_about_values(error: Exception) -> bool:
    """As opposed to the end of a dataset, say."""
    return isinstance(error, tf.errors.InvalidArgumentError)

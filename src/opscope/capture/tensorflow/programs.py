"""A function that has been rewritten and registered, ready to run in the place of the user's."""

import functools
import os
import re
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.calls import Call
from opscope.capture.arrays.values import summarize
from opscope.capture.rules.runs import Taint
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.call_checker import CallChecker, Ran
from opscope.capture.tensorflow.collectives import last_keys
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.editing import PREFIX
from opscope.capture.tensorflow.listings import Library
from opscope.capture.tensorflow.locator import Note
from opscope.capture.tensorflow.plan import Body, Op, Variable
from opscope.capture.tensorflow.planner import Planner
from opscope.capture.tensorflow.reports import Report, Reports, wanted_values
from opscope.capture.tensorflow.rewriter import Extra, Rewriter
from opscope.capture.tensorflow.tensors import ValueRecord, declares_shape, numbers_in, read_variable
from opscope.formats.graph_dumps import dump_graph
from opscope.recording.vocabulary import GapId

_DATASETS = ("MapDataset", "ParallelMapDatasetV2", "ScanDataset", "ReduceDataset")
_OUR_NODE = re.compile(rf"{PREFIX}[A-Z]\w*_\d+")
_REFUSALS = (
    tf.errors.InvalidArgumentError,
    tf.errors.InternalError,
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
)
_UNLISTED = "the ops of tf.data functions are checked on every element, but listed only where one is not finite"


class Program:
    """With `reports` it is a dataset's function, which tf.data calls and which must itself call Python."""

    def __init__(
        self,
        context: Context,
        library: Library,
        name: str,
        variables: dict[int, Variable],
        caller: Note,
        device: str,
        *,
        reports: bool,
    ) -> None:
        self.context, self.library, self.caller = context, library, caller
        self.plan = Planner(context.session, context.locator, context.gauges, library, variables.get, caller).plan(
            library.function(name), device, reports=reports
        )
        self.checker, self.reports = CallChecker(context, self.plan), Reports(self.plan)
        self.lets_datasets_out = _lets_datasets_out(library, name)
        self.datasets: list[DatasetProgram] = []
        self.callbacks: list[private.Callback] = []
        top = self.plan.top
        self.is_watched = any(value.is_wanted for value in self.plan.values)
        is_needed = bool(self.plan.passes or top.written()) or self.is_watched
        self.rewritten = Rewriter(self._token_for, self._redirect).rewrite(top, always_reports=is_needed)
        for function in self.rewritten.functions:
            private.eager_context().add_function_def(function)
        self.trains: bool = bool(self.plan.passes) or any(dataset.trains for dataset in self.datasets)
        self.has_run = False
        self.last_keys = last_keys(self.plan)
        self.computes = library.computes_floats(name)
        given = enumerate(top.listing.arguments[: private.given_count(top.listing.graph)])
        self.feeds = [(at, argument.name) for at, argument in given if top.own_arguments[at].is_plain]
        self.has_record = [bool(value and value.dtype_name != "resource") for value in top.results]
        self._variable_slots = [variable.slot for variable in self.plan.variables]
        context.session.rewritten_graphs[name] = _as_graph(self.rewritten.functions)
        if os.environ.get("TF_DUMP_GRAPH_PREFIX"):
            originals = {body.listing.name: body.listing.definition for body in self.plan.bodies()}
            dump_graph(f"{name}.before_opscope", _as_graph(list(originals.values())))
            dump_graph(f"{name}.after_opscope", context.session.rewritten_graphs[name])

    def may_have_caused(self, error: Any) -> bool:
        """Whether an error names a node of ours, or came before any op of the first call had an effect."""
        if self.has_run and self.plan.collectives:
            return False  # the other workers would not make the call again
        was_refused = self.plan.top.is_xla or not re.search(r"\{\{node |Graph execution error", error.message)
        return bool(_OUR_NODE.search(error.message)) or (
            was_refused and not self.has_run and isinstance(error, _REFUSALS)
        )

    def function_names(self) -> list[str]:
        return [function.signature.name for function in self.rewritten.functions]

    def all_callbacks(self) -> list[private.Callback]:
        return self.callbacks + [callback for dataset in self.datasets for callback in dataset.all_callbacks()]

    def known(self, arguments: Sequence[Any]) -> list[ValueRecord]:
        tensors, stack = self.context.tensors, self.caller.run_stack
        known = tensors.find_all(arguments) or [
            ValueRecord(tensors, None)
            if tensor is None
            else tensors.find(tensor) or tensors.get(tensor, stack, is_feed=True)
            for tensor in arguments
        ]
        for at in self._variable_slots:
            if known[at].seq is None and arguments[at] is not None:
                tensors.variable(arguments[at], stack)
        return known

    def _token_for(self, body: Body, extras: list[Extra]) -> str:
        def post(tensors: list[Any]) -> None:
            try:
                self.context.inbox.post(functools.partial(self._reported, body, extras, tensors))
            except BaseException as interruption:
                if threading.current_thread() is not threading.main_thread():
                    raise
                self.context.postpone(interruption)  # which TensorFlow would turn into an error of its own

        self.callbacks.append(private.Callback(post))
        return self.callbacks[-1].token

    def _reported(self, body: Body, extras: list[Extra], tensors: list[Any]) -> None:
        if self.context.session.is_in_window:
            self.reports.add(body, extras, tensors)

    def _redirect(self, op: Op, node: Any) -> None:
        if node.op in _DATASETS and (node.op == "ReduceDataset" or not self.lets_datasets_out):
            name = node.attr["f"].func.name
            count, captured = len(self.library.function(name).arguments), len(node.attr["Targuments"].list.type)
            skipped = node.op.startswith("Parallel")  # its last input is the number of parallel calls
            given = op.inputs[len(op.inputs) - captured - skipped :][:captured]
            outer = {
                count - captured + at: value.variable for at, value in enumerate(given) if value and value.variable
            }
            variables = {
                at: Variable(own.name, own.dtype, at, own.shape, own.is_initialised) for at, own in outer.items()
            }
            if dataset := DatasetProgram.make(self.context, self.library, name, variables, op.note, None):
                self.datasets.append(dataset)
                node.attr["f"].func.name = dataset.rewritten.name


class DatasetProgram(Program):
    last_step: int | None = None  # in which it was called, within the call that is running
    _source: Taint | None = None

    @classmethod
    def make(
        cls,
        context: Context,
        library: Library,
        name: str,
        variables: dict[int, Variable],
        caller: Note,
        source: Taint | None,
    ) -> "DatasetProgram | None":
        """None for a function that only moves values, as one that slices batches does. `source` taints its input."""
        if not library.computes_floats(name):
            return None
        program = cls(context, library, name, variables, caller, "", reports=True)
        program._source = source
        if not program.trains and not program.is_watched:
            # One call with nothing measured, so that its ops can be looked up even if no element is ever reported.
            unknown: list[bool | None] = [None] * len(program.plan.values)
            Call(
                context.session, context.events, program.plan.graph, [None] * len(program.plan.top.arguments), unknown
            ).write()
            context.session.gap(GapId.PIPELINE_UNLISTED, _UNLISTED, hides_harm=False)
        return program

    def _reported(self, body: Body, extras: list[Extra], tensors: list[Any]) -> None:
        session, top = self.context.session, self.plan.top
        if body is not top:
            return super()._reported(body, extras, tensors)
        with self.context.hidden():
            if self.trains and self.last_step == session.steps.current:
                session.steps.pass_ended()
            self.last_step = session.steps.current
            if session.is_in_window:
                held = dict(zip(extras, tensors[1:], strict=True))
                self._review(Report(private.array_of(tensors[0]), held, self.reports.take(top)))

    def _review(self, report: Report) -> None:
        top = self.plan.top
        arguments = [report.held.get(value) for value in top.own_arguments]
        for tensor in arguments:
            self._element_arrived(tensor)
        known = self.known(arguments)
        results = [value and report.held.get(value) for value in top.results]
        watched, self.reports.watched = wanted_values(top, report) + self.reports.watched, []
        reviewed = self.checker.check(Ran(report, arguments, known, results, arguments, known, watched))
        for tensor, (_, taint) in zip(results, reviewed, strict=True):
            if taint and (array := numbers_in(tensor)) is not None:
                self.context.tracker.left_dataset_function(taint, array)

    def _element_arrived(self, tensor: Any) -> None:
        """A bad element was made by an earlier function of the pipeline, or was in its source, or else enters here."""
        if (array := numbers_in(tensor)) is not None and summarize(array).bad:
            tensors = self.context.tensors
            result = tensors.add_input(array, self.caller.run_stack, None)
            source = self._source and self.context.follower.carried(self._source, result)
            tensors.set(tensor, result.seq, self.context.tracker.arrived(result, source))


def variables_among(context: Context, tensors: Sequence[Any], first: int = 0) -> dict[int, Variable]:
    """By the index of the argument, which for the first of `tensors` is `first`."""
    variables = {}
    for at, tensor in enumerate(tensors, first):
        known = context.tensors.resource(tensor) if private.dtype_of(tensor) == "resource" else None
        if known and known.variable is not None and known.dtype is not None:
            array = read_variable(tensor, known.dtype)
            shape, is_fixed = (None, False) if array is None else (array.shape, declares_shape(tensor))
            variables[at] = Variable(known.variable, known.dtype, at, shape, array is not None, is_fixed)
    return variables


def _lets_datasets_out(library: Library, name: str) -> bool:
    """Whether a dataset that the function makes or is given may be exported, by itself or by its caller."""
    types = {node.op for _, node in library.nodes_within(name)}
    results = library.function(name).definition.signature.output_arg
    returns_one = any(result.type == tf.variant for result in results) and any("Dataset" in own for own in types)
    return returns_one or any(map(ops.exports_dataset, types))


def _as_graph(functions: list[Any]) -> Any:
    """A GraphDef whose library holds a function, first, and those that it calls."""
    graph = private.GraphDef()
    graph.library.function.extend(functions)
    return graph

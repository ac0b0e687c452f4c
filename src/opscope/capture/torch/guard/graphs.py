"""What `torch.compile` makes runs as it is, as one entry. A replay interprets the graph that it was made from."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

from torch import Tensor, fx

from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.torch import devices, private
from opscope.capture.torch.guard.entries import Graph, GraphCall
from opscope.capture.torch.guard.graph_writes import written_among
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.taper import Open, note_draws
from opscope.capture.torch.guard.tracer import Source, Sources


class Graphs:
    def __init__(self, session: Session, mode: TapingMode, sources: Sources) -> None:
        self._session, self._mode, self._sources = session, mode, sources

    def install(self, undo: ExitStack, compiler: Any) -> None:
        private.for_compiled_graphs.require()
        private.keep_hidden_from_compiler(undo, compiler)
        patch(undo, *private.node_creation(compiler), self._create_node)
        patch(undo, *private.backend_call(compiler), self._compile)
        # What was compiled before would run out of sight, and what is compiled now must not outlive the recording.
        compiler.reset_code_caches()
        undo.callback(compiler.reset_code_caches)

    def _create_node(self, create: Callable[..., fx.Node], tracer: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = create(tracer, *args, **kwargs)
        if node.op.startswith("call_"):
            with self._session.bookkeeping("a compiled function"):
                calls = [
                    call for call in private.frames_being_compiled(tracer) if OWN_FOLDER not in call[0].co_filename
                ]
                frames = tuple(self._session.stacks.frame_in(*call) for call in reversed(calls))
                self._sources[node] = Source(frames, next(reversed(private.modules_being_compiled(tracer)), None))
        return node

    def _compile(self, compile_: Callable[..., Any], output: Any, module: fx.GraphModule, /, *rest: Any) -> Any:
        graph = None
        self._mode.tap.compiler_ran()
        with self._session.bookkeeping("a compiled function"):
            graph = None if output.export else self._copied(module)  # as the backend may change it
        compiled = compile_(output, module, *rest)
        if graph is None:
            return compiled

        def run(*args: Any) -> Any:
            call, given = GraphCall(), (*args, *graph.held)
            prepare = functools.partial(_note, call, graph, given)
            return self._mode.run_whole(call, sys._getframe(), (given, {}), prepare, lambda: compiled(*args))

        return run

    def _copied(self, module: fx.GraphModule) -> Graph:
        attributes = {node: attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")}
        held = {node: value for node, value in attributes.items() if isinstance(value, Tensor)}
        inputs, nodes = [*module.graph.find_nodes(op="placeholder"), *held], fx.Graph()
        copies = {node: nodes.placeholder(node.name) for node in inputs}
        nodes.output(nodes.graph_copy(module.graph, copies))
        for original, copy in copies.items():
            if source := self._sources.get(original):
                self._sources[copy] = source
        return Graph(module, nodes, list(held.values()), written_among(inputs, module))


def _note(call: GraphCall, graph: Graph, args: Any, opened: Open) -> None:
    tape, _, entry = opened
    call.graph, call.autocasts, tape.has_graphs = graph, devices.autocasts(args), True
    note_draws(opened, args)
    for position in graph.written:
        tape.will_write(args[position], entry)

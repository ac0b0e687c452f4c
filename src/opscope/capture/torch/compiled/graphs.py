"""Keeps each graph that the compiler hands to its backend, and the line that each node comes from."""

import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from opscope.capture.patches import Function, patch
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stacks import Frame
from opscope.capture.torch import private
from opscope.capture.torch.compiled.writes import examples, written_among
from opscope.capture.torch.taps import Tap

_PURE_PACKAGES = ("torch", "_operator", "operator", "math", "builtins")
_HAS_EFFECTS = re.compile(
    "c10d|distributed|fsdp|triton|print|effects|torchbind|hook|stream|leaf_function|external_utils"
)


class Source(NamedTuple):
    """Where in the compiled function a node comes from, and the id of the innermost module there."""

    frames: tuple[Frame, ...]
    module: int | None


Sources = weakref.WeakKeyDictionary[fx.Node, Source]


class Graph(NamedTuple):
    owner: fx.GraphModule
    nodes: fx.Graph
    held: list[Tensor]  # its last inputs, which the compiler built into it, such as an optimizer's state
    written: list[int]  # the positions of the inputs that it changes
    backend: Function
    is_repeatable: bool  # to run it once more, on copies of those, changes nothing
    has_float16: bool


class Graphs:
    """`wrap` gives what is to run in the place of a graph's compiled code."""

    def __init__(
        self, session: Session, tap: Tap, sources: Sources, wrap: Callable[[Graph, Function], Function]
    ) -> None:
        self._session, self._tap, self._sources, self._wrap = session, tap, sources, wrap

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

    def _compile(self, compile_: Function, output: Any, module: fx.GraphModule, /, *rest: Any) -> Any:
        graph = None
        self._tap.compiler_ran()
        with self._session.bookkeeping("a compiled function"):
            graph = None if output.export else self._copied(module, output.compiler_fn)  # as the backend may change it
        compiled = compile_(output, module, *rest)
        return compiled if graph is None else self._wrap(graph, compiled)

    def _copied(self, module: fx.GraphModule, backend: Function) -> Graph:
        attributes = {node: attrgetter(str(node.target))(module) for node in module.graph.find_nodes(op="get_attr")}
        held = {node: value for node, value in attributes.items() if isinstance(value, Tensor)}
        inputs, nodes = [*module.graph.find_nodes(op="placeholder"), *held], fx.Graph()
        copies = {node: nodes.placeholder(node.name) for node in inputs}
        for original, copy in copies.items():
            copy.meta["example_value"] = original.meta.get("example_value")
        nodes.output(nodes.graph_copy(module.graph, copies))
        for original, copy in copies.items():
            if source := self._sources.get(original):
                self._sources[copy] = source
        every = [node for own in module.modules() if isinstance(own, fx.GraphModule) for node in own.graph.nodes]
        has_float16 = any(example.dtype == torch.float16 for example in examples(every))
        written = written_among(inputs, module)
        return Graph(module, nodes, list(held.values()), written, backend, all(map(_is_repeatable, every)), has_float16)


def _is_repeatable(node: fx.Node) -> bool:
    """A custom op promises to have no effect but on its arguments, unless it has no other purpose."""
    if node.op not in ("call_function", "call_method"):
        return node.op != "call_module"  # whose state is no input
    home = getattr(node.target, "__module__", None) or "torch"
    if (schema := private.schema(node.target) or private.schema(getattr(node.target, "default", None))) is not None:
        is_mute = not schema.returns and not schema.is_mutable and not schema.name.startswith("aten::")
        return not (is_mute or _HAS_EFFECTS.search(schema.name.partition("::")[0]))
    name = getattr(node.target, "__name__", str(node.target))
    return home.partition(".")[0] in _PURE_PACKAGES and not _HAS_EFFECTS.search(f"{home}.{name}")

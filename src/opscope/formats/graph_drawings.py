"""Any framework's graph as text, or as Graphviz DOT. A graph is known by its shape, so no framework is imported."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import Message

from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import bad_counts, place, tensor_type
from opscope.recording.printable import printable
from opscope.recording.records import TensorInfo

_UNCOUNTED = {True: "finite", False: "not finite", None: "not measured"}
_COLOURS = {"nan": "#f4978e", "inf": "#ffd166", "finite": "#b7e4c7", None: "#e9ecef"}


class _Box(NamedTuple):
    key: object
    lines: list[str]
    inputs: Sequence[object]
    controls: Sequence[object] = ()
    health: str | None = None


def is_proto(graph: Any) -> bool:
    return isinstance(graph, Message)


def as_text(graph: Any) -> tuple[str, str]:
    """The text, and the suffix of its file."""
    graph = _unwrapped(graph)
    if is_proto(graph):
        return text_format.MessageToString(graph), ".pbtxt"
    if _is_fx(graph) or _is_jaxpr(graph):
        return f"{graph}\n", ".txt"
    rows = (f"%{box.key} = {'  '.join(box.lines)}{_arrow(box.inputs)}" for box in _event_boxes(graph))
    return "".join(printable(row) + "\n" for row in rows), ".txt"


def graph_to_dot(graph: Any) -> str:
    """Graphviz source. In a recording's step NaN is red, Inf yellow and finite green; what was not measured is grey."""
    lines = ["digraph {", 'node [shape=box, style="filled,rounded", fontname="Helvetica"];']
    for group, (title, members) in enumerate(_groups(_unwrapped(graph))):
        boxes = list(members)
        ids = {box.key: f"n{group}_{at}" for at, box in enumerate(boxes)}
        lines += [f"subgraph cluster_{group} {{", f"label={_quoted([title])};"] if title else []
        for box in boxes:
            own = ids[box.key]
            lines.append(f'{own} [label={_quoted(box.lines)}, fillcolor="{_COLOURS.get(box.health, _COLOURS[None])}"];')
            lines += [f"{ids[key]} -> {own};" for key in box.inputs if key in ids]
            lines += [f"{ids[key]} -> {own} [style=dashed];" for key in box.controls if key in ids]
        lines += ["}"] if title else []
    return "\n".join([*lines, "}", ""])


def _unwrapped(graph: Any) -> Any:
    if hasattr(graph, "why") and hasattr(graph, "tensors"):  # a whole recording stands for its most telling step
        origin = graph.why().origin
        if origin is None:
            return graph.tensors(step=max(graph.run_info().steps - 1, 0))
        return graph.tensors(step=origin.step, rank=origin.rank)
    inner = getattr(graph, "graph", None)  # of a concrete function or a GraphModule
    graph = inner if hasattr(inner, "as_graph_def") or _is_fx(inner) else graph
    return graph.as_graph_def() if hasattr(graph, "as_graph_def") else graph


def _is_fx(graph: Any) -> bool:
    return hasattr(graph, "nodes") and hasattr(graph, "python_code")


def _is_jaxpr(graph: Any) -> bool:
    return hasattr(graph, "eqns")


def _groups(graph: Any) -> Iterator[tuple[str, Iterable[_Box]]]:
    if hasattr(graph, "library"):
        yield "", map(_node_box, graph.node)
        for function in graph.library.function:
            yield from _groups(function)
    elif hasattr(graph, "node_def"):
        arguments = [_Box(argument.name, [argument.name], []) for argument in graph.signature.input_arg]
        yield graph.signature.name, [*arguments, *map(_node_box, graph.node_def)]
    elif _is_fx(graph):
        yield "", (_Box(node, [node.name, _target(node)], node.all_input_nodes) for node in graph.nodes)
    elif _is_jaxpr(graph):
        yield from _jaxpr_groups("", getattr(graph, "jaxpr", graph))
    else:
        yield "", _event_boxes(graph)


def _node_box(node: Any) -> _Box:
    names = [name.partition(":")[0] for name in node.input]
    return _Box(node.name, [node.name, node.op], names, [name[1:] for name in names if name.startswith("^")])


def _target(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else str(node.op)


def _jaxpr_groups(title: str, jaxpr: Any) -> Iterator[tuple[str, Iterable[_Box]]]:
    boxes = [_Box(id(given), ["input", str(given.aval)], []) for given in (*jaxpr.constvars, *jaxpr.invars)]
    makers = {id(result): id(equation) for equation in jaxpr.eqns for result in equation.outvars}
    for equation in jaxpr.eqns:
        lines = [equation.primitive.name, *(str(result.aval) for result in equation.outvars)]
        boxes.append(_Box(id(equation), lines, [makers.get(id(given), id(given)) for given in equation.invars]))
    yield title, boxes
    for equation in jaxpr.eqns:
        for name, value in equation.params.items():
            for inner in filter(_is_jaxpr, value if isinstance(value, tuple) else [value]):
                yield from _jaxpr_groups(f"{equation.primitive.name} {name}", getattr(inner, "jaxpr", inner))


def _event_boxes(events: Any) -> Iterator[_Box]:
    if not isinstance(events, Sequence) or not all(isinstance(event, TensorInfo) for event in events[:1]):
        raise OpscopeError(f"{type(events).__name__} is not a kind of graph that opscope knows")
    for event in events:
        health = bad_counts(event.nan, event.pos_inf, event.neg_inf) or _UNCOUNTED[event.finite]
        if event.min is not None and event.max is not None and math.isfinite(event.min):
            health += f" [{event.min:.4g}, {event.max:.4g}]"
        kind = f"{event.op} {tensor_type(event.dtype, event.shape)}"
        where = [place(event.file, event.line)] if event.file else []
        rank = f"{event.rank}." if event.rank else ""
        inputs = [f"{rank}{seq}" for seq in event.inputs if seq >= 0]
        yield _Box(f"{rank}{event.seq}", [event.name, kind, health, *where], inputs, health=event.health)


def _arrow(inputs: Sequence[object]) -> str:
    return f"  <- {', '.join(f'%{key}' for key in inputs)}" if inputs else ""


def _quoted(lines: list[str]) -> str:
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'

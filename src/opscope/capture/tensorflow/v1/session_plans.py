"""The part of a session's graph that one set of feeds and fetches runs, and how to read its variables."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.values import Array
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.listings import Argument, Library, Listing

Fetch = Callable[[list[Any]], list[Any]]

_READS_STATE = (*ops.VARIABLES, "ReadVariableOp")


def list_run(
    graph: Any,
    feeds: Sequence[Any],
    fetches: Sequence[Any],
    targets: Sequence[Any],
    named: Collection[str],
    fetch: Fetch,
) -> tuple[Library, Listing]:
    """A node that is watched by name is added only if it has all its inputs, and changes nothing."""
    fed = {tensor.name for tensor in feeds}
    running = _ancestors([*(tensor.op for tensor in fetches if tensor.name not in fed), *targets], fed, ())
    added = []
    for op in (op for op in graph.get_operations() if op.name in named and op.name not in running):
        more = _ancestors([op], fed, running)
        needed = _ancestors([op], fed, ()).values()
        variables = [other for other in needed if other.type in ops.VARIABLES and other is not op]
        if (
            more
            and all(map(_is_harmless, more.values()))
            and all(value is not None for value in read_variables(variables, fetch))
        ):
            running |= more
            added.append(op.name)
    functions = private.functions_of(graph)
    graphs = {name: own for function in functions.values() for name, own in private.graphs_of(function).items()}
    library = Library(lambda name: functions[name].cached_definition, graphs, named)
    listing = Listing(
        "Session.run",
        {op.name: op.node_def for op in graph.get_operations() if op.name in running},
        [
            Argument((tensor.op.name, tensor.value_index), tensor.op.name, tensor.dtype.as_datatype_enum)
            for tensor in feeds
        ],
        [tensor.name for tensor in fetches],
        [*(op.name for op in targets if op.name in running), *added],
        library.signature_of,
        graph,
    )
    return library, listing


def read_variables(variables: Sequence[Any], fetch: Fetch) -> list[Array | None]:
    """Through nodes that the graph already has. None for one that is not initialised, or that has no such node."""
    readers = [_reader(op) for op in variables]
    try:
        values = iter(fetch([reader for reader in readers if reader is not None]))
        return [None if reader is None else next(values) for reader in readers]
    except tf.errors.FailedPreconditionError:
        return [None] if len(variables) == 1 else [read_variables([op], fetch)[0] for op in variables]


def _reader(variable: Any) -> Any:
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    reads = (op for op in variable.outputs[0].consumers() if op.type == "ReadVariableOp" and not op.control_inputs)
    return next((op.outputs[0] for op in reads if not private.is_in_v1_control_flow(op)), None)


def _ancestors(roots: Iterable[Any], fed: Collection[str], known: Collection[str]) -> dict[str, Any]:
    found, pending = dict[str, Any](), list(roots)
    while pending:
        op = pending.pop()
        is_replaced = op.outputs and all(tensor.name in fed for tensor in op.outputs)
        if op.name not in found and op.name not in known and not is_replaced:
            found[op.name] = op
            pending += [*(tensor.op for tensor in op.inputs if tensor.name not in fed), *op.control_inputs]
    return found


def _is_harmless(op: Any) -> bool:
    has_effect = (ops.is_stateful(op.type) and op.type not in _READS_STATE) or ops.writes_variables(op.type)
    return not has_effect and op.type != "Placeholder" and not private.is_in_v1_control_flow(op)

"""Looks into TensorFlow's own objects, without importing it. Every private name that formats use is here."""

from collections.abc import Iterable, Iterator
from typing import Any

from opscope.recording.errors import OpscopeError


def named_ops(source: Any) -> Iterator[tuple[str, Any]]:
    """Each op with the name of its function, which is empty for the top graph."""
    if hasattr(source, "get_operations") or hasattr(source, "function_def"):
        for name, graph in _graphs(source).items():
            yield from ((name, op) for op in graph.get_operations())
    elif isinstance(source, Iterable):
        yield from ((item[0], item[1]) if isinstance(item, tuple | list) else ("", item) for item in source)
    else:
        raise OpscopeError(f"expected a tf.Graph, a concrete function or ops, not {type(source).__name__}")


def loaded_functions(model: Any) -> dict[str, set[str]]:
    """The node names of each function that an object from `tf.saved_model.load` can reach."""
    if not hasattr(model, "_trackable_children"):
        raise OpscopeError(f"expected a loaded SavedModel or a mapping of names, not {type(model).__name__}")
    graphs: dict[str, Any] = {}
    seen, pending = {id(model): model}, [model]
    while pending:
        owner = pending.pop()
        if hasattr(owner, "function_def"):
            graphs |= _graphs(owner)
            continue
        children = [*getattr(owner, "concrete_functions", ()), *getattr(owner, "signatures", {}).values()]
        if not children and hasattr(owner, "_trackable_children"):
            children += owner._trackable_children().values()
        elif owner is model:
            children += model._trackable_children().values()
        children += [value for value in vars(owner).values() if hasattr(value, "concrete_functions")]
        pending += [seen.setdefault(id(child), child) for child in children if id(child) not in seen]
    return {name: {op.name for op in graph.get_operations()} for name, graph in graphs.items()}


def _graphs(source: Any) -> dict[str, Any]:
    graphs = {"": source} if hasattr(source, "get_operations") else {_text(source.name): source.graph}
    pending = list(graphs.values())
    while pending:
        for name, function in pending.pop()._functions.items():
            if _text(name) not in graphs:
                graphs[_text(name)] = function.graph
                pending.append(function.graph)
    return graphs


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name

"""Which of its inputs a compiled graph writes to, told from the example values that the compiler left on its nodes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx

from opscope.capture.torch import private
from opscope.capture.torch.ops import tensors_in

_KEEPS_STATISTICS = ("batch_norm", "instance_norm")  # which write without their schema saying so


def written_among(inputs: list[fx.Node], module: fx.GraphModule) -> list[int]:
    """Their positions. A write may go through any alias, so it is storages that are matched."""
    graphs = (own.graph for own in module.modules() if isinstance(own, fx.GraphModule))
    written = {_place(tensor) for graph in graphs for node in graph.nodes for tensor in _written_by(node)}
    return [position for position, node in enumerate(inputs) if not written.isdisjoint(map(_place, examples(node)))]


def is_fresh(node: fx.Node) -> bool:
    """Whether it gives tensors of its own, and writes to none of its operands."""
    results, given = (set(map(_place, examples(own))) for own in (node, node.all_input_nodes))
    return bool(results) and results.isdisjoint(given) and given.isdisjoint(map(_place, _declared_writes(node)))


def _written_by(node: fx.Node) -> Iterator[Tensor]:
    """A version shows most writes, but none by an op on lists of tensors, such as a foreach or a fused update."""
    yield from filter(private.version, examples(node))
    yield from _declared_writes(node)


def _declared_writes(node: fx.Node) -> Iterator[Tensor]:
    if node.op not in ("call_function", "call_method"):
        return
    name = getattr(node.target, "__name__", str(node.target))
    if any(word in name for word in _KEEPS_STATISTICS):
        yield from (own for own in examples([node.args, node.kwargs]) if own.dim() == 1 and not own.requires_grad)
    for schema in _schemas(node.target, name):
        for position, argument in enumerate(schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                is_positional = not argument.kwarg_only and position < len(node.args)
                yield from examples(node.args[position] if is_positional else node.kwargs.get(argument.name))


def _schemas(target: Any, name: str) -> list[Any]:
    """Those that a call may come down to. PyTorch's functions and methods have the names of their ops."""
    if (own := private.schema(target)) is not None:
        return [own]
    packet = target if hasattr(target, "overloads") else getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if packet is not None and hasattr(packet, "overloads") else ()
    return [private.schema(getattr(packet, overload)) for overload in overloads]


def examples(value: Any) -> list[Tensor]:
    found: list[Any] = []
    fx.node.map_arg(value, lambda node: found.append(node.meta.get("example_value")))
    return list(tensors_in(found))


def _place(example: Tensor) -> UntypedStorage | int:
    has_storage = example.layout is torch.strided and private.has_storage(example)
    return example.untyped_storage() if has_storage else private.identity(example)

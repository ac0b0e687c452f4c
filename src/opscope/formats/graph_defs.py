"""Adds the nodes of a GraphDef or a FunctionDef to a structure."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from opscope.formats import limits, protos
from opscope.formats.structure import Graph, Node, Structure
from opscope.formats.tensor_protos import Malformed, shape_of, unpack
from opscope.formats.tensorflow_ops import family

_MOST_SHOWN = 16
_LONGEST_STRING = 1000
_NO_OUTPUT = re.compile(
    r"NoOp|_Retval|_Send|_HostSend|Assert|Save|Print|Assign\w*VariableOp|Resource\w*(Apply|Scatter)\w*"
)
# Inside a function an input names its producer's output. A SavedModel lists those; for a bare graph, these are common.
_OUTPUT_NAMES = {
    "Unique": "y idx",
    "UniqueWithCounts": "y idx count",
    "TopK": "values indices",
    "Switch": "output_false output_true",
    "Merge": "output value_index",
    "BroadcastGradientArgs": "r0 r1",
    "SoftmaxCrossEntropyWithLogits": "loss backprop",
    "SparseSoftmaxCrossEntropyWithLogits": "loss backprop",
    "FusedBatchNorm": "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
    "TensorListPopBack": "output_handle tensor",
    "Svd": "s u v",
    "Qr": "q r",
}


def add_nodes(structure: Structure, graph: Graph, node_defs: Iterable[Any], op_defs: Mapping[str, Any] = {}) -> None:
    by_name = {node_def.name: node_def for node_def in node_defs}
    for name, node_def in by_name.items():
        _define(structure, graph, name, node_def)
    for name, node_def in by_name.items():
        node = graph.nodes[name]
        node.inputs, node.controls = [], []
        for given in node_def.input:
            producer, *output = given.removeprefix("^").split(":")
            if given.startswith("^"):
                node.controls.append(structure.node(graph, producer))
                continue
            slot = int(output[-1]) if output and re.fullmatch("[0-9]{1,9}", output[-1]) else 0
            if len(output) > 1 and producer in by_name:
                slot += _first_slot(by_name[producer], output[0], op_defs)
            node.inputs.append(structure.site(structure.node(graph, producer), slot))


def _define(structure: Structure, graph: Graph, name: str, node_def: Any) -> Node:
    attributes = node_def.attr
    shapes = attributes["_output_shapes"].list.shape if "_output_shapes" in attributes else []
    outputs = len(shapes) or int(not _NO_OUTPUT.fullmatch(family(node_def.op)))
    node = structure.define(graph, name, node_def.op, outputs)
    node.device = node_def.device or None
    node.attributes = {key: _plain(attributes[key]) for key in sorted(attributes)}
    for slot, shape in enumerate(shapes):
        node.sites[slot].shape = shape_of(shape)
    if outputs == 1 and node.op in ("Const", "Placeholder", "PlaceholderWithDefault", "ReadVariableOp", "_Arg"):
        dtype = node.attributes.get("dtype") or node.attributes.get("T")
        node.sites[0].dtype = dtype if isinstance(dtype, str) else None
    return node


def _first_slot(node_def: Any, output: str, op_defs: Mapping[str, Any]) -> int:
    if node_def.op not in op_defs:
        names = _OUTPUT_NAMES.get(family(node_def.op), "").split()
        return names.index(output) if output in names else 0
    slot = 0
    for argument in op_defs[node_def.op].output_arg:
        if argument.name == output:
            return slot
        if argument.number_attr in node_def.attr:
            slot += node_def.attr[argument.number_attr].i
        elif argument.type_list_attr in node_def.attr:
            slot += len(node_def.attr[argument.type_list_attr].list.type)
        else:
            slot += 1
    return 0


def _plain(attribute: Any) -> Any:
    """An AttrValue as JSON."""
    if (kind := attribute.WhichOneof(protos.ONEOF)) is None:
        return None
    if kind == "list":
        return [_item(field.name, item) for field, items in attribute.list.ListFields() for item in items]
    return _item(kind, getattr(attribute, kind))


def _item(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value[:_LONGEST_STRING].decode(errors="backslashreplace") + "…" * (len(value) > _LONGEST_STRING)
        case "type":
            return protos.dtype_name(value)
        case "shape":
            return shape_of(value)
        case "func":
            return value.name
        case "tensor":
            return _tensor(value)
    return value


def _tensor(proto: Any) -> str:
    shape = shape_of(proto.tensor_shape)
    text = f"{protos.dtype_name(proto.dtype)}{list(shape or ())}"
    try:
        packed = unpack(proto) if shape is not None and 0 < math.prod(shape) <= _MOST_SHOWN else None
    except (Malformed, limits.PastLimit):
        return text
    return text if packed is None else f"{text} {packed.array().tolist()}"[:_LONGEST_STRING]

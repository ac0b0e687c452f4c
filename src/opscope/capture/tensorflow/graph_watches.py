"""`opscope.rewrite_graph`: a copy of a GraphDef with nodes that tap the watched tensors.

It needs no recording, and the result needs no Python: it uses only ops that TensorFlow ships.
"""

import os
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.editing import PREFIX, Editor, node_name
from opscope.capture.tensorflow.listings import Library, Listing
from opscope.capture.watches import NAN_COUNT, SUMMARY, VALUE, Watch, Watches, matched_nothing, matches, parse_watches
from opscope.recording.errors import OpscopeError

_TAPS = {VALUE: "DebugIdentity", SUMMARY: "DebugNumericSummary", NAN_COUNT: "DebugNanCount"}
_RESULTS = {SUMMARY: tf.float64, NAN_COUNT: tf.int64}
_COUNTABLE = (tf.float32, tf.float64)
# Their outputs are dead, or belong to another frame, when those of a tap beside them would be live.
_PLUMBING = re.compile("(Ref)?(Switch|Enter|NextIteration)|LoopCond|ControlTrigger")


class _Tensor(NamedTuple):
    node: str
    slot: int
    dtype: Any
    handle: str | None = None  # of the variable whose value it is


def rewrite_graph(graph_def: Any, watches: Watches, dump_to: str | os.PathLike[str] | None) -> Any:
    if not isinstance(graph_def, private.GraphDef):
        raise OpscopeError(
            f"rewrite_graph takes a GraphDef, such as graph.as_graph_def(), not {type(graph_def).__name__}"
        )
    wanted, graph = parse_watches(watches), private.GraphDef()
    graph.CopyFrom(graph_def)
    functions = {function.signature.name: function for function in graph.library.function}
    library = Library(functions.__getitem__, {})
    for node in graph.node:
        if private.op_def(node.op) is None and node.op not in functions:
            raise OpscopeError(f"the node {node.name} has the unknown op type {node.op}")
    top = Listing("", {node.name: node for node in graph_def.node}, [], [], [], library.signature_of)
    urls = [] if dump_to is None else [f"file://{os.path.abspath(dump_to)}"]
    names, met = list[str](), set[Watch]()
    for listing, definition in [(top, graph), *((library.function(name), own) for name, own in functions.items())]:
        editor = Editor(definition)
        for tensor, keep in list(_choose(listing, wanted, names, met)):
            _tap(editor, listing, tensor, keep, urls)
    for watch in wanted:
        if watch not in met:
            warnings.warn(matched_nothing(watch, names), stacklevel=3)
    return graph


def _choose(
    listing: Listing, watches: tuple[Watch, ...], names: list[str], met: set[Watch]
) -> Iterator[tuple[_Tensor, set[str]]]:
    for name, node in listing.nodes.items():
        tensors = _tensors_of(listing, node)
        names += [f"{name}:{tensor.slot}" for tensor in tensors]
        for watch in (watch for watch in watches if watch.node == name and (watch.slot or 0) >= len(tensors)):
            raise OpscopeError(f"cannot watch {name}:{watch.slot or 0}: that {node.op} has {len(tensors)} output(s)")
        for tensor in tensors:
            keep = set[str]()
            for watch in (own for own in watches if matches(own, name, tensor.slot, node.op, tensor.dtype.name)):
                reasons = {want: _obstacle(node, tensor, want) for want in watch.keep}
                if watch.node and (reason := next(filter(None, reasons.values()), None)):
                    raise OpscopeError(f"cannot watch {name}:{tensor.slot}: {reason}")
                keep |= {want for want, obstacle in reasons.items() if not obstacle}
                met.add(watch)
            if keep:
                yield tensor, keep


def _tensors_of(listing: Listing, node: Any) -> list[_Tensor]:
    """Its outputs. A variable's handle stands for its value, and an op that writes a variable gives the new value."""
    outputs = [tf.as_dtype(output.dtype).base_dtype for output in listing.outputs(node.name)]
    if node.op == "VarHandleOp":
        return [_Tensor(node.name, 0, tf.as_dtype(node.attr["dtype"].type), listing.reference((node.name, 0)))]
    if outputs or not ops.writes_variables(node.op):
        return [_Tensor(node.name, slot, dtype) for slot, dtype in enumerate(outputs)]
    dtype = tf.as_dtype(node.attr["dtype" if "dtype" in node.attr else "T"].type)
    arguments = listing.signature_of(node.op).input_arg
    handles = [given for given, argument in zip(node.input, arguments, strict=False) if argument.type == tf.resource]
    return [_Tensor(node.name, slot, dtype, handle) for slot, handle in enumerate(handles)]


def _obstacle(node: Any, tensor: _Tensor, want: str) -> str | None:
    dtype = tensor.dtype
    if _PLUMBING.fullmatch(node.op):
        return f"a {node.op} only routes its input; watch that instead"
    if dtype in (tf.resource, tf.variant):
        return f"a {dtype.name} tensor has no elements"
    is_number = dtype.is_floating or dtype.is_integer or dtype.is_bool
    return None if want == VALUE or is_number else f"a {dtype.name} tensor has no {want}"


def _tap(editor: Editor, listing: Listing, tensor: _Tensor, keep: set[str], urls: list[str]) -> None:
    node, scope = editor.nodes[tensor.node], f"{PREFIX}{tensor.node}/{tensor.slot}"
    stand_in = _stand_in(editor, listing, node) if listing.definition is None else None
    node = editor.nodes.get(f"{PREFIX}{tensor.node}/original", node)

    def add(op: str, inputs: list[str], name: str, **attributes: Any) -> str:
        return editor.add(op, inputs, name=f"{scope}/{name}", device=node.device, **attributes)

    # Copy and the taps take an uninitialised tensor, and leave a reference for the real consumers to write through.
    source = _read(editor, node, tensor, scope) if tensor.handle else _output(listing, node, tensor.slot)
    copy = add(
        "Copy",
        [source],
        "copy",
        T=tensor.dtype,
        tensor_name=f"{tensor.node}:{tensor.slot}",
        debug_ops_spec=["DebugIdentity;;0"],
    )
    taps = []
    for want in sorted(keep):
        given, dtype = copy, tensor.dtype
        if want != VALUE and dtype not in _COUNTABLE:
            given, dtype = add("Cast", [copy], f"{want}_input", SrcT=dtype, DstT=tf.float64), tf.float64
        shared = {
            "tensor_name": f"{tensor.node}:{tensor.slot}",
            "device_name": node.device or "/device:CPU:0",
            "debug_urls": urls,
        }
        taps.append(add(_TAPS[want], [given], want, T=dtype, _grappler_do_not_remove=True, **shared))
        if listing.definition is not None:
            # In a function, an op with no side effect and no reader is dropped. This check has one, and cannot fail.
            size = add(
                "Size", [taps[-1]], f"{want}_size", T=dtype if want == VALUE else _RESULTS[want], out_type=tf.int32
            )
            taps[-1] = add("Assert", [editor.constant(True, tf.bool), size], f"{want}_done", T=[tf.int32])
    # Whatever needs the node now waits for its taps too, so that they run exactly when it does.
    followers = list(dict.fromkeys(listing.readers[tensor.node] + listing.readers[f"^{tensor.node}"]))
    for tap in taps:
        editor.run_before(tap, [stand_in] if stand_in else followers)
        if tensor.node in listing.targets:
            editor.must_run(tap)
    results = editor.definition.signature.output_arg if listing.definition is not None else ()
    for result in (
        result for result, given in zip(results, listing.results, strict=True) if node_name(given) == tensor.node
    ):
        inputs = [editor.definition.ret[result.name], *(f"^{node_name(tap)}" for tap in taps)]
        editor.definition.ret[result.name] = editor.add("Identity", inputs, T=tf.as_dtype(result.type))


def _stand_in(editor: Editor, listing: Listing, node: Any) -> str | None:
    """Give the node's name to one that hands on its outputs, so that a fetch of it waits for the taps as well.

    A node that is fed, or that names a resource, keeps its name.
    """
    name, original = node.name, f"{PREFIX}{node.name}/original"
    if original in editor.nodes:
        return str(name)
    if "shared_name" in node.attr or node.op.startswith("Placeholder") or node.op.endswith("Merge"):
        return None
    dtypes = [tf.as_dtype(output.dtype).base_dtype for output in listing.outputs(name)]
    node.name, editor.nodes[original] = original, node
    outputs = [f"{original}:{slot}" for slot in range(len(dtypes))]
    if any(argument.is_ref for argument in listing.signature_of(node.op).output_arg):
        editor.add("RefIdentity", outputs, name=name, device=node.device, T=dtypes[0])
    elif dtypes:
        editor.add("IdentityN", outputs, name=name, device=node.device, T=dtypes)
    else:
        editor.add("NoOp", [f"^{original}"], name=name, device=node.device)
    return str(name)


def _output(listing: Listing, node: Any, slot: int) -> str:
    return f"{node.name}:{slot}" if listing.definition is None else listing.reference((node.name, slot))


def _read(editor: Editor, node: Any, tensor: _Tensor, scope: str) -> str:
    """A resource variable's value once `node` has run."""
    assert tensor.handle is not None
    if node.op != "VarHandleOp":
        return editor.add("ReadVariableOp", [tensor.handle, f"^{node.name}"], name=f"{scope}/read", dtype=tensor.dtype)
    # Reading an uninitialised variable fails, so an uninitialised tensor takes its place.
    is_initialised = editor.add("VarIsInitializedOp", [tensor.handle], name=f"{scope}/is_initialised")
    switch = node_name(editor.add("Switch", [tensor.handle, is_initialised], name=f"{scope}/switch", T=tf.resource))
    value = editor.add("ReadVariableOp", [f"{switch}:1"], name=f"{scope}/read", dtype=tensor.dtype)
    missing = editor.add("Identity", [f"{switch}:0"], name=f"{scope}/missing", T=tf.resource)
    empty = editor.add(
        "Const",
        [f"^{missing}"],
        name=f"{scope}/empty",
        dtype=tensor.dtype,
        value=np.zeros(0, tensor.dtype.as_numpy_dtype),
    )
    return editor.add("Merge", [value, empty], name=f"{scope}/merge", T=tensor.dtype, N=2)

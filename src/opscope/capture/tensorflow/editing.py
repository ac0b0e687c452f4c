"""Adds nodes to a FunctionDef or a GraphDef, without a Python graph."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.tensorflow import private

PREFIX = "opscope/"


class Editor:
    def __init__(self, definition: Any) -> None:
        self.definition = definition
        self._is_function = isinstance(definition, private.FunctionDef)
        self._list = definition.node_def if self._is_function else definition.node
        self.nodes: dict[str, Any] = {node.name: node for node in self._list}
        self._numbers = itertools.count(len(self.nodes))
        self._constants: dict[tuple[Any, ...], str] = {}

    def add(
        self, op: str, inputs: Iterable[str], *, name: str | None = None, device: str = "", **attributes: Any
    ) -> str:
        """Returns a reference to the new node's first output, or its name if it has none."""
        name = name or f"{PREFIX}{op}_{next(self._numbers)}"
        node = self.nodes[name] = self._list.add(name=name, op=op, input=inputs, device=device)
        for key, value in attributes.items():
            node.attr[key].CopyFrom(attribute_value(value))
        outputs = private.op_def(op).output_arg
        return f"{name}:{outputs[0].name}:0" if self._is_function and outputs else name

    def constant(self, value: Any, dtype: Any) -> str:
        array = np.asarray(value, dtype.as_numpy_dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.add("Const", [], dtype=dtype, value=array)
        return self._constants[key]

    def run_before(self, first: str, later: Iterable[str]) -> None:
        for name in later:
            self.nodes[name].input.append(f"^{node_name(first)}")

    def must_run(self, reference: str) -> None:
        name = node_name(reference)
        self.definition.signature.control_output.append(name)
        self.definition.control_ret[name] = name

    def add_argument(self, dtype: Any) -> str:
        name = f"opscope_argument_{next(self._numbers)}"
        self.definition.signature.input_arg.add(name=name, type=dtype.as_datatype_enum)
        return name

    def add_result(self, reference: str, dtype: Any) -> None:
        name = f"opscope_result_{next(self._numbers)}"
        self.definition.signature.output_arg.add(name=name, type=dtype.as_datatype_enum)
        self.definition.ret[name] = reference


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def add_outputs(node: Any, type_list: str, dtypes: Sequence[Any]) -> list[str]:
    """Have a node that calls functions give more outputs, and return references to them."""
    types = node.attr[type_list].list.type
    references = [f"{node.name}:output:{len(types) + at}" for at in range(len(dtypes))]
    if "output_shapes" in node.attr and node.attr["output_shapes"].list.shape:
        node.attr["output_shapes"].list.shape.extend(tf.TensorShape(None).as_proto() for _ in dtypes)
    types.extend(dtype.as_datatype_enum for dtype in dtypes)
    node.attr.pop("_output_shapes", None)
    node.ClearField("experimental_type")
    return references


def attribute_value(value: Any) -> Any:
    if isinstance(value, private.AttrValue):
        return value
    if isinstance(value, list):
        items = private.AttrValue.ListValue()
        for item in value:
            field, content = attribute_value(item).ListFields()[0]
            getattr(items, field.name).append(content)
        return private.AttrValue(list=items)
    if isinstance(value, tf.DType):
        return private.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, np.ndarray):
        return private.AttrValue(tensor=tf.make_tensor_proto(value, tf.string if value.dtype == object else None))
    if isinstance(value, str):
        return private.AttrValue(s=value.encode())
    return private.AttrValue(b=value) if isinstance(value, bool) else private.AttrValue(i=value)


def function_value(name: str) -> Any:
    value = private.AttrValue()
    value.func.name = name
    return value

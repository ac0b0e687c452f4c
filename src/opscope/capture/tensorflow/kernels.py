"""Runs one node of a graph by itself, unseen by the program."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.arrays.values import Array, as_real, non_finite, summarize
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.editing import Editor
from opscope.capture.tensorflow.tensors import numbers_in

# Where the incoming gradient is zero, TensorFlow's kernels give zero. XLA's multiply it by the derivative, even by Inf.
SPARE_ZERO_GRADIENTS = ("SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad")

_numbers = itertools.count()


def run_node(node: Any, count: int, inputs: list[Any], *, with_xla: bool) -> list[Any]:
    if node.op == "Const":
        return [tf.constant(tf.make_ndarray(node.attr["value"].tensor), node.attr["dtype"].type)]
    if not with_xla:
        return private.run_op(node.op, count, inputs, ops.executable_attributes(node))
    editor = Editor(private.FunctionDef())
    for output, dtype in add_node(editor, node, [editor.add_argument(tensor.dtype) for tensor in inputs], "op"):
        editor.add_result(output, dtype)
    return run_under_xla(editor, count, inputs)


def add_node(editor: Editor, node: Any, inputs: list[str], name: str) -> list[tuple[str, Any]]:
    """Returns the name and the dtype of each output."""
    attributes = {key: value for key, value in node.attr.items() if not key.startswith("_")}
    editor.add(node.op, inputs, name=name, **attributes)
    outputs = ops.outputs_of(node, private.op_def(node.op))
    return [(f"{name}:{output.argument}:{output.at}", tf.as_dtype(output.dtype)) for output in outputs]


def run_under_xla(editor: Editor, count: int, inputs: list[Any]) -> list[Any]:
    name = editor.definition.signature.name = f"opscope_one_op_{next(_numbers)}"
    editor.definition.attr["_XlaMustCompile"].b = True
    private.eager_context().add_function_def(editor.definition)
    try:
        return private.run_op(name, count, inputs, None)
    finally:
        private.eager_context().remove_function(name)


def as_in_xla(node: Any, inputs: list[Any], result: Any) -> Any:
    """The result of one of those, for a replay with no probe to say whether the two differed."""
    gradient = private.array_of(inputs[1])
    (derivative,) = run_node(node, 1, [inputs[0], private.tensor_of(np.ones_like(gradient))], with_xla=False)
    is_lost = (gradient == 0) & non_finite(private.array_of(derivative))
    array = private.array_of(result)
    return private.tensor_of(np.where(is_lost, np.array(np.nan, array.dtype), array)) if is_lost.any() else result


def rerun_op(op_type: str, attributes: Any, count: int, arrays: list[Array | None]) -> list[Array | None]:
    inputs = [private.tensor_of(array) for array in arrays if array is not None]
    attributes = attributes and _for_dtypes(op_type, attributes, {tensor.dtype for tensor in inputs})
    return [numbers_in(tensor) for tensor in private.run_op(op_type, count, inputs, attributes)]


def _for_dtypes(op_type: str, attributes: tuple[Any, ...], dtypes: set[Any]) -> tuple[Any, ...]:
    """The attributes for inputs that may have been widened."""
    floats, given = (
        [dtype for dtype in dtypes if dtype.is_floating],
        dict(zip(attributes[::2], attributes[1::2], strict=True)),
    )
    for argument in private.op_def(op_type).input_arg if len(floats) == 1 else ():
        if argument.type_attr in given and tf.as_dtype(given[argument.type_attr]).is_floating:
            given[argument.type_attr] = floats[0].as_datatype_enum
    return tuple(itertools.chain.from_iterable(given.items()))


def rerun_node(node: Any, count: int, arrays: list[Array | None]) -> list[Array | None]:
    return rerun_op(node.op, ops.executable_attributes(node), count, arrays)


def scratch_variable(dtype: int, value: Any) -> Any:
    """The handle of a new variable. With no `value` it is left uninitialised."""
    (handle,) = private.run_op("VarHandleOp", 1, [], ("dtype", dtype, "shape", None, "shared_name", private.ANONYMOUS))
    if value is not None:
        private.run_op("AssignVariableOp", 0, [handle, value], ("dtype", dtype))
    return handle


def made_finite(tensor: Any) -> Any:
    """With zero for a NaN, and for an infinity a number that is large but can still be squared."""
    array = private.array_of(tensor)
    if not summarize(array).bad:
        return tensor
    largest = float(tensor.dtype.real_dtype.max) ** 0.5
    return private.tensor_of(np.asarray(np.nan_to_num(as_real(array), posinf=largest, neginf=-largest), array.dtype))

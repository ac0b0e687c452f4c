"""Spells an op for `opscope repro`, as a call of `tf.raw_ops`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.arrays.values import holds_floats
from opscope.capture.rules.invocations import (
    Given,
    Invocation,
    Spelling,
    Unrepeatable,
    input_from_result,
    result_of,
    spelled,
)
from opscope.capture.sites import Site
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.kernels import rerun_op
from opscope.capture.tensorflow.tensors import numbers_in


def of_op(op_type: str, attributes: Any, inputs: Sequence[Any], count: int, slot: int) -> Invocation:
    """`attributes` are names and values in turn, and `count` is how many results it has."""
    names = ops.operand_names(op_type, len(inputs))
    given = [Given(name, numbers_in(tensor)) for name, tensor in zip(names, inputs, strict=True)]
    invocation = _invocation(op_type, attributes, given, slot)
    invocation.evaluate = lambda arrays: rerun_op(op_type, attributes, count, [np.array(own) for own in arrays])[slot]
    return invocation


def of_node(node: Any, inputs: Sequence[Any], count: int, is_xla: bool, slot: int) -> Invocation:
    invocation = of_op(node.op, ops.executable_attributes(node), inputs, count, slot)
    invocation.is_xla = is_xla
    return invocation


def as_forward(invocation: Invocation) -> Invocation:
    if invocation.result["slot"] is not None:
        raise Unrepeatable("it has several results")
    invocation.differentiated = [at for at, own in enumerate(invocation.tensors) if holds_floats(own.array)]
    return invocation


def of_eager_forward(site: Site | None) -> Invocation:
    """From what the tape gave to the gradient function that is running."""
    taped = private.taped_op()
    if site is None or taped is None or taped.op_type != site.place.type.op or len(taped.gradients) != 1:
        raise Unrepeatable("its gradient function has returned")
    if taped.inputs:
        invocation = of_op(taped.op_type, taped.attributes, taped.inputs, 1, 0)
    else:
        result = numbers_in(taped.outputs[0]) if taped.outputs else None
        given = input_from_result("x", site.place.type.kind, result)
        given.array = np.asarray(given.array, result.dtype if result is not None else None)
        invocation = _invocation(taped.op_type, taped.attributes, [given], 0)
    invocation.incoming = numbers_in(taped.gradients[0])
    return as_forward(invocation)


def _invocation(op_type: str, flat: Any, given: list[Given], slot: int) -> Invocation:
    if ops.is_stateful(op_type) or not hasattr(tf.raw_ops, op_type):
        raise Unrepeatable("it has a state, or is not one of TensorFlow's own ops")
    if any(own.array is None for own in given):
        raise Unrepeatable("one of its inputs is not a tensor of numbers")
    invocation, definition = Invocation(), private.op_def(op_type)
    attributes = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
    tensors, parameters, kwargs = map(invocation.tensor, given), _parameters(op_type), {}
    for argument in definition.input_arg:
        if argument.type_list_attr:
            raise Unrepeatable("it takes a list of several dtypes")
        length = attributes[argument.number_attr] if argument.number_attr else None
        kwargs[parameters[argument.name].name] = (
            next(tensors) if length is None else [next(tensors) for _ in range(length)]
        )
    for attribute in definition.attr:
        if (parameter := parameters.get(attribute.name)) and (value := attributes.get(attribute.name)) is not None:
            spelling = spelled(value, functools.partial(_attribute, attribute.type))
            if spelling != parameter.default:
                kwargs[parameter.name] = spelling
    first, *others = definition.output_arg
    is_bare = not (others or first.number_attr or first.type_list_attr)
    invocation.result = result_of(invocation.step(op_type, [], kwargs), None if is_bare else slot)
    return invocation


@functools.cache
def _parameters(op_type: str) -> dict[str, inspect.Parameter]:
    """By the op's own names, some of which the Python function changes. It lacks those that its inputs settle."""
    definition, parameters = private.op_def(op_type), inspect.signature(getattr(tf.raw_ops, op_type)).parameters
    settled = {name for own in definition.input_arg for name in (own.type_attr, own.number_attr, own.type_list_attr)}
    names = [own.name for own in (*definition.input_arg, *definition.attr) if own.name not in settled]
    renamed = (own for name, own in parameters.items() if name not in names)
    return {name: parameters.get(name) or next(renamed) for name in names}


def _attribute(attribute_type: str, value: Any) -> Spelling | None:
    if isinstance(value, list | tuple):
        return [spelled(item, functools.partial(_attribute, attribute_type)) for item in value]
    if "type" in attribute_type:
        return {"constant": f"tf.{tf.as_dtype(value).name}"}
    if isinstance(value, tf.TensorShape) and value.rank is not None:
        return value.as_list()
    return value.decode(errors="replace") if isinstance(value, bytes) else None

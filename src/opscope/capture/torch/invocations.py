"""Spells a call for `opscope repro`, and the forward op of a gradient from what autograd saved of it."""

import itertools
import keyword
import operator
from typing import Any

import torch
from torch import Tensor

from opscope.capture.rules.invocations import (
    Given,
    Invocation,
    Spelling,
    Unrepeatable,
    input_from_result,
    result_of,
    spelled,
)
from opscope.capture.torch import private
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.ops import Role
from opscope.capture.torch.values import elements_of, holds_floats
from opscope.recording.vocabulary import Provenance


def of_call(call: Call, output: Output, _slot: int) -> Invocation:
    """A foreach op gets lists that have only what went into this result."""
    op, schema = call.op, _schema(call.op.type.kernel)
    if op.may_draw and ("dropout_p" not in op.positions or dict(call.attributes).get("dropout_p")):
        raise Unrepeatable("it draws random numbers")
    invocation, operands = Invocation(), {(own.position, own.index): own for own in call.operands}
    written: set[int] = set()
    places: dict[str, Any] = {}  # the arguments, with a `Given` for each tensor

    def placed(value: Any, position: int, index: int | None = None) -> Any:
        if not isinstance(value, Tensor):
            return value
        operand, name = operands.get((position, index)), call.name_of(position)
        is_lost = operand is not None and operand.before is None
        given = _given(name, value, value if is_lost or operand is None else operand.before)
        given.provenance = Provenance.STAND_IN if is_lost else Provenance.REAL
        if operand is not None and operand.role is not Role.READ:
            written.add(len(invocation.tensors))
        spelling = invocation.tensor(given)
        if operand is not None and operand is output.target:
            invocation.result = spelling
        return given

    for position, value in [*enumerate(call.args), *((op.positions[name], own) for name, own in call.kwargs.items())]:
        name = schema.arguments[position].name
        if isinstance(value, list | tuple):
            is_narrowed = op.by_index and output.index is not None and len(value) == len(call.args[0])
            items = [(at, item) for at, item in enumerate(value) if not is_narrowed or at == output.index]
            places[name] = [placed(item, position, at) for at, item in items]
        elif op.by_index and name == "scalars":
            raise Unrepeatable("it takes the numbers of a whole list as one tensor")
        else:
            places[name] = placed(value, position)
    slot = None if _returns_one_tensor(schema) else 0 if op.by_index else output.index
    _add_step(invocation, op.type.kernel, schema, places)
    target, invocation.result = invocation.result, invocation.result or result_of(0, slot)

    def evaluate(arrays: list[Tensor]) -> Any:
        arrays = [array.clone() if at in written else array for at, array in enumerate(arrays)]

        def filled(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(filled, value))
            return arrays[invocation.tensors.index(value)] if isinstance(value, Given) else value

        values = list(map(filled, places.values()))
        results = op.func(*values[: len(call.args)], **dict(zip(call.kwargs, values[len(call.args) :], strict=True)))
        return arrays[target["tensor"]] if target else results if slot is None else results[slot]

    invocation.evaluate = evaluate
    return invocation


def of_forward(call: Call) -> Invocation:
    """Of the autograd node that is running, which is another by the time that the backlog is looked at."""
    site, node = call.place.forward, None if call.is_deferred else private.current_node()
    if site is None or node is None:
        raise Unrepeatable("its autograd node has gone")
    namespace, _, rest = site.place.type.kernel.partition(".")
    name, _, overload = rest.partition(".")
    kernel = f"{namespace}.{name.removesuffix('_')}.{overload}"
    schema, invocation, attributes = _schema(kernel), Invocation(), dict(site.attributes)
    if not (node.name().lower().startswith(f"{name.replace('_', '')}backward") and _returns_one_tensor(schema)):
        raise Unrepeatable("the autograd node is not that of the op alone")
    saved, places = private.saved_by(node), dict[str, Any]()
    if not all(private.is_ordinary(own) for own in saved.values() if isinstance(own, Tensor)):
        raise Unrepeatable("it is inside a transform")
    for argument in schema.arguments:
        value = saved.get(argument.name)
        if isinstance(value, Tensor):
            places[argument.name] = _given(argument.name, value, value.detach())
            invocation.tensor(places[argument.name], is_differentiated=value.requires_grad and holds_floats(value))
        elif str(argument.type) == "Tensor" and len(schema.arguments) == 1 and saved.get("result") is not None:
            places[argument.name] = given = input_from_result("input", site.place.type.kind, saved["result"].detach())
            given.device = given.array.device.type
            invocation.tensor(given, is_differentiated=True)
        elif "Tensor" in str(argument.type) and (argument.name not in saved or "Optional" not in str(argument.type)):
            raise Unrepeatable("autograd did not save its input")
        elif argument.name in saved or argument.name in attributes:
            places[argument.name] = saved.get(argument.name, attributes.get(argument.name))
        elif not argument.has_default_value():
            raise Unrepeatable("autograd did not save its arguments")
    invocation.result = result_of(_add_step(invocation, kernel, schema, places), None)
    return invocation


def _schema(kernel: str) -> Any:
    if not kernel.startswith("aten."):
        raise Unrepeatable("it is not one of PyTorch's own ops")
    try:
        return private.schema(operator.attrgetter(kernel)(torch.ops))
    except AttributeError:
        raise Unrepeatable("it exists only in place") from None


def _returns_one_tensor(schema: Any) -> bool:
    return [str(own.type) for own in schema.returns] == ["Tensor"]


def _given(name: str, tensor: Tensor, elements: Tensor | None) -> Given:
    if elements_of(tensor) is not tensor:
        raise Unrepeatable("sparse and nested tensors, and subclasses, are not kept")
    name = "input" if name == "self" else name
    return Given(name, elements, strides=list(tensor.stride()), device=tensor.device.type)


def _add_step(invocation: Invocation, kernel: str, schema: Any, places: dict[str, Any]) -> int:
    """What follows the last tensor goes by name, which is easier to read."""

    def own_type(value: Any) -> Spelling | None:
        if isinstance(value, Given):
            return {"tensor": invocation.tensors.index(value)}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"constant": str(value)}
        return {"device": value.type} if isinstance(value, torch.device) else None

    values = {name: spelled(value, own_type) for name, value in places.items()}
    leading = list(itertools.takewhile(lambda own: own.name in values and not own.kwarg_only, schema.arguments))
    unnamed = (at for at, own in enumerate(leading) if "Tensor" in str(own.type) or keyword.iskeyword(own.name))
    args = [values.pop(own.name) for own in leading[: max(unnamed, default=-1) + 1]]
    return invocation.step(kernel, args, values)

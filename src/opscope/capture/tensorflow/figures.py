"""The gradient norm, the learning rate and the loss scale: cells of a call's probes, or eager tensors read late."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.values import Array
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.capture.step_log import Figure, norm_from_squares
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.locator import is_within
from opscope.capture.tensorflow.plan import Body, Plan, Value
from opscope.recording.vocabulary import Phase

_FLOAT = tf.float32.as_datatype_enum


def find_figures(top: Body, scaling: dict[str, Value | None]) -> dict[str, Value]:
    """The scalars that hold a figure, by its column. Each gets a probe, which is then its value."""
    found = dict(scaling)
    for op in (op for body in top.walk() if body.is_probed for op in body.ops):
        handle = op.inputs[0] if op.node.op in ops.VARIABLE_READS else None
        is_rate = bool(handle and handle.variable and handle.variable.name.endswith("learning_rate"))
        if op.note.phase == Phase.OPTIMIZER and (is_rate or is_within(op.first.site, private.RATE_FRAME)):
            found["learning_rate"] = op.first  # a schedule's last op gives its result
        elif op.node.op == "Sqrt" and op.first.is_gradient and _takes_norm(op.first.site, is_scaled=bool(scaling)):
            found.setdefault("gradient_norm", op.first)
    figures = {column: value for column, value in found.items() if value and _can_probe(value)}
    for value in figures.values():
        value.is_probed = True
    return figures


def _takes_norm(site: Site, *, is_scaled: bool) -> bool:
    """Only within Keras's optimizer is it sure that a loss scale has been taken out."""
    return any(is_within(site, frame) for frame in private.NORM_FRAMES[: 1 if is_scaled else None])


def _can_probe(value: Value) -> bool:
    return value.is_float and value.shape == () and value.body.is_probed and not value.is_in_v1_flow


def note_call(session: Session, plan: Plan, probes: Array) -> None:
    def read(body: Body, cell: int | None) -> float | None:
        return probes.item(cell) if cell is not None and probes.item(body.cells.start) == 1 else None

    step, found = session.steps.current, {name: read(own.body, own.cell) for name, own in plan.figures.items()}
    if (scale := found.pop("loss_scale", None)) is not None:
        session.step_log.scaled(step, scale)
        # These are measured without it. Nothing needs the scaled loss, so as a rule that is not computed.
        found |= {name: own * scale for name in ("loss", "gradient_norm") if (own := found.get(name)) is not None}
    for body in plan.passes[-1:]:
        if (squares := read(body, body.squares_cell)) is not None and squares >= 0:
            found["gradient_norm"] = math.sqrt(squares)
    if found:
        session.step_log.note(step, **found)


def elements_of(gradients: Sequence[Any]) -> list[Any]:
    """As `tf.linalg.global_norm` takes them."""
    return [own.values if isinstance(own, tf.IndexedSlices) else own for own in gradients if own is not None]


def eager_norm(gradients: list[Any]) -> Figure:
    if not gradients or not all(type(own) is private.EagerTensor and own.dtype.is_floating for own in gradients):
        return None
    halves = []
    for tensor in gradients:
        if (dtype := tensor.dtype.as_datatype_enum) != _FLOAT:
            (tensor,) = private.run_op("Cast", 1, [tensor], ("SrcT", dtype, "DstT", _FLOAT), tensor.device)
        halves += private.run_op("L2Loss", 1, [tensor], ("T", _FLOAT), tensor.device)
    (half,) = private.run_op("AddN", 1, halves, ("N", len(halves), "T", _FLOAT), halves[0].device)
    return lambda: norm_from_squares(2 * _number(half))


def eager_figure(given: Any) -> Figure:
    """Of a number, a tensor or a variable of Keras's, as it is now."""
    if isinstance(given, int | float):
        return float(given)
    if isinstance(variable := getattr(given, "value", None), tf.Variable) and not tf.distribute.has_strategy():
        (given,) = private.run_op("ReadVariableOp", 1, [variable.handle], ("dtype", variable.dtype.as_datatype_enum))
    return functools.partial(_number, given) if type(given) is private.EagerTensor and given.shape == () else None


def _number(tensor: Any) -> float:
    return float(private.array_of(tensor))

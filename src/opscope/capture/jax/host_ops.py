"""Primitives that NumPy does exactly as XLA would. A replay need not compile them, which is most of its time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscope.capture.arrays.values import Array, is_number
from opscope.capture.jax import private
from opscope.capture.jax.program import Op, Program


def _broadcast(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    in_order = x.transpose(np.argsort(broadcast_dimensions).astype(int))
    return np.broadcast_to(in_order.reshape([lengths.get(axis, 1) for axis in range(len(shape))]), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Array:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _select(which: Array, *cases: Array) -> Array:
    return np.select([which == at for at in range(len(cases) - 1)], cases[:-1], cases[-1]) if cases[1:] else cases[0]


_MOVES: dict[str, Callable[..., Array]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": lambda x, *, new_sizes, dimensions, **_: (x.transpose(dimensions) if dimensions else x).reshape(
        new_sizes
    ),
    "select_n": _select,
    "slice": _slice,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, *, permutation: x.transpose(permutation),
}


# IEEE 754 fixes the results of these, except that XLA may take the smallest numbers as zero.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative,
    "abs": np.abs, "sqrt": np.sqrt, "square": np.square, "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_EXACT_DTYPES = {"float32", "float64", "int32", "bool"}


def on_host(op: Op, program: Program) -> Callable[..., Sequence[Any]] | None:
    position = op.outputs[0]
    if op.equation is None or not is_number(program.dtype(position)) or not program.avals[position].sharding.mesh.empty:
        return None
    dtype, params = program.avals[position].dtype, op.equation.params
    if move := _MOVES.get(op.primitive):
        return lambda *operands: [np.asarray(move(*map(np.asarray, operands), **params), dtype)]
    given = {str(atom.aval.dtype) for atom in op.equation.invars}
    function = _ARITHMETIC.get("square" if op.primitive == "integer_pow" and params["y"] == 2 else op.primitive)
    if op.primitive == "convert_element_type" and dtype.kind == "f":
        function = np.asarray
    is_exact = given | {dtype.name} <= _EXACT_DTYPES and (op.primitive != "div" or dtype.kind == "f")
    if function is None or not is_exact or op.evaluate is None or params.get("out_dtype"):
        return None
    return functools.partial(_compute, function, dtype, op.evaluate)


def _compute(function: Callable[..., Any], dtype: Any, in_xla: Callable[..., Any], *operands: Any) -> Sequence[Any]:
    arrays = [private.as_numpy(operand) for operand in operands]
    with np.errstate(all="ignore"):
        result = np.asarray(function(*arrays), dtype)
        is_doubtful = any(map(_has_subnormal, (*arrays, result)))
    return list(in_xla(*operands)) if is_doubtful else [result]


def _has_subnormal(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(((array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)).any())

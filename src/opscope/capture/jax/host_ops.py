"""Primitives that only move elements, in NumPy. A replay then need not compile them, which is most of its time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscope.capture.arrays.values import Array, is_number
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


def on_host(op: Op, program: Program) -> Callable[..., list[Array]] | None:
    move, position = _MOVES.get(op.primitive), op.outputs[0]
    if move is None or not is_number(program.dtype(position)) or not program.avals[position].sharding.mesh.empty:
        return None
    dtype, params = program.avals[position].dtype, op.equation.params
    return lambda *operands: [np.asarray(move(*map(np.asarray, operands), **params), dtype)]

"""Runs single equations of a jaxpr: as they were traced, or on one device whatever mesh they were traced for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from opscope.capture.jax import private

_PLACING = ("sharding_constraint", "layout_constraint", "relayout", "reshard", "mesh_cast", "device_put")
_PER_DEVICE = ("shard_map", "custom_partitioning")
_is_on_one_device = ContextVar("is_on_one_device", default=False)


@contextmanager
def on_one_device() -> Iterator[None]:
    """Within it, an equation that does not `need_its_mesh` runs on a device of this process, with no collective."""
    token = _is_on_one_device.set(True)
    try:
        with jax.core.eval_context(), jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ())):
            yield
    finally:
        _is_on_one_device.reset(token)


def needs_its_mesh(equation: Any) -> bool:
    inner = (own for callee in private.jaxprs_in(equation.params) for own in callee.eqns)
    return equation.primitive.name in _PER_DEVICE or any(_places(own) or needs_its_mesh(own) for own in inner)


@contextmanager
def context_of(equation: Any) -> Iterator[None]:
    with equation.ctx.manager:
        if _is_on_one_device.get():
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                yield
        else:
            yield


def bind(equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    if _is_on_one_device.get():
        if equation.primitive.name in _PLACING:
            return list(operands)
        params = {name: None if _is_sharding(value) else value for name, value in params.items()}
    with context_of(equation):
        return private.bind(equation.primitive, params, operands)


def constrained(sharding: Any, value: Any) -> list[Any]:
    return [value if _is_on_one_device.get() else jax.lax.with_sharding_constraint(value, sharding)]


def _places(equation: Any) -> bool:
    values = (each for value in equation.params.values() for each in (value if type(value) is tuple else [value]))
    return any(map(_is_sharding, values))


def _is_sharding(value: Any) -> bool:
    return isinstance(value, jax.sharding.Sharding)

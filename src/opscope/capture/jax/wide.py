"""Evaluates an op in float64, to learn what it would have given had nothing overflowed."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from opscope.capture.arrays.values import Array
from opscope.capture.jax import equations, private
from opscope.capture.jax.program import CALLEES


def is_widened(arrays: Sequence[Array | None], originals: Sequence[Array | None]) -> bool:
    pairs = zip(arrays, originals, strict=False)
    return any(new is not None and old is not None and new.dtype != old.dtype for new, old in pairs)


def of_equation(equation: Any, arrays: Sequence[Any]) -> list[Array | None]:
    return _in_float64(_equation, equation, arrays[: len(equation.invars)])


def of_function(closed: Any, arrays: Sequence[Any]) -> list[Array | None]:
    return _in_float64(_function, closed, arrays[: len(closed.in_avals)])


def _in_float64(evaluate: Callable[[Any, Sequence[Any]], list[Any]], op: Any, arrays: Sequence[Any]) -> list[Any]:
    with jax.enable_x64(True):
        return [np.asarray(result) for result in evaluate(op, arrays)]


def _function(callee: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = private.opened(callee)
    bound = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(callee, "consts", ()), *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else bound[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        bound.update(zip(equation.outvars, _equation(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _equation(equation: Any, operands: Sequence[Any]) -> list[Any]:
    if (name := equation.primitive.name) in CALLEES:
        return _function(equation.params[CALLEES[name]], operands)
    if name == "cond":
        return _function(equation.params["branches"][int(operands[0])], operands[1:])
    params = {key: _wide(value) if isinstance(value, np.dtype) else value for key, value in equation.params.items()}
    wide = (np.asarray(own, _wide(atom.aval.dtype)) for own, atom in zip(operands, equation.invars, strict=True))
    return equations.bind(equation.replace(params=params), *wide)


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("float64") if "float" in dtype.name else dtype

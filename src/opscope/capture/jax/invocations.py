"""Spells an equation, or a function of JAX's library, for `opscope repro`: as the primitives that give one result."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, primitives

from opscope.capture.arrays.values import holds_floats, summarize
from opscope.capture.failures import pass_on_signal
from opscope.capture.jax import equations, private, spanning
from opscope.capture.jax.program import CALLEES
from opscope.capture.jax.value_records import to_host
from opscope.capture.rules.invocations import Given, Invocation, Spelling, Unrepeatable, result_of, spelled

_MOST_STEPS = 60

_Source = Callable[[], Spelling]  # called only if the value is needed


def of_equation(equation: Any, names: Sequence[str], values: Sequence[Any], slot: int) -> Invocation:
    invocation = _with_tensors(names, values, equation.invars)
    args = [{"tensor": at} for at in range(len(values))]
    invocation.result = result_of(_add_step(invocation, equation, args), _slot_of(equation, slot))
    invocation.evaluate = lambda arrays: equations.bind(equation, *arrays)[slot]
    return invocation


def of_function(callee: Any, names: Sequence[str], values: Sequence[Any], slot: int) -> Invocation:
    if callee is None:
        raise Unrepeatable("it was not entered")
    jaxpr, constants = private.opened(callee), getattr(callee, "consts", ())
    invocation = _with_tensors(names, values, jaxpr.invars)
    sources: list[_Source] = [functools.partial(dict, tensor=at) for at in range(len(values))]
    invocation.result = _Scope(invocation, callee, sources).read(jaxpr.outvars[slot])
    count = len(values)  # any later tensor is a constant
    invocation.evaluate = lambda arrays: jax.core.eval_jaxpr(jaxpr, constants, *arrays[:count])[slot]
    return invocation


def as_forward(invocation: Invocation, variables: Sequence[int]) -> Invocation:
    """A gradient is only matched to its op by their frames, so this tries whether the op's own is non-finite."""
    arrays, evaluate = [own.array for own in invocation.tensors], invocation.evaluate
    assert evaluate is not None
    floats = [at for at in variables if holds_floats(arrays[at])]

    def forward(*changed: Any) -> Any:
        replaced = dict(zip(floats, changed, strict=True))
        return evaluate([replaced.get(at, array) for at, array in enumerate(arrays)])

    try:
        result, pull_back = jax.vjp(forward, *(arrays[at] for at in floats))
        gradients = pull_back(np.ones(result.shape, result.dtype))
    except Exception as error:
        pass_on_signal(error)
        raise Unrepeatable("it has no gradient of its own") from None
    invocation.differentiated = [
        at for at, own in zip(floats, gradients, strict=True) if summarize(np.asarray(own)).bad
    ]
    return invocation


class _Scope:
    """The variables of one jaxpr. An equation becomes a step when its result is first read."""

    def __init__(self, invocation: Invocation, callee: Any, arguments: Sequence[_Source]) -> None:
        self._invocation, self._jaxpr = invocation, private.opened(callee)
        constants = [functools.cache(functools.partial(self._constant, own)) for own in getattr(callee, "consts", ())]
        self._given: dict[Any, Any] = dict(
            zip([*self._jaxpr.constvars, *self._jaxpr.invars], [*constants, *arguments], strict=True)
        )
        self._makers = {
            own: (at, slot) for at, eqn in enumerate(self._jaxpr.eqns) for slot, own in enumerate(eqn.outvars)
        }
        self._done: dict[int, int | _Scope] = {}

    def read(self, atom: Any) -> Spelling:
        if isinstance(atom, Literal):
            return self._constant(np.asarray(atom.val, atom.aval.dtype))
        if atom in self._given:
            return self._given[atom]()
        at, slot = self._makers[atom]
        equation = self._jaxpr.eqns[at]
        if at not in self._done and (key := CALLEES.get(equation.primitive.name)):
            sources = [functools.partial(self.read, own) for own in equation.invars]
            self._done[at] = _Scope(self._invocation, equation.params[key], sources)
        elif at not in self._done:
            self._done[at] = _add_step(self._invocation, equation, list(map(self.read, equation.invars)))
        if isinstance(done := self._done[at], _Scope):
            return done.read(done._jaxpr.outvars[slot])
        return result_of(done, _slot_of(equation, slot))

    def _constant(self, value: Any) -> Spelling:
        array = np.asarray(value)
        if array.ndim:
            return self._invocation.tensor(Given("constant", array))
        return {"scalar": spelled(array.item(), _parameter), "dtype": array.dtype.name}


def _with_tensors(names: Sequence[str], values: Sequence[Any], variables: Sequence[Any]) -> Invocation:
    invocation = Invocation()
    for name, value, variable in zip(names, values, variables, strict=True):
        if (array := to_host(value)) is None or spanning.is_partial(value):
            raise Unrepeatable("one of its operands is a random key, or lies in other processes")
        invocation.tensor(Given(name, array.astype(variable.aval.dtype, copy=False)))
    return invocation


def _add_step(invocation: Invocation, equation: Any, args: list[Spelling]) -> int:
    if (name := _public_names().get(equation.primitive)) is None:
        raise Unrepeatable(f"JAX has no public name for the primitive {equation.primitive.name}")
    if len(invocation.steps) == _MOST_STEPS:
        raise Unrepeatable(f"it is made of more than {_MOST_STEPS} primitives")
    params = {key: None if isinstance(own, jax.sharding.Sharding) else own for key, own in equation.params.items()}
    return invocation.step(name, args, {key: spelled(value, _parameter) for key, value in params.items()})


def _slot_of(equation: Any, slot: int) -> int | None:
    return slot if equation.primitive.multiple_results else None


@functools.cache
def _public_names() -> dict[Any, str]:
    modules = {"primitives": primitives, "lax.linalg": jax.lax.linalg, "lax": jax.lax}
    return {
        value: f"{path}.{name}"
        for path, module in modules.items()
        for name, value in vars(module).items()
        if name.endswith("_p") and isinstance(value, jax.extend.core.Primitive)
    }


def _parameter(value: Any) -> Spelling | None:
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return spelled(value.item(), _parameter)
    kind = type(value).__name__
    path = next(
        (path for path, module in (("lax", jax.lax), ("lax.linalg", jax.lax.linalg)) if kind in vars(module)), None
    )
    if path and isinstance(value, enum.Enum):
        return {"constant": f"{path}.{kind}.{value.name}"}
    if path and isinstance(value, tuple):
        fields = {name: spelled(own, _parameter) for name, own in value._asdict().items()}  # type: ignore[attr-defined]
        return {"record": f"{path}.{kind}", "fields": fields}
    return None

"""Runs single ops of a `shard_map` for a replay. A value inside it has one more axis, first, with a row per device."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec

from opscope.capture.arrays.values import Array
from opscope.capture.jax import equations, private

Evaluate = Callable[..., Sequence[Any]]


def _sum_over(equation: Any, value: Any) -> list[Any]:
    return [jax.lax.psum(value, equation.params["axes"])]


def _gather_over(equation: Any, value: Any) -> list[Any]:
    params = equation.params
    return [jax.lax.all_gather(value, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"])]


# JAX has checked which values vary between devices. Our probes would not pass that check, so it is turned off, and
# these stand for the primitives that need it.
UNCHECKED: dict[str, Evaluate] = {
    "pvary": lambda _, value: [value],
    "psum_invariant": _sum_over,
    "all_gather_invariant": _gather_over,
}


def can_enter(equation: Any) -> bool:
    mesh, specs = equation.params["mesh"], (*equation.params["in_specs"], *equation.params["out_specs"])
    is_plain = not any(spec.unreduced or spec.reduced for spec in specs)
    return is_plain and private.manual_axes(equation) == set(mesh.axis_names)


class Shards:
    """The mesh is one of our own, since the program's may be abstract or demand that arrays are sharded already."""

    def __init__(self, equation: Any) -> None:
        given = equation.params["mesh"]
        self.count = math.prod(given.axis_sizes)
        devices = np.array(jax.local_devices()[: self.count]).reshape(given.axis_sizes)
        self._mesh = Mesh(devices, given.axis_names, axis_types=(AxisType.Auto,) * devices.ndim)
        self._rows = PartitionSpec(tuple(given.axis_names))

    def split(self, spec: Any) -> Evaluate:
        return self._mapped(lambda whole: [whole[None]], spec, self._rows)

    def merge(self, spec: Any, aval: Any) -> Evaluate:
        merged = self._mapped(lambda rows: [rows[0]], self._rows, spec)

        def run(rows: Any) -> list[Any]:
            (whole,) = merged(rows)
            return [jax.device_put(whole, aval.sharding.spec) if aval.sharding.mesh.explicit_axes else whole]

        return run

    def each(self, evaluate: Evaluate, ranks: Sequence[int]) -> Evaluate:
        """`evaluate` on every device. An operand that has only its own rank, such as a literal, is the same on all."""

        def on_device(*rows: Any) -> list[Any]:
            return [jax.numpy.asarray(result)[None] for result in evaluate(*(row[0] for row in rows))]

        mapped = self._mapped(on_device, self._rows, self._rows)
        return lambda *operands: mapped(*map(self._stacked, operands, ranks))

    def _stacked(self, value: Any, rank: int) -> Any:
        if np.ndim(value) > rank:
            return value
        return _on_host(value, lambda array: np.broadcast_to(array, (self.count, *array.shape)))

    def _mapped(self, function: Evaluate, given: Any, returned: Any) -> Evaluate:
        mapped = jax.jit(jax.shard_map(function, mesh=self._mesh, in_specs=given, out_specs=returned, check_vma=False))
        return functools.partial(self._run, mapped)

    def _run(self, mapped: Evaluate, *operands: Any) -> list[Any]:
        with jax.set_mesh(self._mesh):
            results = mapped(*map(_on_host, operands))
        return list(map(_on_host, results))


class ShardsOnOneDevice(Shards):
    """For a job, where one process lacks the devices. `vmap` stands for each axis, and can run most collectives."""

    def __init__(self, equation: Any) -> None:
        self._sizes = dict(equation.params["mesh"].shape)
        self.count = math.prod(self._sizes.values())

    def split(self, spec: Any) -> Evaluate:
        def rows_of(whole: Array) -> Array:
            return np.stack([whole[index] for index in self._indices(spec, whole.shape)])

        return lambda whole: [_on_host(whole, rows_of)]

    def merge(self, spec: Any, aval: Any) -> Evaluate:
        def whole_of(rows: Array) -> Array:
            whole = np.empty((*aval.shape, *rows.shape[1 + aval.ndim :]), rows.dtype)  # a key has further axes
            for index, row in reversed([*zip(self._indices(spec, aval.shape), rows, strict=True)]):
                whole[index] = row
            return whole

        return lambda rows: [_on_host(rows, whole_of)]

    def each(self, evaluate: Evaluate, ranks: Sequence[int]) -> Evaluate:
        def on_all(*rows: Any) -> list[Any]:
            mapped = evaluate
            for name, size in reversed(self._sizes.items()):
                mapped = jax.vmap(mapped, axis_name=name, axis_size=size)
            results = mapped(*(own.reshape(*self._sizes.values(), *own.shape[1:]) for own in rows))
            return [own.reshape(self.count, *own.shape[len(self._sizes) :]) for own in results]

        def run(*operands: Any) -> list[Any]:
            with equations.on_one_device():
                return list(map(_on_host, compiled(*map(_on_host, map(self._stacked, operands, ranks)))))

        compiled = jax.jit(on_all)
        return run

    def _indices(self, spec: Any, shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        """Of each device's part."""
        axes = [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec]
        for place in np.ndindex(*self._sizes.values()):
            at, index = dict(zip(self._sizes, place, strict=True)), []
            for names, length in zip(axes, shape, strict=False):
                start = 0
                for name in names:
                    length //= self._sizes[name]
                    start += at[name] * length
                index.append(slice(start, start + length))
            yield tuple(index)


def shards_of(equation: Any) -> Shards:
    return ShardsOnOneDevice(equation) if jax.process_count() > 1 else Shards(equation)


def _on_host(value: Any, change: Callable[[Array], Array] = np.asarray) -> Any:
    """A copy that belongs to no mesh."""
    if private.storage(value) is not value:
        return jax.random.wrap_key_data(change(np.asarray(private.storage(value))), impl=jax.random.key_impl(value))
    return change(private.as_numpy(value))

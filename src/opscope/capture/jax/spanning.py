"""Arrays that span several processes. Each process holds a part, unless the array is replicated."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from opscope.capture.arrays.values import Array
from opscope.capture.jax import private


def spans(value: Any) -> bool:
    return type(array := private.storage(value)) is private.ArrayImpl and not array.is_fully_addressable


def is_partial(value: Any) -> bool:
    return spans(value) and not private.storage(value).is_fully_replicated


def own_part(array: Any) -> Array:
    """The shards of this process, side by side."""
    shards = {tuple(cut.start or 0 for cut in shard.index): shard.data for shard in array.addressable_shards}
    starts, lengths = [sorted(set(axis)) for axis in zip(*shards, strict=True)], array.sharding.shard_shape(array.shape)
    part = np.zeros([len(own) * length for own, length in zip(starts, lengths, strict=True)], array.dtype)
    for corner, data in shards.items():
        places = zip(map(list.index, starts, corner), lengths, strict=True)
        part[tuple(slice(place * length, (place + 1) * length) for place, length in places)] = data
    return part


def elements_by_process(array: Any) -> dict[int, list[Any]]:
    """The indices of the shards that each process holds."""
    found: dict[int, list[Any]] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        found.setdefault(device.process_index, []).append(index)
    return found


def line_up(values: Sequence[Any]) -> bool:
    """Whether this process holds the same elements of each, so that an op on its parts is a part of the op."""
    first = private.storage(next(filter(is_partial, values)))
    return all(
        np.shape(value) == first.shape and is_spread_alike(private.storage(value), first)
        if is_partial(value)
        else _is_same_in_each_shard(np.shape(value), first)
        for value in values
    )


def is_spread_alike(array: Any, other: Any) -> bool:
    return bool(array.sharding.is_equivalent_to(other.sharding, array.ndim))


def copy_of(array: Any) -> Any:
    """Made without the other processes."""
    shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def gathered(value: Any) -> Any:
    """All of it, in this process. If it is partial, every process must ask for it at the same point."""
    array = private.storage(value)
    if not array.is_fully_replicated:
        array = jax.jit(_same, out_shardings=jax.NamedSharding(array.sharding.mesh, jax.P()))(array)
    if private.storage(value) is value:
        return np.asarray(array)
    return jax.random.wrap_key_data(np.asarray(array), impl=jax.random.key_impl(value))


def _is_same_in_each_shard(shape: tuple[int, ...], array: Any) -> bool:
    lengths = zip(reversed(shape), reversed(array.sharding.shard_shape(array.shape)), strict=False)
    return all(own in (1, length) for own, length in lengths)


def _same(array: Any) -> Any:
    return array

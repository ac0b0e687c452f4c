"""What a loader's batch is made of, and in which order a `collate_fn` has put the examples into it."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from opscope.capture.torch.storages import has_storage

Order = list[int | None]  # for each position of the batch, that of its item in the list that was collated

_DEPTH, _MOST_FIELDS, _MOST_COMPARED, _HEAD = 3, 64, 8, 8
_NUMBER_BYTES = np.dtype(np.float32).itemsize
_REORDERING = re.compile("sort|shuffle|perm|reverse|flip", re.IGNORECASE)


class Field(NamedTuple):
    name: str
    value: Any
    position: int | None = None  # of the one example that it belongs to


def tensors_of(batch: Any, size: int) -> list[Field]:
    """`size` is the number of examples."""
    found = (own for own in _fields(batch, "batch", size, _DEPTH) if isinstance(own.value, Tensor))
    return [own for own in itertools.islice(found, _MOST_FIELDS) if has_storage(own.value)]


def axis_of(shape: Sequence[int], size: int) -> int | None:
    """The second is where `pad_sequence` puts the examples."""
    return next((axis for axis, length in enumerate(shape[:2]) if length == size), None)


def may_reorder(collate: Any) -> bool:
    """By the names in its own code."""
    while isinstance(collate, functools.partial):
        collate = collate.func
    code = getattr(collate, "__code__", None) or getattr(type(collate).__call__, "__code__", None)
    return code is not None and any(map(_REORDERING.search, _names_in(code)))


def has_size(batch: Any, size: int) -> bool:
    return any(
        own.position is not None or axis_of(own.value.shape, size) is not None for own in tensors_of(batch, size)
    )


def order_by_values(items: list[Any], batch: Any, likely: Order | None) -> Order | None:
    """None if the batch holds none of the items' own numbers. Items that look alike are in the `likely` order."""
    tensors = {own.name: own.value for own in tensors_of(batch, len(items)) if own.value.dim() and own.position is None}
    fewer = [len(own) for own in tensors.values() if len(own) < len(items)]
    sizes = [len(items)] if has_size(batch, len(items)) else fewer
    if not sizes:
        return None
    ends_by_field = defaultdict[str, dict[int, tuple[bytes, bytes]]](dict)
    for position, item in enumerate(items):
        for name, value, _ in itertools.islice(_fields(item, "batch", 0, _DEPTH), _MOST_COMPARED):
            if ends := _ends(value):
                ends_by_field[name][position] = ends
    evidence: list[list[set[int]]] = []
    for name, tensor in itertools.islice(tensors.items(), _MOST_COMPARED):
        if (axis := axis_of(tensor.shape, sizes[0])) is not None:
            rows = [_ends(row) or (b"", b"") for row in tensor.unbind(axis)]
            matching = {field: found for field, ends in ends_by_field.items() if all(found := _matches(rows, ends))}
            # Zeros and ones agree by chance, as token types do with padding, so a field of the same name settles it.
            evidence += [matching[name]] if name in matching else matching.values()
    if not evidence:
        return None
    fitting = [set.intersection(*each) for each in zip(*evidence, strict=True)]
    if likely and len(likely) == len(fitting) and all(map(set.__contains__, fitting, likely)):
        return likely
    return [min(own) if len(own) == 1 else None for own in fitting]


def _matches(rows: list[tuple[bytes, bytes]], items: dict[int, tuple[bytes, bytes]]) -> list[set[int]]:
    """A row may be padded at either end. A field of single numbers, such as labels, is no padded row."""
    if all(len(head) == _NUMBER_BYTES for head, _ in items.values()):
        return [{at for at, ends in items.items() if ends == row} for row in rows]
    by_head, by_tail = defaultdict[bytes, set[int]](set), defaultdict[bytes, set[int]](set)
    for position, (head, tail) in items.items():
        by_head[head].add(position)
        by_tail[tail].add(position)
    lengths = sorted({len(head) for head in by_head}, reverse=True)
    return [
        next(filter(None, (by_head.get(head[:length]) or by_tail.get(tail[-length:]) for length in lengths)), set())
        for head, tail in rows
    ]


def _ends(value: Any) -> tuple[bytes, bytes] | None:
    """Its first and its last few numbers."""
    if isinstance(value, np.ndarray | Tensor):
        if value.dtype.kind not in "biuf" if isinstance(value, np.ndarray) else value.is_complex():
            return None
        flat = value.reshape(-1)
        head, tail = flat[:_HEAD].tolist(), flat[-_HEAD:].tolist()
    else:
        numbers = value if isinstance(value, list | tuple) else [value]
        head, tail = numbers[:_HEAD], numbers[-_HEAD:]
        if not all(isinstance(own, int | float | np.integer | np.floating) for own in (*head, *tail)):
            return None
    with np.errstate(all="ignore"):
        return (np.array(head, np.float32).tobytes(), np.array(tail, np.float32).tobytes()) if head else None


def _fields(value: Any, name: str, size: int, depth: int, position: int | None = None) -> Iterator[Field]:
    is_numbers = isinstance(value, list | tuple) and all(isinstance(own, int | float) for own in value[:_HEAD])
    if is_numbers or isinstance(value, Tensor | np.ndarray | np.number | int | float):
        yield Field(name, value, position)
    elif depth and isinstance(value, list | tuple):
        is_batched = all(isinstance(own, Tensor) and has_storage(own) and own.shape[:1] == (size,) for own in value[:4])
        is_examples = len(value) == size and position is None and not is_batched
        is_examples &= depth < _DEPTH or size > _MOST_COMPARED  # else it is more likely inputs and targets
        for at, own in enumerate(value[:_MOST_FIELDS]):
            yield from _fields(own, f"{name}[{at}]", size, depth - 1, at if is_examples else position)
    elif depth and not isinstance(value, str | bytes | type):
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, own in itertools.islice(members.items(), _MOST_FIELDS):
            yield from _fields(own, name if str(key).startswith("_") else f"{name}.{key}", size, depth - 1, position)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)

"""Summaries that are reduced on a tensor's device and fetched from it, many at a time.

PyTorch has no reduction for tensors of different sizes that gives both ends and keeps a NaN. So they are joined into
rows of one width, the device reduces each row, and the host reduces each tensor's rows.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opscope.capture.torch import private
from opscope.capture.torch.values import NATIVE_FLOATS, in_memory_order, to_numpy
from opscope.recording.summary import Summary

LARGEST_JOINED = 4 * 2**20  # bytes. To copy more takes a GPU longer than a launch of its own
_LEAST_ROOM, _MOST_ROOM = 8 * 2**20, 64 * 2**20
_ROOM_TO_COUNT = 8 * 2**20  # less, since a device widens what it counts
ROW = 1024  # elements. A tensor of fewer is fetched whole
_INF = math.inf

_Kind = tuple[torch.device, torch.dtype]


def has_range(tensor: Tensor) -> bool:
    return tensor.dtype in NATIVE_FLOATS and bool(tensor.numel()) and not private.is_zero_tensor(tensor)


@dataclass(slots=True)
class _Started:
    """Numbers on one device, of one dtype, in runs. The range of a tensor is that of its runs."""

    numbers: list[Tensor] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)


class Ranges:
    """The least and the greatest element of many tensors, in a few launches. The caller makes its ops unobserved.

    `room` is the memory that the device can spare, in bytes. With more, it takes fewer launches.
    """

    def __init__(self, room: int = 0) -> None:
        self._room = room_within(room)
        self._started = defaultdict[_Kind, _Started](_Started)
        self._count = 0

    def start(self, tensors: Iterable[Tensor]) -> None:
        """Each `has_range`. This does not wait, and later work on the current stream may overwrite or free them."""
        alike = defaultdict[_Kind, list[tuple[int, Tensor]]](list)
        for tensor in tensors:
            alike[tensor.device, tensor.dtype].append((self._count, tensor))
            self._count += 1
        for kind, numbered in alike.items():
            _reduce(numbered, self._started[kind], self._room)

    def fetch(self) -> list[Summary | None]:
        """For all that were started, in order, with one read for each device and dtype. None if one is not finite."""
        started, count = self._started, self._count
        self._started, self._count = defaultdict(_Started), 0
        lows, highs = np.full(count, _INF), np.full(count, -_INF)
        for own in started.values():
            numbers = to_numpy(own.numbers[0] if len(own.numbers) == 1 else torch.cat(own.numbers))
            starts = np.cumsum([0, *own.lengths[:-1]])
            with np.errstate(invalid="ignore"):
                np.minimum.at(lows, own.owners, np.minimum.reduceat(numbers, starts))
                np.maximum.at(highs, own.owners, np.maximum.reduceat(numbers, starts))
        return list(map(finite_summary, lows.tolist(), highs.tolist()))


def finite_summaries(tensors: Iterable[Tensor], room: int) -> list[Summary | None]:
    ranges = Ranges(room)
    ranges.start(tensors)
    return ranges.fetch()


def finite_summary(low: float, high: float) -> Summary | None:
    return Summary(0, 0, 0, low, high) if low > -_INF and high < _INF else None


def room_within(spare: int) -> int:
    """How many bytes to join at a time. Some are left for the numbers that come of it."""
    return min(max(spare - spare // 16, _LEAST_ROOM), _MOST_ROOM)


def _reduce(numbered: list[tuple[int, Tensor]], started: _Started, room: int) -> None:
    runs: list[Tensor] = []
    wide: list[tuple[int, Tensor]] = []
    for owner, tensor in numbered:
        if not tensor.is_contiguous():
            tensor = in_memory_order(tensor)
        if tensor.nbytes > LARGEST_JOINED or not tensor.is_contiguous():
            runs += [end.view(1) for end in torch.aminmax(tensor)]
            length = 2
        elif (length := tensor.numel()) < ROW:
            runs.append(tensor.view(-1))
        else:
            wide.append((owner, tensor.view(-1)))
            continue
        started.owners.append(owner)
        started.lengths.append(length)
    for batch in _batches(wide, room):
        runs += torch.aminmax(_rows([flat for _, flat in batch]), dim=1)
        started.owners += 2 * [owner for owner, _ in batch]
        started.lengths += 2 * [-(-flat.numel() // ROW) for _, flat in batch]
    started.numbers.append(torch.cat(runs))


def _batches(numbered: list[tuple[int, Tensor]], room: int) -> Iterator[list[tuple[int, Tensor]]]:
    first = size = 0
    for at, (_, tensor) in enumerate(numbered):
        if size and size + tensor.nbytes > room:
            yield numbered[first:at]
            first, size = at, 0
        size += tensor.nbytes
    if numbered:
        yield numbered[first:]


def _rows(flats: list[Tensor]) -> Tensor:
    """A last row that is short is filled up with elements of the same tensor, which leaves its range as it is."""
    pieces = []
    for flat in flats:
        pieces.append(flat)
        if lacking := -flat.numel() % ROW:
            pieces.append(flat[:lacking])
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(-1, ROW)


def counted_summaries(tensors: Sequence[Tensor]) -> list[Summary]:
    """What `summarize` gives for each. It takes every pass over the elements, since to choose would be to wait."""
    alike = defaultdict[tuple[_Kind, torch.Size], list[tuple[int, Tensor]]](list)
    for owner, tensor in enumerate(tensors):
        distinct = in_memory_order(tensor)
        distinct = distinct.view(-1) if distinct.is_contiguous() else distinct
        alike[(tensor.device, tensor.dtype), distinct.shape].append((owner, distinct))
    owners: list[tuple[int, int]] = []  # each with how often its elements are repeated
    counts: list[Sequence[Tensor]] = []
    ends: list[Sequence[Tensor]] = []
    for batch in (batch for numbered in alike.values() for batch in _batches(numbered, _ROOM_TO_COUNT)):
        stacked = batch[0][1][None] if len(batch) == 1 else torch.stack([distinct for _, distinct in batch])
        dims = tuple(range(1, stacked.dim()))
        counts.append(
            [torch.count_nonzero(test(stacked), dims) for test in (torch.isnan, torch.isposinf, torch.isneginf)]
        )
        ends.append(
            [stacked.nan_to_num(_INF, _INF, _INF).amin(dims), stacked.nan_to_num(-_INF, -_INF, -_INF).amax(dims)]
        )
        owners += [(owner, tensors[owner].numel() // distinct.numel()) for owner, distinct in batch]
    found = {
        owner: Summary(nan * times, pos_inf * times, neg_inf * times, *((low, high) if low <= high else ()))
        for (owner, times), (nan, pos_inf, neg_inf), (low, high) in zip(
            owners, _fetch(counts), _fetch(ends), strict=True
        )
    }
    return [found[owner] for owner in range(len(tensors))]


def _fetch(tables: Sequence[Sequence[Tensor]]) -> list[tuple[Any, ...]]:
    """The rows of tables that are given as columns, with one read for each device and dtype."""
    kinds = [(table[0].device, table[0].dtype) for table in tables]
    columns = defaultdict[_Kind, list[Tensor]](list)
    for kind, table in zip(kinds, tables, strict=True):
        columns[kind] += table
    numbers = {kind: iter(to_numpy(torch.cat(alike)).tolist()) for kind, alike in columns.items()}
    rows: list[tuple[Any, ...]] = []
    for kind, table in zip(kinds, tables, strict=True):
        rows += zip(*[list(islice(numbers[kind], len(column))) for column in table], strict=True)
    return rows

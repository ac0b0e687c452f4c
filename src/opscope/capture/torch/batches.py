"""Summaries that are reduced on a tensor's device, and fetched many at a time. Only `fetch` waits for the device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.capture.torch import private
from opscope.capture.torch.values import NATIVE_FLOATS, in_memory_order, to_numpy
from opscope.recording.summary import Summary

_INF = math.inf


def has_range(tensor: Tensor) -> bool:
    return tensor.dtype in NATIVE_FLOATS and bool(tensor.numel()) and not private.is_zero_tensor(tensor)


def start_range(tensor: Tensor) -> Sequence[Tensor]:
    """Its least and greatest element, which are NaN if any is."""
    return torch.aminmax(tensor if tensor.is_contiguous() else in_memory_order(tensor))


def finite_summaries(ranges: Sequence[Sequence[Tensor]]) -> list[Summary | None]:
    """None stands for a tensor that has non-finite elements."""
    return [Summary(0, 0, 0, low, high) if low > -_INF and high < _INF else None for low, high in fetch(ranges)]


def counted_summaries(tensors: Sequence[Tensor]) -> list[Summary]:
    """What `summarize` gives for each. It takes every pass over the elements, since to choose would be to wait."""
    counts, ranges, repeats = [], [], []
    for tensor in tensors:
        distinct = in_memory_order(tensor)
        counts.append([torch.count_nonzero(test(distinct)) for test in (torch.isnan, torch.isposinf, torch.isneginf)])
        ranges.append([distinct.nan_to_num(_INF, _INF, _INF).amin(), distinct.nan_to_num(-_INF, -_INF, -_INF).amax()])
        repeats.append(tensor.numel() // distinct.numel())
    figures = fetch(counts + ranges)
    return [
        Summary(nan * times, pos_inf * times, neg_inf * times, *((low, high) if low <= high else ()))
        for (nan, pos_inf, neg_inf), (low, high), times in zip(
            figures[: len(counts)], figures[len(counts) :], repeats, strict=True
        )
    ]


def fetch(groups: Sequence[Sequence[Tensor]]) -> list[list[Any]]:
    """The numbers in groups of scalar tensors, with one copy for each device and dtype."""
    kinds = [(group[0].device, group[0].dtype) for group in groups]
    scalars = defaultdict[Any, list[Tensor]](list)
    for kind, group in zip(kinds, groups, strict=True):
        scalars[kind] += group
    numbers = {kind: iter(to_numpy(torch.stack(alike)).tolist()) for kind, alike in scalars.items()}
    return [[next(numbers[kind]) for _ in group] for kind, group in zip(kinds, groups, strict=True)]

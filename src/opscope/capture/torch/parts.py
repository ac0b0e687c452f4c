"""Splits a large foreach or fused op into parts, so that each can be checked before the next is backed up."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opscope.capture.torch import private
from opscope.capture.torch.ops import Op, operands
from opscope.capture.torch.storages import has_storage, size_of
from opscope.capture.torch.values import in_memory_order


def parts_of(op: Op, args: Any, kwargs: dict[str, Any], budget: float) -> list[list[Any]]:
    """The arguments of parts that each write at most `budget` bytes, or one element of each list.

    There are none if it has to stay whole, as when the results could otherwise differ in their last bits.
    """
    if not (op.by_index and op.updates) or op.overwrites:
        return []
    count = len(args[0])
    lists = [value for value in args if isinstance(value, list) and value]
    if any(len(own) != count for own in lists) or any(isinstance(own, Tensor) and own.numel() > 1 for own in args):
        return []
    rows = list(zip(*(own for own in lists if isinstance(own[0], Tensor)), strict=True))
    if not all(private.is_ordinary(tensor) and has_storage(tensor) for row in rows for tensor in row):
        return []
    # A foreach op takes one kernel if all of its tensors suit that, and else another.
    if op.type.op.startswith("foreach_") and len({_suits_fast_kernel(row, args[0][0]) for row in rows}) > 1:
        return []

    def between(start: int, end: int) -> list[Any]:
        return [value[start:end] if isinstance(value, list) else value for value in args]

    starts, total = [0], 0
    for at in range(count):
        size = size_of(operands(op, between(at, at + 1), kwargs)[1])
        if total and total + size > budget:
            starts.append(at)
            total = 0
        total += size
    return list(map(between, starts, [*starts[1:], count])) if len(starts) > 1 else []


def _suits_fast_kernel(row: Sequence[Tensor], first: Tensor) -> bool:
    def form(tensor: Tensor) -> list[tuple[int, int]]:
        return [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]

    lead = row[0]
    is_dense = lead.is_contiguous() or ((own := in_memory_order(lead)).is_contiguous() and own.numel() == lead.numel())
    return is_dense and all(
        (own.dtype, own.device, form(own)) == (first.dtype, first.device, form(lead)) for own in row
    )

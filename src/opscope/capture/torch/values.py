"""Reads the values of tensors: summaries, statistics and raw bytes. Nothing here changes a tensor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opscope.capture.arrays.values import statistics as array_statistics
from opscope.capture.torch import devices, native, private
from opscope.recording.arrays import decode
from opscope.recording.summary import FINITE, Summary

xp = torch

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NATIVE_FLOATS = {torch.float32, torch.float16, torch.bfloat16, torch.float64}
INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float64, torch.float32: torch.float64}
_STRIDED = torch.strided
_INF = math.inf


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def elements_of(tensor: Tensor) -> Tensor | None:
    """The strided tensor that holds the elements of `tensor`: usually itself. None if they cannot be read."""
    if tensor.is_meta or (type(tensor) not in PLAIN_TYPES and private.has_own_dispatch(type(tensor))):
        return None
    if tensor.layout is _STRIDED and not tensor.is_nested:
        return tensor
    if tensor.is_mkldnn:
        return None
    with private.unobserved():
        return private.coo_values(tensor) if tensor.is_sparse else tensor.values()


def holds_floats(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def dtype_of(tensor: Tensor) -> str:
    return dtype_name(tensor.dtype)


def first_true(mask: Tensor, count: int) -> list[int]:
    """Without listing them all."""
    flat, positions, start = mask.reshape(-1).view(torch.uint8), list[int](), 0
    while len(positions) < count and start < len(flat):
        start += int(flat[start:].argmax())
        if not flat[start]:
            break
        positions.append(start)
        start += 1
    return positions


def with_ones(tensor: Tensor, mask: Tensor) -> Tensor:
    return tensor.masked_fill(mask, 1)


def widened(tensor: Tensor) -> Tensor | None:
    wider = _WIDER.get(tensor.dtype)
    return tensor.to(wider) if wider is not None and devices.has_dtype(tensor.device, wider) else None


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor.to(other.device)


def summarize(tensor: Tensor) -> Summary:
    """One pass gives the range and shows any NaN. Elements are counted only when it finds something wrong."""
    if tensor.dtype not in NATIVE_FLOATS:
        return _summarize_unusual(tensor)
    if native.extension and (fields := native.extension.summary_of(tensor)):
        return tuple.__new__(Summary, fields)
    size = tensor.numel()
    if not size or private.is_zero_tensor(tensor):
        return FINITE
    if size == 1:
        low = high = tensor.item()
    else:
        if not tensor.is_contiguous():
            tensor = in_memory_order(tensor)
        lowest, highest = torch.aminmax(tensor)
        low, high = lowest.item(), highest.item()
    if low > -_INF and high < _INF:
        return tuple.__new__(Summary, (0, 0, 0, low, high))  # half the cost of calling the class
    return _count(tensor, low, high, repeats=size // tensor.numel())


def in_memory_order(tensor: Tensor) -> Tensor:
    """The same elements, without repeats from broadcasting, arranged so that a reduction need not copy them."""
    dims = sorted(((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride))[::-1]
    return tensor.as_strided([size for _, size in dims], [stride for stride, _ in dims])


def _count(tensor: Tensor, low: float, high: float, repeats: int) -> Summary:
    has_nan = math.isnan(low)
    nan = _true_count(tensor.isnan()) if has_nan else 0
    if nan == tensor.numel():
        return Summary(nan * repeats, 0, 0)
    pos_inf = _true_count(tensor.isposinf()) if has_nan or high == _INF else 0
    neg_inf = _true_count(tensor.isneginf()) if has_nan or low == -_INF else 0
    if nan + pos_inf + neg_inf == tensor.numel():
        return Summary(nan * repeats, pos_inf * repeats, neg_inf * repeats)
    if not math.isfinite(low):
        low = tensor.nan_to_num(_INF, _INF, _INF).amin().item()
    if not math.isfinite(high):
        high = tensor.nan_to_num(-_INF, -_INF, -_INF).amax().item()
    return Summary(nan * repeats, pos_inf * repeats, neg_inf * repeats, low, high)


def _true_count(mask: Tensor) -> int:
    return int(torch.count_nonzero(mask))


def _summarize_unusual(tensor: Tensor) -> Summary:
    if not holds_floats(tensor) or private.is_zero_tensor(tensor):
        return FINITE
    if tensor.dtype.is_complex:
        # Complex numbers have no order, so the range is that of their parts.
        summary = summarize(torch.view_as_real(_resolved(tensor)))
        return summarize(as_real(tensor))._replace(min=summary.min, max=summary.max) if summary.bad else summary
    return summarize(tensor.float())


def _resolved(tensor: Tensor) -> Tensor:
    """Without a pending conjugation or negation, which PyTorch does not apply inside a dispatch mode."""
    if tensor.is_conj():
        return torch.conj_physical(_resolved(tensor.conj()))
    if tensor.is_neg():
        plain = tensor.new_empty(0).set_(
            tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        return plain.neg()
    return tensor


def as_real(tensor: Tensor) -> Tensor:
    """Floats that are non-finite where `tensor` is, and of a dtype that every op takes."""
    if tensor.dtype.is_complex:
        real, imaginary = torch.view_as_real(_resolved(tensor)).unbind(-1)
        return torch.where(imaginary.isnan() | (real.isfinite() & imaginary.isinf()), imaginary, real)
    return tensor if tensor.dtype in NATIVE_FLOATS else tensor.float()


def non_finite(tensor: Tensor) -> Tensor:
    return as_real(tensor).mul(0).isnan()  # several times faster than isfinite


def holds_numbers(tensor: Tensor) -> bool:
    return (holds_floats(tensor) or tensor.dtype in INTEGERS) and not private.is_zero_tensor(tensor)


def raw_bytes(tensor: Tensor) -> tuple[str, bytes]:
    """The elements in row-major order and their dtype. Floats that the format lacks are widened exactly."""
    tensor = _resolved(tensor)
    if tensor.dtype.is_floating_point and tensor.dtype not in NATIVE_FLOATS:
        tensor = tensor.float()
    elif tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    # Into a copy of our own: exporting the user's tensor to NumPy would make its storage unresizable.
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    data = np.from_dlpack(copy.reshape(-1).view(torch.uint8)).tobytes() if copy.numel() else b""
    return dtype_name(tensor.dtype), data


def to_numpy(tensor: Tensor | None) -> Any:
    if tensor is None or not holds_numbers(tensor):
        return None
    dtype, data = raw_bytes(tensor)
    return decode(dtype, tensor.shape, data)


def statistics(tensor: Tensor, summary: Summary) -> tuple[Summary, dict[str, Any]]:
    """What `--detail stats` adds. The fingerprint needs every byte on the host anyway."""
    dtype, data = raw_bytes(tensor)
    return array_statistics(decode(dtype, [-1], data), summary, data)

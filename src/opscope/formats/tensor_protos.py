"""Decodes a TensorProto, without writing out the values that it only repeats."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.formats import limits
from opscope.formats.protos import dtype_name
from opscope.recording.arrays import widened

_LISTS = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int_val"),
    **dict.fromkeys(("float16", "bfloat16"), "half_val"),
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    **{name: f"{name}_val" for name in ("int64", "uint32", "uint64", "bool", "string")},
}


class Malformed(ValueError):
    """The values do not fit the dtype or the shape."""


class Packed(NamedTuple):
    """A tensor's first elements. The last of them fills the rest of the shape."""

    values: NDArray[Any]
    shape: tuple[int, ...]

    @property
    def repeats(self) -> int:
        return math.prod(self.shape) - len(self.values)

    def array(self) -> NDArray[Any]:
        if len(self.values) == 1:
            return np.broadcast_to(self.values.reshape(()), self.shape)
        whole = np.pad(self.values, (0, self.repeats), "edge") if self.repeats else self.values
        whole = whole.reshape(self.shape)
        whole.flags.writeable = False
        return whole


def shape_of(shape: Any) -> tuple[int, ...] | None:
    """From a TensorShapeProto. An unknown length is -1."""
    limits.check(len(shape.dim), limits.RANK, "the rank of a tensor")
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def is_readable(dtype: str | None) -> bool:
    return dtype in _LISTS


def unpack(proto: Any) -> Packed | None:
    """None for a tensor with no value, or of a dtype that NumPy lacks. bfloat16 is widened, and strings are text."""
    dtype, shape = dtype_name(proto.dtype), shape_of(proto.tensor_shape)
    if dtype is None or dtype not in _LISTS:
        return None
    if shape is None or min(shape, default=0) < 0:
        raise Malformed
    stored = np.dtype({"bfloat16": "<u2", "string": "O"}.get(dtype) or np.dtype(dtype).newbyteorder("<"))
    size = math.prod(length or 1 for length in shape) * stored.itemsize
    limits.check(size, limits.MESSAGE_BYTES, f"the size in bytes of a tensor of shape {list(shape[:8])}")
    try:
        values = _values(proto, dtype, stored, math.prod(shape))
    except (ValueError, OverflowError):
        raise Malformed from None
    if len(values) > math.prod(shape):
        raise Malformed
    if dtype == "bfloat16":
        values = widened(values)
    return Packed(values, shape) if len(values) or not math.prod(shape) else None


def _values(proto: Any, dtype: str, stored: np.dtype[Any], count: int) -> NDArray[Any]:
    content, listed = proto.tensor_content, getattr(proto, _LISTS[dtype])
    if dtype == "string":
        strings = _strings(content, count) if content else listed
        return np.array([string.decode(errors="backslashreplace") for string in strings], object)
    if content:
        if len(content) != count * stored.itemsize:
            raise Malformed
        return np.frombuffer(content, stored)
    if _LISTS[dtype] == "half_val":
        return np.array(listed, np.uint16).view(stored)
    if stored.kind == "c":
        return np.array(listed, f"<f{stored.itemsize // 2}").view(stored)
    return np.array(listed, stored)


def _strings(content: bytes, count: int) -> list[bytes]:
    """Packed strings are all their lengths, as varints, and then all their bytes."""
    lengths, length, shift, at = list[int](), 0, 0, 0
    while len(lengths) < count:
        if at == len(content) or shift > 35:
            raise Malformed
        length, shift, at = length | (content[at] & 0x7F) << shift, shift + 7, at + 1
        if content[at - 1] < 0x80:
            lengths.append(length)
            length = shift = 0
    if at + sum(lengths) != len(content):
        raise Malformed
    return [content[at : (at := at + length)] for length in lengths]

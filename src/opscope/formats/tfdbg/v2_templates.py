"""Reads most traces without decoding them: those of one tensor differ only in their time and their summary."""

import struct
from typing import Any

from opscope.formats.tfdbg.measures import Mode

_WALL_TIME = struct.Struct("<xd")
_TIME_END = _WALL_TIME.size
_WALL_TIME_TAG = 0x09
_CONTENT_TAG = 0x22
_FULL_HEALTH_BYTES = 88


def summary_key(content: bytes) -> bytes:
    """The part of a summary that a measure keeps: not the tensor's id, nor FULL_HEALTH's counts of each sign."""
    return content[8:64] + content[72:80] + b"full" if len(content) == _FULL_HEALTH_BYTES else content[8:]


class Templates:
    """`summaries` holds, for each mode, the measure of each summary that has been decoded."""

    def __init__(self, summaries: dict[int, dict[bytes, int]]) -> None:
        self._summaries = summaries
        self._spans: dict[int, tuple[int, int]] = {}  # where the summary is, in a payload of each length
        self._known: dict[tuple[bytes, bytes], tuple[int, dict[bytes, int]]] = {}

    def learn(self, payload: bytes, trace: Any, site: int) -> None:
        content = trace.tensor_proto.tensor_content
        is_summary = trace.tensor_debug_mode != Mode.FULL_TENSOR and len(content) <= _FULL_HEALTH_BYTES
        if not is_summary or trace.tensor_proto.double_val or payload[0] != _WALL_TIME_TAG:
            return
        begin = payload.rfind(bytes([_CONTENT_TAG, len(content)]) + content) + 2 if content else len(payload)
        if begin >= _TIME_END:
            self._spans[len(payload)] = _, end = begin, begin + len(content)
            around = payload[_TIME_END:begin], payload[end:]
            self._known[around] = site, self._summaries[trace.tensor_debug_mode]

    def recognise(self, payload: bytes) -> tuple[float, int, int] | None:
        """The wall time, the site and the measure."""
        if (span := self._spans.get(len(payload))) is None or payload[0] != _WALL_TIME_TAG:
            return None
        begin, end = span
        if (known := self._known.get((payload[_TIME_END:begin], payload[end:]))) is None:
            return None
        if (measure := known[1].get(summary_key(payload[begin:end]))) is None:
            return None
        return _WALL_TIME.unpack_from(payload)[0], known[0], measure

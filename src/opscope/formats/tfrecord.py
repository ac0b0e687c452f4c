"""TFRecord framing: a length and a payload, each followed by its masked CRC-32C."""

import itertools
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from google_crc32c import value as crc32c

from opscope.formats import limits
from opscope.recording.errors import OpscopeError, file_errors

_HEADER, _FOOTER = 12, 4
_MASK = 0xA282EAD8
_CHUNK = 2**20
_MOST_FALSE_HEADERS = 200_000
# A length below 4 GiB that is not zero. After damage, only such places are tried as the start of a record.
_LIKE_A_HEADER = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)
_header, _footer = struct.Struct("<QI"), struct.Struct("<I")


def _masked(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def framed(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _footer.pack(_masked(length)) + payload + _footer.pack(_masked(payload))


def _length(header: bytes) -> int | None:
    length, crc = _header.unpack(header)
    return length if crc == _masked(header[:8]) else None


class RecordFile:
    """A file that may be damaged or still growing. Each `read` goes on from where the last one stopped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0
        self.size = 0
        self.corrupt_at: set[int] = set()
        self._offset = 0
        self._lengths: dict[bytes, int] = {}

    @property
    def is_cut(self) -> bool:
        """Whether it ends inside a record."""
        return self._offset < self.size and self._offset not in self.corrupt_at

    def read(self) -> Iterator[tuple[int, bytes]]:
        """The offset and the payload of each new record that is sound."""
        with file_errors("read", self.path):
            if (size := self.path.stat().st_size) != self.size:
                with self.path.open("rb") as file:
                    yield from self._records(file, size)
                self.size = size

    def read_at(self, offset: int) -> bytes:
        """The payload of a record that `read` gave."""
        with file_errors("read", self.path), self.path.open("rb") as file:
            file.seek(offset)
            header = file.read(_HEADER)
            length = _length(header) if len(header) == _HEADER else None
            payload = file.read(min(length or 0, self.size))
            if length is not None and file.read(_FOOTER) == _footer.pack(_masked(payload)):
                return payload
        raise OpscopeError(f"{self.path} has changed since it was opened")

    def _records(self, file: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
        wanted, lengths, unpack = _HEADER, self._lengths, _footer.unpack_from
        while self._offset + wanted <= size:
            file.seek(base := self._offset)
            data = file.read(min(max(wanted, _CHUNK), size - base))
            if len(data) < wanted:
                return
            at, end, wanted = 0, len(data), _HEADER
            while at + _HEADER <= end:
                start = at + _HEADER
                length = lengths.get(data[at:start]) or self._checked_length(data[at:start], base + at)
                if length is None:
                    self.corrupt_at.add(base + at)
                    if (found := self._next_header(file, base + at + 1)) is None:
                        return
                    self._offset = found
                    break
                if (stop := start + length) + _FOOTER > end:
                    wanted = _HEADER + length + _FOOTER
                    break
                payload = data[start:stop]
                crc = crc32c(payload)
                if ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF == unpack(data, stop)[0]:  # `_masked`, without a call
                    self.count += 1
                    yield base + at, payload
                else:
                    self.corrupt_at.add(base + at)
                at = stop + _FOOTER
                self._offset = base + at

    def _checked_length(self, header: bytes, offset: int) -> int | None:
        if (length := _length(header)) is not None:
            limits.check(length, limits.MESSAGE_BYTES, f"the length of the record at byte {offset:,} of {self.path}")
            if length < 2**16:
                self._lengths[header] = length
        return length

    @staticmethod
    def _next_header(file: BinaryIO, offset: int) -> int | None:
        file.seek(offset)
        data = file.read(_CHUNK)
        for match in itertools.islice(_LIKE_A_HEADER.finditer(data), _MOST_FALSE_HEADERS):
            header = data[match.start() : match.start() + _HEADER]
            if len(header) == _HEADER and _length(header) is not None:
                return offset + match.start()
        return None

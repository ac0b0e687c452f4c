"""`memory.py` over the native tap's table, which knows every storage. Only those that Python meets get an object."""

from typing import Any

from torch import Tensor, UntypedStorage

from opscope.capture.torch import private
from opscope.capture.torch.memory import Memories, Memory
from opscope.capture.torch.storages import Region
from opscope.capture.torch.taints import StorageTaint


class NativeMemory(Memory):
    """The tap leaves an op to Python if one of its storages has a taint, or is in pieces."""

    __slots__ = ("_pieces", "_taint", "record", "table")
    _pieces: dict[Region, int] | None
    _taint: StorageTaint | None
    record: Any
    table: Any

    @property
    def writer(self) -> int:  # type: ignore[override]
        return int(self.record.writer)

    @property
    def holds_floats(self) -> bool:
        return bool(self.record.holds_floats)

    @holds_floats.setter
    def holds_floats(self, value: bool) -> None:
        self.record.holds_floats = value

    @property
    def is_foreign(self) -> bool:
        return bool(self.record.is_foreign)

    @is_foreign.setter
    def is_foreign(self, value: bool) -> None:
        self.record.is_foreign = value

    @property
    def taint(self) -> StorageTaint | None:
        return self._taint

    @taint.setter
    def taint(self, taint: StorageTaint | None) -> None:
        self._taint, self.record.is_pythons = taint, bool(taint or self._pieces)

    @property
    def pieces(self) -> dict[Region, int] | None:
        return self._pieces

    @pieces.setter
    def pieces(self, pieces: dict[Region, int] | None) -> None:
        self._pieces, self.record.is_pythons = pieces, bool(pieces or self._taint)

    def viewed(self, tensor: Tensor, seq: int) -> None:
        self.table.add_view(self.record, tensor, seq)

    def _view(self, tensor: Tensor) -> int:
        return int(self.table.view(self.record, tensor))

    def _rewritten(self, writer: int) -> None:
        self.record.written(writer)


class NativeMemories(Memories):
    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table

    def of(self, storage: UntypedStorage) -> Memory | None:
        if (memory := self.by_storage.get(id(storage))) is not None:
            return memory
        record = self.table.find(private.identity(storage))
        return None if record is None else self._mirror(storage, record)

    def add(self, storage: UntypedStorage, seq: int, holds_floats: bool) -> Memory:
        return self._mirror(storage, self.table.add(private.identity(storage), seq, holds_floats))

    def clear(self) -> None:
        super().clear()
        self.table.clear()

    def _mirror(self, storage: UntypedStorage, record: Any) -> Memory:
        memory = self._new(NativeMemory, storage)
        memory.record, memory.table, memory._pieces, memory._taint = record, self.table, None, None
        return memory

"""Moves the history of non-finite values between a storage and its shadow."""

import weakref
from typing import NamedTuple

from torch import UntypedStorage

from opscope.capture.torch.memory import Memories
from opscope.capture.torch.taints import StorageTaint


class Doubt(NamedTuple):
    """Why a storage's non-finite values have no history, and the step from which tracing would give them one."""

    reason: str
    since: int


Doubts = weakref.WeakKeyDictionary[UntypedStorage, Doubt]


def give(memories: Memories, storage: UntypedStorage, writer: int, taint: StorageTaint) -> None:
    memories.set_taint(memories.add(storage, writer, True), taint)


def forget(memories: Memories, storage: UntypedStorage | None) -> None:
    if memory := memories.by_storage.pop(id(storage), None):
        memories.set_taint(memory, None)

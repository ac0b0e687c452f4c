"""Moves the history of non-finite values between a storage and its shadow."""

import dataclasses

from torch import UntypedStorage

from opscope.capture.torch.memory import Memories, Taint


def copied(taint: Taint) -> Taint:
    labels = None if taint.labels is None else taint.labels.clone()
    return dataclasses.replace(taint, flows=taint.flows[:], labels=labels)


def give(memories: Memories, storage: UntypedStorage, writer: int, taint: Taint) -> None:
    memories.set_taint(memories.add(storage, writer, True), taint)


def forget(memories: Memories, storage: UntypedStorage | None) -> None:
    if memory := memories.by_storage.pop(id(storage), None):
        memories.set_taint(memory, None)

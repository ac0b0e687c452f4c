"""Finds the index out of range that a program has ended on.

A device asserts, and is then of no more use. So before an embedding or a loss it is told to copy the indices to the
host, which it does in its own time.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.capture.lineage import Flow
from opscope.capture.rules.indices import Lookup, out_of_range
from opscope.capture.session import Session
from opscope.capture.sites import Place
from opscope.capture.stacks import Stack
from opscope.capture.torch import devices, private, values
from opscope.capture.torch.calls import Call
from opscope.capture.torch.events import Events
from opscope.capture.torch.locator import Locator, Scope
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.ops import ASSERTED_INDEXING, Indexing, Op
from opscope.capture.torch.storages import has_storage
from opscope.recording.summary import UNMEASURED

_OPS_AFTER_A_REFUSAL = 8  # more, and the program had caught the error and gone on
_MOST_COPIES, _LARGEST_COPIED = 32, 4 * 2**20
_INDEX_DTYPES = (torch.int64, torch.int32)
_IGNORE_INDEX = -100


class Indexed(NamedTuple):
    op: Op
    where: Place | tuple[Stack, Scope]
    lookup: Lookup
    seq: int | None
    step: int

    @property
    def stack(self) -> Stack:
        return self.where.stack if isinstance(self.where, Place) else self.where[0]


class Lookups:
    """Callers hold the session's lock, and have made their ops unobserved."""

    def __init__(self, session: Session, events: Events, memories: Memories, locator: Locator) -> None:
        self._session, self._events, self._memories, self._locator = session, events, memories, locator
        self._copies: deque[Indexed] = deque(maxlen=_MOST_COPIES)
        self._refused: tuple[Flow, int] | None = None

    def begins(self, op: Op, where: Place | tuple[Stack, Scope], args: Any, step: int) -> None:
        for lookup in _lookups(op, args) if op.indexing in ASSERTED_INDEXING and devices.may_assert(args[0]) else ():
            if lookup.indices.nbytes <= _LARGEST_COPIED:
                with private.unobserved():
                    copy = lookup._replace(indices=devices.copy_on_host(lookup.indices))
                self._copies.append(Indexed(op, where, copy, self._producer(lookup.indices), step))

    def failed(self, op: Op, place: Place, args: Any) -> None:
        for lookup in _lookups(op, args):
            if not devices.may_assert(args[0]) and lookup.outside().any():
                copy = Indexed(op, place, lookup, self._producer(lookup.indices), self._session.steps.current)
                self._refused = self._flow_of(copy), self._session.op_count
                return

    def has_asserted(self, failure: BaseException) -> Indexed | None:
        """The first indices that a device has asserted on."""
        copies = self._copies if isinstance(failure, RuntimeError | IndexError) else ()
        return next((own for own in copies if own.lookup.outside().any()), None)

    def program_failed(self, failure: BaseException) -> None:
        if self._refused and self._session.op_count - self._refused[1] <= _OPS_AFTER_A_REFUSAL:
            self._session.write_history(self._refused[0])
        elif copy := self.has_asserted(failure):
            self._session.write_history(self._flow_of(copy))

    def _flow_of(self, copy: Indexed) -> Flow:
        op, where, lookup, seq, step = copy
        call = Call(op, where if isinstance(where, Place) else self._locator.place_at(op, *where, None))
        call.started = self._session.started + self._session.now()
        self._events.name(call)
        event = self._events.add(call, None, None, None, UNMEASURED, [], () if seq is None else (seq,))
        return out_of_range(lookup, seq, event, step, self._session.lineage, values)

    def _producer(self, indices: Tensor) -> int | None:
        memory = self._memories.find(indices)
        return memory.producers(indices)[0] if memory else None


def _lookups(op: Op, args: Any) -> Iterator[Lookup]:
    shape, name = list(args[0].shape if op.indexing and has_storage(args[0]) else ()), op.arguments[1:3]
    found: list[Lookup] = []
    match op.indexing if shape else None:
        case Indexing.TABLE:
            found = [Lookup(name[0].name, args[1], shape[0])]
        case Indexing.CLASSES:
            ignored = args[4] if len(args) > 4 else _IGNORE_INDEX
            found = [Lookup(name[0].name, args[1], shape[min(1, len(shape) - 1)], ignored=ignored)]
        case Indexing.ALONG if isinstance(args[1], int) and -len(shape) <= args[1] < len(shape):
            found = [Lookup(name[1].name, args[2], shape[args[1]])]
        case Indexing.SUBSCRIPT if not any(own is not None and own.dtype == torch.bool for own in args[1]):
            found = [Lookup("index", own, length, -length) for own, length in zip(args[1], shape, strict=False)]
    return (lookup for lookup in found if _are_indices(lookup.indices))


def _are_indices(value: Any) -> bool:
    return isinstance(value, Tensor) and has_storage(value) and value.dtype in _INDEX_DTYPES and not value.is_meta

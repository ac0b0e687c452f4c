"""An op in the backlog, and the native tap's share of those, which become objects only where the rules need them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from opscope.capture.moment import Clock, Moment
from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.sites import Place
from opscope.capture.torch import batches, devices, private
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.events import DUE, DUE_IF_TAINTED
from opscope.capture.torch.holdings import NativeHoldings
from opscope.capture.torch.native_memory import NativeMemories
from opscope.capture.torch.ops import Op, Role, attributes_of
from opscope.capture.torch.values import in_memory_order
from opscope.recording.summary import Summary

MOST_OPS = 2048

Summaries = dict[int, Summary]  # by `seq`


class Entry(NamedTuple):
    call: Call
    first: Event
    outputs: list[Output]
    moment: Moment


class _Link(NamedTuple):
    """What `native/backlog.h` asks of Python."""

    backlog: object
    writer: object
    steps: object
    clock: Clock
    waiting: Callable[[Op], tuple[bool, bool, int]]
    most_ops: int = MOST_OPS
    Parameter: type = Parameter


class NativeEntries:
    """Each that is taken adds the summaries of its finite results to `summaries`."""

    def __init__(
        self,
        extension: Any,
        backlog: object,
        session: Session,
        clock: Clock,
        memories: NativeMemories,
        may_wait: Callable[[Op], bool],
    ) -> None:
        def waiting(op: Op) -> tuple[bool, bool, int]:
            return may_wait(op), not op.may_draw, -1 if op.padded_dimension is None else op.padded_dimension

        self.holdings, self._session, self._memories = NativeHoldings(extension), session, memories
        link = _Link(backlog, session.writer, session.steps, clock, waiting)
        self.table = extension.Backlog(link, memories.table, self.holdings.table)

    def streams(self) -> Iterator[torch.Stream]:
        for number, index, kind in self.table.streams():
            stream = torch.Stream(stream_id=number, device_index=index, device_type=kind)
            if devices.has_streams(stream.device):
                yield stream

    def measure(self, others: Iterable[Tensor], room: int) -> list[Summary | None]:
        """Completes the rows of their finite results, and does for `others` what `batches.Ranges` would."""
        tensors = [tensor if tensor.is_contiguous() else in_memory_order(tensor) for tensor in others]
        ends = self.table.measure(tensors, batches.room_within(room), batches.LARGEST_JOINED, batches.ROW)
        return [batches.finite_summary(low, high) for low, high in ends]

    def take_spoiled(self, spoiled: Iterable[UntypedStorage], summaries: Summaries) -> list[Entry]:
        """Those that gave a non-finite result, or took a view of such a one or of one of these."""
        return [self._entry(summaries, *own) for own in self.table.take_spoiled(list(map(private.identity, spoiled)))]

    def take_before(self, end: int, summaries: Summaries) -> Iterator[Entry]:
        """Those before that event which meet a taint. Each must be concluded before the next is asked for."""
        while True:
            try:
                if (described := self.table.take_next(end)) is None:
                    return
                yield self._entry(summaries, *described)
            except Exception as error:
                self._session.failed("an op on a device", error)

    def _entry(
        self,
        summaries: Summaries,
        op: Op,
        place: Place,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first: Event,
        moment: Moment,
        operands: list[tuple[Any, ...]],
        results: list[tuple[Any, ...]],
    ) -> Entry:
        call = Call(op, place, args, kwargs, attributes=attributes_of(op, args, kwargs), is_deferred=True)
        call.is_regular = op.padded_dimension is None
        for position, index, role, given, elements, before, origin, producer in operands:
            memory, producers = self._memories.find(origin), () if producer is None else (producer,)
            operand = Operand(position, index, Role(role), given, elements, memory, producers, None)
            if before is not None:
                operand.elements, operand.is_copy = before, True
            call.operands.append(operand)
        written = [operand for operand in call.operands if operand.role is not Role.READ]
        call.written, outputs = written or None, []
        for seq, (elements, origin, site, is_view, index, target, ends) in enumerate(results, first[0]):
            memory, summary = self._memories.find(origin), DUE_IF_TAINTED if is_view else DUE
            assert memory is not None
            inputs = call.inputs_of(index) if op.overwrites or op.by_index else call.operands
            overwritten = None if target is None else written[target]
            outputs.append(Output(elements, memory, seq, site, summary, inputs, index, overwritten))
            if ends and (found := batches.finite_summary(*ends)):
                summaries[seq] = found
        return Entry(call, first, outputs, moment)

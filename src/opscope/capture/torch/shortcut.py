"""Records the ordinary op, with finite results from finite arguments on the CPU, with less work than the recorder does.

It writes the very rows that the recorder would, and changes nothing before it is sure. So wherever it gives up, even
after the op has run, the recorder can take over. A test holds the two to the same recording.

Each call and attribute here is paid for by every op, which is why a few small helpers are written out.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from opscope.capture.session import Session
from opscope.capture.sites import Attributes, Place
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.private import identity, next_node_number
from opscope.capture.torch.values import INTEGERS, Gauge
from opscope.recording.summary import FINITE, UNMEASURED
from opscope.recording.vocabulary import Phase

_READ, _UPDATED, _ATTRIBUTE, _IGNORED = Role.READ, Role.UPDATED, Role.ATTRIBUTE, Role.IGNORED
_FORWARD, _STRIDED, _INF = Phase.FORWARD, torch.strided, math.inf

Inputs = tuple[tuple[int, ...], Attributes]


class Shortcut:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, memories: Memories, locator: Locator) -> None:
        self._session, self._memories, self._locator = session, memories, locator
        self._find, self._writer, self._steps = memories.by_storage.get, session.writer, session.steps
        self._gauge = Gauge()

    def inputs(self, op: Op, place: Place, args: Any, kwargs: dict[str, Any] | None) -> Inputs | None:
        """The op's edges and attributes, if nothing needs doing before it runs."""
        if not (op.is_ordinary or op.base == "item"):
            return None
        if op.updates and (place.phase is _FORWARD or torch.is_grad_enabled()):
            return None
        edges: tuple[int, ...] = ()
        attributes: Attributes = ()
        arguments = op.arguments
        for position, value in enumerate(args):
            name, role = arguments[position]
            if role is _READ or role is _UPDATED:
                if (kind := type(value)) is Tensor or kind is Parameter:
                    memory = self._find(id(value.untyped_storage())) if value.layout is _STRIDED else None
                    if memory is None or memory.taint or memory.pieces:
                        return None
                    view = memory.views and memory.views.get(identity(value))
                    edges += (view[0] if view and view[1] == value.shape else memory.writer,)
                elif kind is float or kind is int:
                    attributes += ((name, value),)
                elif value is not None:
                    return None
            elif role is _ATTRIBUTE:
                attributes += ((name, value),)
        if kwargs:
            for name, value in kwargs.items():
                if (role := arguments[op.positions[name]].role) is _ATTRIBUTE:
                    attributes += ((name, value),)
                elif role is not _IGNORED:
                    return None
        return edges, attributes

    def record(self, op: Op, place: Place, args: Any, inputs: Inputs, result: Any, started: int, duration: int) -> bool:
        session, steps, repeats = self._session, self._steps, place.repeats
        count = repeats.count if repeats.lap == steps.lap else 0
        if count >= len(repeats.names):
            return False
        node, time, (edges, attributes) = repeats.names[count], started - session.started, inputs
        if (kind := type(result)) is Tensor or kind is Parameter:
            dtype = result.dtype
            site = place.sites.get((node, 0, dtype))
            if site is None or site.wants or not result.is_cpu or result.layout is not _STRIDED or result.is_nested:
                return False
            storage, shape = result.untyped_storage(), result.shape
            memory = self._find(id(storage))
            if memory is not None and (memory.taint or memory.pieces or not (memory.holds_floats or dtype in INTEGERS)):
                return False
            is_view = memory is not None and not op.updates
            if op.updates and result.nbytes != storage.nbytes():
                return False
            if (summary := FINITE if is_view else self._gauge.if_finite(result, dtype)) is None:
                return False
            extra = None if attributes == site.attributes else {"attributes": attributes}
            seq = self._writer.add_event(site.id, steps.current, time, duration, edges, shape, summary, extra)
            if memory is None:
                self._memories.add(storage, seq, dtype not in INTEGERS)
            elif is_view:
                memory.viewed(identity(result), shape, seq)
            else:
                memory.writer, memory.views = seq, None
        elif kind is float or kind is int or kind is bool:
            if (site := place.sites.get((node, None, None))) is None or site.wants or attributes != site.attributes:
                return False
            if not -_INF < result < _INF:
                return False
            self._writer.add_event(site.id, steps.current, time, duration, edges, None, UNMEASURED, None)
        else:
            return False
        repeats.lap, repeats.count = steps.lap, count + 1
        session.op_count += 1
        nodes, end = self._locator.thread.nodes, next_node_number()
        if nodes is None or end > nodes.next_number:
            self._locator.claim_nodes(op, site, end, args, ())
        return True

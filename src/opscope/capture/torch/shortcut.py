"""Records the ordinary op, with one finite result from finite arguments, with less work than the recorder does.

It writes the very row that the recorder would, and changes nothing before it is sure. So wherever it gives up, even
after the op has run, the recorder can take over. A test holds the two to the same recording.
"""

from typing import Any

import torch

from opscope.capture.session import Session
from opscope.capture.sites import Attributes, Place
from opscope.capture.torch import private
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.values import NATIVE_FLOATS, PLAIN_TYPES, summarize
from opscope.recording.summary import FINITE
from opscope.recording.vocabulary import Phase

_ATTRIBUTE, _IGNORED, _FORWARD, _STRIDED = Role.ATTRIBUTE, Role.IGNORED, Phase.FORWARD, torch.strided

Inputs = tuple[tuple[int, ...], Attributes]


class Shortcut:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, memories: Memories, locator: Locator) -> None:
        self._session, self._memories, self._locator = session, memories, locator
        self._is_enough = session.options.detail == "health"

    def inputs(self, op: Op, place: Place, args: Any, kwargs: dict[str, Any]) -> Inputs | None:
        """The op's edges and attributes, if nothing needs doing before it runs."""
        if not (op.is_ordinary and self._is_enough) or self._session.observers:
            return None
        if op.updates and (place.phase is _FORWARD or torch.is_grad_enabled()):
            return None
        edges: tuple[int, ...] = ()
        attributes: Attributes = ()
        for (name, role), value in zip(op.arguments, args):  # noqa: B905
            if role is _ATTRIBUTE:
                attributes += ((name, value),)
            elif role is _IGNORED or value is None:
                pass
            elif type(value) in PLAIN_TYPES and value.layout is _STRIDED:
                memory = self._memories.by_storage.get(id(value.untyped_storage()))
                if memory is None or memory.taint or memory.pieces:
                    return None
                edges += memory.producers(value) if memory.views else (memory.writer,)
            elif type(value) is float or type(value) is int:
                attributes += ((name, value),)
            else:
                return None
        for name, value in kwargs.items():
            if (role := op.arguments[op.positions[name]].role) is _ATTRIBUTE:
                attributes += ((name, value),)
            elif role is not _IGNORED:
                return None
        return edges, attributes

    def record(self, op: Op, place: Place, args: Any, inputs: Inputs, result: Any, started: int, duration: int) -> bool:
        session, repeats = self._session, place.repeats
        count = repeats.count if repeats.lap == session.steps.lap else 0
        if type(result) not in PLAIN_TYPES or count >= len(repeats.names):
            return False
        dtype = result.dtype
        site = place.sites.get((repeats.names[count], 0, dtype))
        is_plain = result.layout is _STRIDED and not result.is_nested and not result.is_meta
        if site is None or site.wants or dtype not in NATIVE_FLOATS or not is_plain:
            return False
        storage = result.untyped_storage()
        memory = self._memories.by_storage.get(id(storage))
        is_view = memory is not None and not op.updates
        if memory is not None and (memory.taint or memory.pieces or not memory.holds_floats):
            return False
        if op.updates and result.nbytes != storage.nbytes():
            return False
        summary = FINITE if is_view else summarize(result)
        if summary.nan or summary.pos_inf or summary.neg_inf:
            return False

        repeats.lap, repeats.count = session.steps.lap, count + 1
        session.op_count += 1
        edges, attributes = inputs
        extra = None if attributes == site.attributes else {"attributes": attributes}
        time, shape = started - session.started, tuple(result.shape)
        seq = session.writer.add_event(site.id, session.steps.current, time, duration, edges, shape, summary, extra)
        if memory is None:
            self._memories.add(storage, seq, True)
        elif is_view:
            memory.viewed(result, seq)
        else:
            memory.writer, memory.views = seq, None
        self._locator.claim_nodes(op, site, private.next_node_number(), args, ())
        return True

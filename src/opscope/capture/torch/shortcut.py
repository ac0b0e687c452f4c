"""Records the ordinary op, with finite results from finite arguments on the CPU, with less work than the recorder does.

It writes the very rows that the recorder would, and changes nothing before it is sure. So wherever it gives up, even
after the op has run, the recorder can take over. A test holds the two to the same recording.

Each call and attribute here is paid for by every op, which is why a few small helpers are written out.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, aminmax
from torch.nn import Parameter

from opscope.capture.session import Session
from opscope.capture.sites import Attributes, Place, Site
from opscope.capture.torch import private
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.memory import Memories, Memory
from opscope.capture.torch.ops import Op, Role
from opscope.capture.torch.private import identity, next_node_number
from opscope.capture.torch.values import INTEGERS, NATIVE_FLOATS, summarize
from opscope.recording.summary import UNMEASURED
from opscope.recording.vocabulary import Phase

_IGNORED, _FORWARD = Role.IGNORED, Phase.FORWARD
_STRIDED, _INF, _NULL = torch.strided, math.inf, math.nan
_LARGEST_COPIED = 2**12  # elements. Up to here it is quicker to let a reduction copy a tensor that is not contiguous

Inputs = tuple[tuple[int, ...], Attributes, Memory | None]  # edges, attributes, and what the op updates


@dataclass(eq=False, slots=True)
class _CachedResult:
    """What follows from the dtype and shape that one run of an op gave in the last step, and will likely give again."""

    site: Site
    dtype: torch.dtype
    shape: tuple[int, ...]
    holds_floats: bool
    is_single: bool
    is_small: bool
    ends: tuple[Tensor, ...] | None  # where to have its range written,
    numbers: Any  # and the same memory as Python reads it, which is quicker than `item`


class Shortcut:
    """Callers hold the session's lock."""

    def __init__(self, session: Session, memories: Memories, locator: Locator) -> None:
        self._session, self._memories, self._locator = session, memories, locator
        self._find, self._writer, self._steps = memories.by_storage.get, session.writer, session.steps
        self._ends: dict[torch.dtype, tuple[tuple[Tensor, ...], Any]] = {}
        with private.unobserved(), torch.inference_mode(False):
            for numbers in (np.zeros(2, np.float32), np.zeros(2, np.float64)):
                pair = torch.from_numpy(numbers)
                self._ends[pair.dtype] = pair.unbind(), numbers.data

    def inputs(self, op: Op, place: Place, args: Any, kwargs: dict[str, Any] | None) -> Inputs | None:
        """None if something needs doing before the op runs."""
        if not op.is_ordinary:
            return None
        edges: tuple[int, ...] = ()
        attributes: Attributes = ()
        first = None
        for name, value in zip(op.used_names, args):  # noqa: B905
            if not name:
                continue
            if (kind := type(value)) is Tensor or kind is Parameter:
                memory = self._find(id(value.untyped_storage())) if value.layout is _STRIDED else None
                if memory is None or memory.taint or memory.pieces:
                    return None
                if memory.views and (view := memory.views.get(identity(value))) and view[1] == value.shape:
                    edges += (view[0],)
                else:
                    edges += (memory.writer,)
                if first is None:
                    first = memory
            elif kind is float or kind is int or name in op.attribute_names:
                attributes += ((name, value),)
            elif value is not None:
                return None
        if kwargs:
            for name, value in kwargs.items():
                if name in op.attribute_names:
                    attributes += ((name, value),)
                elif op.arguments[op.positions[name]].role is not _IGNORED:
                    return None
        if not op.updates:
            return edges, attributes, None
        return None if place.phase is _FORWARD or torch.is_grad_enabled() else (edges, attributes, first)

    def record(self, op: Op, place: Place, args: Any, inputs: Inputs, result: Any, started: int, duration: int) -> bool:
        session, steps, repeats = self._session, self._steps, place.repeats
        count = repeats.count if repeats.name_epoch == steps.name_epoch else 0
        time, (edges, attributes, memory) = started - session.started, inputs
        if (kind := type(result)) is Tensor or kind is Parameter:
            cached = place.cached_results.get(count)
            if not result.is_cpu or result.layout is not _STRIDED or result.is_nested:
                return False
            if op.takes_zero_tensors and private.is_zero_tensor(result):
                return False
            if cached is None or result.dtype is not cached.dtype or result.shape != cached.shape:
                cached = self._cache_result(place, count, result)
            if cached is None:
                return False
            site, storage, is_view = cached.site, result.untyped_storage(), False
            if memory is not None:
                if result.nbytes != storage.nbytes():
                    return False
            elif (memory := self._find(id(storage))) is not None:
                if memory.taint or memory.pieces or (cached.holds_floats and not memory.holds_floats):
                    return False
                is_view = True
            if is_view or not cached.holds_floats:
                low = high = _NULL
            elif cached.ends and (cached.is_small or result.is_contiguous()):
                aminmax(result, out=cached.ends)
                low, high = cached.numbers
                if not (low > -_INF and high < _INF):
                    return False
            elif cached.is_single:
                if not -_INF < (low := result.item()) < _INF:
                    return False
                high = low
            elif (summary := summarize(result)).bad:
                return False
            else:
                low, high = (_NULL if end is None else end for end in (summary.min, summary.max))
            changed = None if attributes == site.attributes else attributes
            seq = self._writer.add_finite(
                site.id, steps.current, time, duration, edges, cached.shape, low, high, changed
            )
            if memory is None:
                self._memories.add(storage, seq, cached.holds_floats)
            elif is_view:
                memory.viewed(identity(result), cached.shape, seq)
            else:
                memory.writer, memory.views = seq, None
        elif (kind is float or kind is int or kind is bool) and count < len(repeats.names):
            site = place.sites.get((repeats.names[count], None, None))
            if site is None or site.wants or attributes != site.attributes or not -_INF < result < _INF:
                return False
            self._writer.add_event(site.id, steps.current, time, duration, edges, None, UNMEASURED, None)
        else:
            return False
        repeats.name_epoch, repeats.count = steps.name_epoch, count + 1
        session.op_count += 1
        nodes, end = self._locator.thread.nodes, next_node_number()
        if nodes is None or end > nodes.next_number:
            self._locator.claim_nodes(op, site, end, args, ())
        return True

    def _cache_result(self, place: Place, count: int, result: Tensor) -> _CachedResult | None:
        dtype, names = result.dtype, place.repeats.names
        site = place.sites.get((names[count], 0, dtype)) if count < len(names) else None
        if site is None or site.wants or dtype not in NATIVE_FLOATS | INTEGERS or private.is_zero_tensor(result):
            return None
        size = result.numel()
        ends = self._ends.get(dtype, (None, None)) if size > 1 else (None, None)
        cached = _CachedResult(
            site, dtype, tuple(result.shape), dtype not in INTEGERS, size == 1, size <= _LARGEST_COPIED, *ends
        )
        place.cached_results[count] = cached
        return cached

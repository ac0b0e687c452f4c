"""Taints are kept by storage, which makes them right through views and writes in place. The rules see a view's."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opscope.capture.lineage import Flow, by_blame
from opscope.capture.rules.runs import ArrayOps, NanTest, Taint, TaintedElements
from opscope.capture.torch.storages import Region, covers_storage
from opscope.capture.torch.values import holds_floats, in_memory_order, non_finite, summarize
from opscope.recording.vocabulary import Cause, Kind


@dataclass(slots=True)
class StorageTaint:
    """The flows that may be in a storage. With several, `labels` holds for each element the index of its own."""

    flows: list[Flow]
    labels: Tensor | None = None
    is_fresh: bool = True  # nothing has written to the storage since, so a view of all of it does hold them
    bytes_written: int = 0
    choice: Flow | None = None
    tests: Sequence[NanTest] = ()
    wide: Tensor | None = None  # laid out as the storage is, like the labels

    @property
    def is_unwritten(self) -> bool:
        return self.is_fresh and len(self.flows) == 1 and self.flows[0].site.place.type.kind == Kind.EMPTY

    def copy(self) -> "StorageTaint":
        return replace(self, flows=self.flows[:], labels=None if self.labels is None else self.labels.clone())

    def parts_in(self, layout: Tensor, values: Tensor) -> list[TaintedElements]:
        """The flows that really are in a view. `values` is the view `layout`, or a copy of it."""
        if not self.flows or not holds_floats(values):
            return []
        bad, labels = non_finite(values), _under(self.labels, layout)
        if labels is None:
            return [TaintedElements(min(self.flows, key=by_blame), bad)] if bad.any() else []
        masks = (bad & (labels == label) for label in range(len(self.flows)))
        return [TaintedElements(flow, mask) for flow, mask in zip(self.flows, masks, strict=True) if mask.any()]


class ViewTaint(Taint):
    """It looks at the elements only when asked. With `is_computed_with`, any huge number in unwritten memory counts."""

    def __init__(
        self, stored: StorageTaint, layout: Tensor, values: Tensor | None, *, is_computed_with: bool = False
    ) -> None:
        super().__init__((), tuple(stored.tests), stored.choice, _under(stored.wide, layout))
        self.stored, self._layout, self._values, self._is_computed_with = stored, layout, values, is_computed_with

    @property
    def possible_flows(self) -> list[Flow]:
        return sorted(self.stored.flows, key=by_blame)

    @property
    def is_certain(self) -> bool:
        return self.stored.is_fresh

    @property
    def flows(self) -> list[Flow]:
        stored, values = self.stored, self._values
        if stored.is_fresh and not stored.is_unwritten and values is self._layout and covers_storage(values):
            return self.possible_flows
        return sorted((part.flow for part in self._parts), key=by_blame)

    def elements(self, array: Tensor, ops: ArrayOps) -> list[TaintedElements]:
        if self.stored.is_unwritten and self._is_computed_with and _holds_huge_numbers(array):
            return [TaintedElements(self.stored.flows[0], torch.ones_like(array, dtype=torch.bool))]
        return self._parts

    def density(self) -> tuple[int, int] | None:
        distinct = None if self._values is None or not self.stored.is_fresh else in_memory_order(self._values)
        is_whole = distinct is not None and distinct.is_contiguous() and covers_storage(distinct)
        return (self.stored.flows[0].summary.bad, distinct.numel()) if distinct is not None and is_whole else None

    def region_of(self, flow: Flow) -> Region | None:
        if flow.birth is not flow:
            region: Region | None = flow.region
            return region
        return Region.of(self._layout) if flow.source.cause == Cause.DATA else None

    @functools.cached_property
    def _parts(self) -> list[TaintedElements]:
        return [] if self._values is None else self.stored.parts_in(self._layout, self._values)


def after_write(old: StorageTaint | None, tensor: Tensor, written: Taint | None) -> StorageTaint | None:
    """The taint of a storage, once an op has given the view `tensor` of it values that have the taint `written`."""
    old = None if covers_storage(tensor) else old
    if written is None or not written.parts:
        return old and _after_finite_write(old, tensor)
    taint = StorageTaint(old.flows[:], old.labels, False, old.bytes_written) if old else StorageTaint([])
    keys = [flow.source.key for flow in taint.flows]
    for flow in reversed(written.flows):
        if flow.source.key in keys:
            taint.flows[keys.index(flow.source.key)] = flow
        else:
            keys.append(flow.source.key)
            taint.flows.append(flow)
    if len(keys) > 1:
        if taint.labels is None:
            taint.labels = _beside_storage(tensor, torch.int16)
        if (labels := _under(taint.labels, tensor)) is not None:
            for flow, mask, _ in written.parts:
                label = keys.index(flow.source.key)
                labels.fill_(label) if mask is None else labels.masked_fill_(mask, label)
    if written.wide is not None and covers_storage(tensor):
        taint.wide = _beside_storage(tensor, written.wide.dtype)
        taint.wide.as_strided(tensor.shape, tensor.stride()).copy_(written.wide)
    return taint


def _beside_storage(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # or nothing could update it after that mode ends
        count = tensor.untyped_storage().nbytes() // tensor.element_size()
        return torch.zeros(count, dtype=dtype, device=tensor.device)


def _under(flat: Tensor | None, view: Tensor) -> Tensor | None:
    """What lies under a view, unless that reads its storage as a dtype of another size."""
    if flat is None or flat.numel() * view.element_size() != view.untyped_storage().nbytes():
        return None
    return flat.as_strided(view.shape, view.stride(), view.storage_offset())


def _after_finite_write(taint: StorageTaint, piece: Tensor) -> StorageTaint | None:
    """Once as much as the whole storage has been written piece by piece, look whether anything bad is left."""
    taint.is_fresh, taint.wide = False, None
    taint.bytes_written += piece.nbytes
    storage = piece.untyped_storage()
    if taint.bytes_written < storage.nbytes() or not holds_floats(piece):
        return taint
    taint.bytes_written = 0
    return taint if summarize(whole_storage(piece)).bad else None


def whole_storage(piece: Tensor) -> Tensor:
    return piece.as_strided([piece.untyped_storage().nbytes() // piece.element_size()], [1], 0)


def _holds_huge_numbers(values: Tensor) -> bool:
    summary = summarize(values)
    return summary.min is not None and max(-summary.min, summary.max or 0) > torch.finfo(values.dtype).max ** 0.5

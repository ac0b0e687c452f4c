"""Watches a loader fetch and collate examples, in the training process or in a worker, which reports in a file."""

import json
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from torch.utils.data import default_collate

from opscope.capture.host_data import float_errors
from opscope.capture.host_data.lines import lines_at
from opscope.capture.patches import Function, patch
from opscope.capture.torch import collation, private
from opscope.capture.torch.collation import Order
from opscope.recording.layout import mark_mode

# It is given the loader's indices, and the order of their examples in the batch: None if that cannot be told.
Reordered = Callable[[list[int], Order | None], None]

_FIRST_LOOKS, _BATCHES_BETWEEN_LOOKS = 4, 64
_LARGEST_REPORT = 2**19


def as_indices(index: Any) -> list[int] | None:
    """Of what a sampler gave, unless its keys are no numbers."""
    with suppress(TypeError):
        return [operator.index(index)] if getattr(index, "ndim", 0) == 0 else as_indices(index.tolist())
    with suppress(TypeError):
        return list(map(operator.index, index))
    return None


def example_at(innermost: FrameType) -> int | None:
    """The index in the whole data set of the example that this frame is a part of fetching."""
    for frame, _ in traceback.walk_stack(innermost):
        if private.gets_item(frame) and (index := as_indices(frame.f_locals.get(private.ITEM_INDEX))):
            return in_whole(subsets_of(frame.f_locals.get("self")), index[0])
    return None


def subsets_of(dataset: Any) -> list[Any]:
    """The indices of each `Subset` that lies between a loader and the whole data set."""
    dataset = dataset.dataset if isinstance(dataset, private.FETCHER) else dataset
    return [dataset.indices, *subsets_of(dataset.dataset)] if isinstance(dataset, private.SUBSET) else []


def in_whole(subsets: list[Any], index: int) -> int:
    for indices in subsets:
        index = int(indices[index])
    return index


def watch_collation(undo: ExitStack, reordered: Reordered, hidden: Callable[[], AbstractContextManager[Any]]) -> None:
    def make_fetcher(make: Function, fetcher: Any, /, *args: Any, **kwargs: Any) -> None:
        make(fetcher, *args, **kwargs)
        if fetcher.auto_collation and fetcher.collate_fn is not default_collate:
            fetcher.collate_fn = _Collator(fetcher.collate_fn, reordered, hidden)

    patch(undo, private.FETCHER, "__init__", make_fetcher)


class _Collator:
    """To compare values takes time, so a function that has always kept the order is looked at only now and then."""

    def __init__(self, collate: Function, reordered: Reordered, hidden: Callable[[], AbstractContextManager[Any]]):
        self._collate, self._reordered, self._hidden = collate, reordered, hidden
        self._is_suspect, self._count = collation.may_reorder(collate), 0

    def __call__(self, items: Any) -> Any:
        before = list(items) if isinstance(items, list) else []
        try:
            batch = self._collate(items)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # a worker formats it at once
            raise
        self._count += 1
        if before and (indices := as_indices(sys._getframe(1).f_locals.get(private.BATCH_INDEX))):
            as_given: Order = list(range(len(indices)))
            order = None
            with self._hidden(), suppress(RuntimeError, TypeError, ValueError, OverflowError):
                order = self._order(before, items, batch) if len(before) == len(indices) else None
            if order != as_given:
                self._is_suspect = True
                self._reordered(indices, order)
        return batch

    def _order(self, before: list[Any], after: list[Any], batch: Any) -> Order | None:
        positions = {id(item): at for at, item in enumerate(before)}
        is_moved = len(after) != len(before) or any(map(operator.is_not, before, after))
        likely: Order = [positions.get(id(item)) for item in after] if is_moved else list(range(len(before)))
        is_due = self._is_suspect or self._count <= _FIRST_LOOKS or not self._count % _BATCHES_BETWEEN_LOOKS
        if not (is_due or is_moved) and collation.has_size(batch, len(before)):
            return likely
        found = collation.order_by_values(before, batch, likely)
        return found or (likely if is_moved or not collation.may_reorder(self._collate) else None)


def begin_worker(report: Path, own_beginning: Function | None, worker: int) -> None:
    """In the place of a loader's `worker_init_fn`. Its hooks last as long as the worker does."""
    path, hooks = report.with_name(f"{report.name}-{worker}"), ExitStack()

    def add(entry: dict[str, Any]) -> None:
        with suppress(OSError):
            if path.exists() and path.stat().st_size > _LARGEST_REPORT:
                path.replace(path.with_name(f"{path.name}-earlier"))
            path.touch(mark_mode(path))
            with path.open("a") as file:
                print(json.dumps(entry), file=file)

    def heard(message: str, frame: FrameType) -> None:
        if (example := example_at(frame)) is not None:
            add({"message": message, "lines": lines_at(frame), "example": example})

    float_errors.listen(hooks, heard)
    watch_collation(hooks, lambda indices, order: add({"indices": indices, "order": order}), nullcontext)
    if own_beginning is not None:
        own_beginning(worker)


def reports_at(prefix: Path) -> Iterator[dict[str, Any]]:
    """What the workers have written, the earlier first."""
    for path in sorted(prefix.parent.glob(f"{prefix.name}-*"), reverse=True):
        with suppress(OSError, ValueError), path.open() as file:  # the last line may be in the making
            yield from map(json.loads, file)

"""Hooks on `DataLoader`, which tell what examples each batch holds."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch

from opscope.capture.host_data.precursors import FloatError
from opscope.capture.patches import Function, patch
from opscope.capture.scene import Examples
from opscope.capture.session import Session
from opscope.capture.torch import collation, fetching, private
from opscope.capture.torch.collation import Order
from opscope.capture.torch.passes import Passes
from opscope.capture.torch.survey import Loaded

_MOST_ORDERS = 256


class Loaders:
    """`loaded` is told of the tensors of each batch."""

    def __init__(
        self,
        session: Session,
        loaded: Callable[[list[tuple[Loaded, torch.Tensor]]], None],
        hidden: Callable[[], AbstractContextManager[None]],
        passes: Passes,
    ) -> None:
        self._session, self._loaded, self._hidden = session, loaded, hidden
        self._passes = passes
        self._requested = weakref.WeakKeyDictionary[Any, dict[int, Any]]()
        self._orders: deque[tuple[list[int], Order | None]] = deque(maxlen=_MOST_ORDERS)
        self._reports = session.folder.absolute() / f".workers-{os.urandom(4).hex()}"
        self._count = 0

    def install(self, undo: ExitStack) -> None:
        private.for_loaders.require()
        patch(undo, private.LOADER_ITERATOR, "__next__", self._next)
        patch(undo, private.LOADER_ITERATOR, private.NEXT_INDEX, self._next_index)
        patch(undo, private.WORKERS_ITERATOR, "__init__", self._start_workers)
        fetching.watch_collation(undo, lambda *order: self._orders.append(order), self._hidden)
        undo.callback(self._remove_reports, os.getpid())
        if precursors := self._session.scenes.precursors:
            precursors.example_at, precursors.workers = fetching.example_at, self._errors_of_workers

    def _start_workers(self, start: Function, iterator: Any, /, loader: Any, *args: Any, **kwargs: Any) -> None:
        own = loader.worker_init_fn
        loader.worker_init_fn = functools.partial(fetching.begin_worker, self._reports, own)
        try:
            start(iterator, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = own

    def _next_index(self, next_index: Function, iterator: Any) -> Any:
        index = next_index(iterator)
        if (number := private.number_of_request(iterator)) is not None:
            self._requested.setdefault(iterator, {})[number] = list(index) if type(index) is list else index
        return index

    def _next(self, fetch: Function, iterator: Any) -> Any:
        self._passes.fetching()
        batch, session = fetch(iterator), self._session
        index = self._requested.get(iterator, {}).pop(private.number_of_batch(iterator), None)
        batch, index = self._passes.fetched(iterator, batch, index)
        tensors = []
        with session.bookkeeping("a loader's batch"), self._hidden():
            indices, dataset = fetching.as_indices(index), private.dataset_of(iterator)
            is_one = (
                indices is not None and not isinstance(index, list | tuple | range) and not getattr(index, "ndim", 0)
            )
            examples = functools.cache(functools.partial(self._examples, indices, fetching.subsets_of(dataset)))
            self._count += 1
            tensors = [
                (Loaded(name, self._count, examples, 0 if is_one else position), tensor)
                for name, tensor, position in collation.tensors_of(batch, len(indices or ()))
            ]
        if session.is_in_window and session.is_open and not torch.compiler.is_compiling():
            self._loaded(tensors)
        return batch

    def _examples(self, indices: list[int] | None, subsets: list[Any]) -> Examples | None:
        if indices is None:
            return None
        reported = ((own.get("indices"), own.get("order")) for own in fetching.reports_at(self._reports))
        orders = [order for of, order in (*reported, *self._orders) if of == indices]
        whole = [fetching.in_whole(subsets, index) for index in indices]
        if orders and orders[-1] is not None:
            return Examples([None if at is None else whole[at] for at in orders[-1]], True, bool(subsets))
        return Examples(list(whole), not orders, bool(subsets))

    def _errors_of_workers(self) -> list[FloatError]:
        reports = (own for own in fetching.reports_at(self._reports) if "message" in own)
        return [FloatError(own["message"], own["lines"], 0, own["example"]) for own in reports]

    def _remove_reports(self, pid: int) -> None:
        for path in self._reports.parent.glob(f"{self._reports.name}-*") if pid == os.getpid() else ():
            with suppress(OSError):
                path.unlink()

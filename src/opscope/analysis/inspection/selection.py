"""Lists of events that are read only as far as they are used."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import overload

from opscope.analysis.inspection.events import SIZE, load_events, load_values
from opscope.analysis.inspection.index import Index, Scope
from opscope.analysis.inspection.results import Event
from opscope.recording.errors import OpscopeError, surprises
from opscope.recording.filters import HAS_INF_OR_NAN, TensorFilter, tensor_filter
from opscope.recording.reader import Reader
from opscope.recording.records import Site

Key = tuple[int, int, int]  # attempt, rank, seq

_BATCH = 4096
_VALUE_BYTES = 64 * 2**20
_IN_TIME = ("attempt", "step", "rank", "seq")
_SORT_KEYS = {"timestamp": None, "dump_size": SIZE, "op_type": "op", "tensor_name": "name"}


class Selection(Sequence[Event]):
    """A sequence of events. Its length is counted in SQL, a slice loads only itself, and iteration goes in batches.

    Ask for it again after `Recording.update`.
    """

    def __init__(
        self, index: Index, reader: Reader, source: str, order: Sequence[str], test: TensorFilter | None = None
    ) -> None:
        self._index, self._reader = index, reader
        self._source, self._order, self._test = source, ", ".join(order), test

    def __len__(self) -> int:
        return len(self._passing) if self._test else self._count

    @overload
    def __getitem__(self, at: int) -> Event: ...
    @overload
    def __getitem__(self, at: slice) -> list[Event]: ...
    def __getitem__(self, at: int | slice) -> Event | list[Event]:
        if not isinstance(at, slice):
            position = range(len(self))[at]
            return self[position : position + 1][0]
        if not (wanted := range(len(self))[at]):
            return []
        first, last = sorted((wanted[0], wanted[-1]))
        if self._test:
            keys = self._passing[first : last + 1]
        else:
            keys = list(self._keys(f"LIMIT {last + 1 - first} OFFSET {first}"))
        return list(self._load(iter(keys[:: wanted.step])))

    def __iter__(self) -> Iterator[Event]:
        if not self._test:
            yield from self._load(self._keys())
        elif "_passing" in vars(self):  # the filter has already seen every tensor
            yield from self._load(iter(self._passing))
        else:
            yield from self._filtered(self._test)

    def __reversed__(self) -> Iterator[Event]:
        for end in range(len(self), 0, -_BATCH):
            yield from reversed(self[max(end - _BATCH, 0) : end])

    def __repr__(self) -> str:
        return f"<Selection from {self._index.reader.path}>"

    def position(self, site: Site) -> int | None:
        """Where an event is in the sequence, if it is."""
        wanted = site.attempt, site.rank, site.seq
        return next((at for at, key in enumerate(self._passing if self._test else self._keys()) if key == wanted), None)

    @cached_property
    def _count(self) -> int:
        return int(self._reader.query(f"SELECT count(*) AS count FROM {self._source}")[0]["count"])

    @cached_property
    def _passing(self) -> list[Key]:
        return [(event.attempt, event.rank, event.seq) for event in self]

    def _keys(self, window: str = "") -> Iterator[Key]:
        sql = f"SELECT attempt, rank, seq FROM {self._source} ORDER BY {self._order} {window}"
        columns = self._reader.columns(sql)
        for start in range(0, len(columns["seq"]), _BATCH):
            yield from zip(*(column[start : start + _BATCH].tolist() for column in columns.values()), strict=True)

    def _load(self, keys: Iterator[Key]) -> Iterator[Event]:
        while batch := list(itertools.islice(keys, _BATCH)):
            with surprises(self._reader.path):  # the method that gave this selection has long returned
                loaded = {
                    place: load_events(self._index.of(*place), (key[2] for key in batch if key[:2] == place))
                    for place in {key[:2] for key in batch}
                }
            yield from (event for key in batch if (event := loaded[key[:2]].get(key[2])))

    def _filtered(self, test: TensorFilter) -> Iterator[Event]:
        for group in _groups(self._load(self._keys())):
            values = load_values(self._index.of(group[0].attempt, group[0].rank), group)
            for event in group:
                try:
                    passes = bool(test(event, values.get(event.seq)))
                except Exception as error:
                    absent = "" if event.kept else ", whose value is None as it was not kept"
                    reason = f"{type(error).__name__}: {error}"
                    raise OpscopeError(f"the filter failed on {event.name}{absent}: {reason}") from error
                if passes:
                    yield event


def _groups(events: Iterator[Event]) -> Iterator[list[Event]]:
    """Runs of events from one process, whose kept values fit in memory together."""
    for _, run in itertools.groupby(events, lambda event: (event.attempt, event.rank)):
        group, size = list[Event](), 0
        for event in run:
            group.append(event)
            size += (event.size or 0) * event.kept
            if size > _VALUE_BYTES or len(group) == _BATCH:
                yield group
                group, size = [], 0
        if group:
            yield group


def select_tensors(
    index: Index, scope: Scope, test: str | TensorFilter | None, sort_by: str, reverse: bool
) -> Selection:
    if sort_by not in _SORT_KEYS:
        raise OpscopeError(f"cannot sort by {sort_by!r}; choose from {', '.join(_SORT_KEYS)}")
    reader, where = index.tensors_in(scope)
    if test == HAS_INF_OR_NAN:
        where, test = f"{where} AND finite = false", None
    source = f"(SELECT attempt, rank, step, seq, site, shape FROM events WHERE {where})"
    order = list(_IN_TIME) if len(index.processes(scope.rank)) > 1 else ["seq"]
    if key := _SORT_KEYS[sort_by]:
        source += " JOIN (SELECT attempt, rank, id AS site, name, op, dtype FROM sites) USING (attempt, rank, site)"
        order.insert(0, key)
    order = [f"{column} DESC" if reverse else column for column in order]
    return Selection(index, reader, source, order, tensor_filter(test) if isinstance(test, str) else test)


def select_range(index: Index, begin: int, end: int | None, rank: int | None, attempt: int | None) -> Selection:
    reader, own = next(((one.reader, one.own) for one in index.processes(rank, attempt)), (index.reader, "false"))
    below = "true" if end is None else f"seq < {int(end)}"
    return Selection(index, reader, f"events WHERE {own} AND seq >= {int(begin)} AND {below}", ["seq"])

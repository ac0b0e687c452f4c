"""Keeps a process's part of a recording within its disk budget."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from opscope.recording.segments import NEVER_MERGE, TableFiles

_LARGEST_TRENDS = 8 * 2**20
_EVENTS = ("events", "calls")


class Pins(NamedTuple):
    """What must outlive the budget: single events, and whole steps as far as they fit."""

    seqs: Collection[int]
    steps: Collection[int]


class Retention:
    """Folds the oldest segments of the bulky tables into a first segment that holds only pinned rows."""

    def __init__(self, tables: dict[str, TableFiles], budget: int) -> None:
        self._tables = tables
        self._budget = budget
        self._steps_per_trend = 1
        self.dropped_through: int | None = None

    def enforce(self, pins: Pins) -> None:
        while sum(table.size for table in self._tables.values()) > self._budget:
            choices = [
                (stored.last_step, name, at)
                for name in ("events", "calls", "tensors", "feeds", "fetches")
                for at, stored in enumerate(self._tables[name].stored[:2])
                # The newest events stay whatever happens: they lead up to the end of the run.
                if stored.merges != NEVER_MERGE and not (name in _EVENTS and stored is self._tables[name].stored[-1])
            ]
            if not choices:
                return
            last_step, name, at = min(choices)
            self._thin(name, at, pins)
            self.dropped_through = max(last_step, self.dropped_through or 0)

    def _thin(self, name: str, at: int, pins: Pins) -> None:
        table = self._tables[name]
        group = table.stored[: at + 1]
        rows = table.read(group)
        first, pinned = rows["seq"].to_numpy(), np.sort(np.fromiter(pins.seqs, np.int64))
        counts = np.diff(rows["finite"].combine_chunks().offsets.to_numpy()) if name == "calls" else 1
        keep = pinned.searchsorted(first) < pinned.searchsorted(first + counts)
        in_pinned_step = np.isin(rows["step"].to_numpy(), list(pins.steps))
        if in_pinned_step.sum() * sum(stored.size for stored in group) <= rows.num_rows * self._budget / 4:
            keep |= in_pinned_step
        if name == "events":
            gone = rows.filter(~keep)
            self._add_trends(gone.select(["site", "step", "step", "min", "max"]), group[-1].last_step)
        table.replace(group, [rows.filter(keep)], NEVER_MERGE)

    def _add_trends(self, ranges: pa.Table, last_step: int) -> None:
        trends = self._tables["trends"]
        if (rows := self._coarsened(ranges)).num_rows:
            trends.append([rows], trends.end)
        limit = min(self._budget // 4, _LARGEST_TRENDS)
        if trends.size <= limit:
            return
        while trends.size > limit / 2 and self._steps_per_trend <= last_step:
            self._steps_per_trend *= 2
            trends.replace(trends.stored[:], [self._coarsened(trends.read(trends.stored))], NEVER_MERGE)
        if len(trends.stored) > 1:
            trends.replace(trends.stored[:], [self._coarsened(trends.read(trends.stored))], NEVER_MERGE)

    def _coarsened(self, ranges: pa.Table) -> pa.Table:
        """One row for each site and bucket of steps, from rows of (site, first step, last step, min, max)."""
        schema = self._tables["trends"].schema
        site, first, last, low, high = (column.to_numpy() for column in ranges.drop_null().columns)
        if not len(site):
            return schema.empty_table()
        bucket = first // self._steps_per_trend
        order = np.lexsort((bucket, site))
        site, bucket = site[order], bucket[order]
        starts = np.flatnonzero(np.r_[True, (site[1:] != site[:-1]) | (bucket[1:] != bucket[:-1])])
        folds = zip((np.minimum, np.maximum) * 2, (first, last, low, high), strict=True)
        return pa.table(
            [site[starts], *(fold.reduceat(column[order], starts) for fold, column in folds)], schema=schema
        )

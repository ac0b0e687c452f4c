"""Reduces kept tensors to grids: the origin's result and inputs, and watched tensors."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.catalog import among
from opscope.analysis.inspection.events import load_events, load_values
from opscope.analysis.inspection.index import Process
from opscope.analysis.overview.allowance import Allowance
from opscope.analysis.overview.results import HeatMap
from opscope.recording.arrays import decode
from opscope.recording.records import Site
from opscope.recording.schema import RESULT
from opscope.recording.vocabulary import ELEMENTWISE

_ROWS, _COLUMNS = 32, 40
_MOST_INPUTS, _MOST_WATCHED = 2, 6
_MOST_INDICES = 4
_MOST_BYTES = 64 * 2**20

# A title, the tensor's name and dtype, and its values.
_Kept = tuple[str, str | None, str | None, NDArray[Any]]


def origin_maps(process: Process, origin: Site) -> list[HeatMap]:
    kept = list(_evidence(process, origin)) or list(_kept_events(process, origin))
    kept = [entry for entry in kept if _is_drawable(entry[-1])][: 1 + _MOST_INPUTS]
    result = next((array for title, *_, array in kept if title == "result"), None)
    maps = []
    for title, name, dtype, array in kept:
        lines_up = result is not None and title != "result" and array.shape == result.shape
        blamed = ~np.isfinite(result) if result is not None and lines_up and _acts_by_element(process, origin) else None
        maps.append(heat_map(title, name, origin.step, dtype, array, blamed))
    return maps


def watched_maps(process: Process, besides: set[str | None], allowance: Allowance) -> list[HeatMap]:
    """Each watched tensor at its first non-finite run, or else at its last. Those that went bad come first."""
    if not process.has_rows("tensors"):
        return []
    # The failing batch is kept unasked, and may be private.
    is_watching = bool(process.part.facts.get("options", {}).get("watch"))
    in_batch = f"SELECT seq FROM batches WHERE {process.own} AND {not is_watching}"
    kept = f"SELECT seq FROM tensors WHERE {process.own} EXCEPT {in_batch}"
    where = f"seq IN ({kept}) GROUP BY site ORDER BY bool_and(finite), 1"
    runs = process.select("events", where, columns="coalesce(min(seq) FILTER (NOT finite), max(seq)) AS seq")
    events = load_events(process, seqs := [run["seq"] for run in runs])
    wanted = [events[seq] for seq in seqs if seq in events and events[seq].name not in besides]
    wanted.sort(key=lambda event: bool(event.finite) and event.min == event.max)
    wanted.sort(key=lambda event: (event.size or 0) > _MOST_BYTES or math.prod(event.shape or ()) < 2)
    maps = []
    for event in allowance.first(wanted, _MOST_WATCHED, "watched tensors"):
        if (event.size or 0) > _MOST_BYTES:
            allowance.left_out.append(f"the heat map of {event.name}, which is larger than 64 MiB")
        elif (array := load_values(process, [event]).get(event.seq)) is not None and _is_drawable(array):
            maps.append(heat_map("watched", event.name, event.step, event.dtype, array))
    return maps


def heat_map(
    title: str, name: str | None, step: int, dtype: str | None, array: NDArray[Any], blamed: NDArray[Any] | None = None
) -> HeatMap:
    """A complex element goes by its absolute value."""
    real = np.abs(array) if array.dtype.kind == "c" else array if array.dtype.kind == "f" else array.astype(float)
    flat = real.reshape(-1, next((length for length in array.shape[::-1] if length > 1), 1))
    block = math.ceil(flat.shape[0] / _ROWS), math.ceil(flat.shape[1] / _COLUMNS)

    def pooled(reduce: np.ufunc, grid: NDArray[Any]) -> NDArray[Any]:
        for axis in (0, 1):
            grid = reduce.reduceat(grid, np.arange(0, grid.shape[axis], block[axis]), axis)
        return grid

    is_finite = np.isfinite(flat)
    finite = np.where(is_finite, flat, np.nan)
    low, high = (pooled(reduce, finite).astype(float) for reduce in (np.fmin, np.fmax))
    kinds = np.isnan(flat), np.isposinf(flat), np.isneginf(flat)
    nan, pos_inf, neg_inf = (pooled(np.logical_or, kind) for kind in kinds)
    firsts = (np.flatnonzero(kind)[:_MOST_INDICES] for kind in kinds)
    return HeatMap(
        *(title, name, step, dtype, list(array.shape), block),
        cells=np.where(np.abs(low) > np.abs(high), low, high),
        nan=nan,
        pos_inf=pos_inf,
        neg_inf=neg_inf,
        blamed=np.zeros_like(nan) if blamed is None else pooled(np.logical_or, blamed.reshape(flat.shape)),
        bad=(int(kinds[0].sum()), int(kinds[1].sum()), int(kinds[2].sum())),
        bad_at=tuple([list(map(int, np.unravel_index(at, array.shape))) for at in own] for own in firsts),
        min=float(np.nanmin(low)) if is_finite.any() else None,
        max=float(np.nanmax(high)) if is_finite.any() else None,
    )


def _evidence(process: Process, origin: Site) -> Iterator[_Kept]:
    """What was set aside when the fault was born, whether or not it was watched."""
    births = among("flow", (row["id"] for row in process.select("flows", among("seq", [origin.seq]), columns="id")))
    rows = process.select("operands", f"{births} AND data IS NOT NULL ORDER BY flow, position")
    for row in (row for row in rows if row["flow"] == rows[0]["flow"]):
        array = decode(row["dtype"], row["shape"], row["data"])
        if row["position"] == RESULT:
            yield "result", origin.name, row["dtype"], array
        else:
            source = (
                load_events(process, [row["seq"]]).get(row["seq"]) if row["whole"] and row["seq"] is not None else None
            )
            yield row["name"], source.name if source else None, row["dtype"], array


def _kept_events(process: Process, origin: Site) -> Iterator[_Kept]:
    result = list(load_events(process, [origin.seq]).values())
    events = [*result, *load_events(process, result[0].inputs if result else ()).values()]
    events = [event for event in events if event.kept and (event.size or 0) <= _MOST_BYTES][: 1 + _MOST_INPUTS]
    values = load_values(process, events)
    for event in events:
        yield "result" if event.seq == origin.seq else "input", event.name, event.dtype, values[event.seq]


def _acts_by_element(process: Process, origin: Site) -> bool:
    event = process.event(origin.seq)
    return event is not None and process.row("sites", event["site"])["kind"] in ELEMENTWISE


def _is_drawable(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "biufc" and array.size > 1

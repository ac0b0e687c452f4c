"""Turns rows of the events table into results, and finds the values that were kept of them."""

import math
import re
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from opscope.analysis.catalog import MissingRow, among
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.results import Event, Health
from opscope.recording.arrays import decode
from opscope.recording.reader import Row

HEALTHS: tuple[Health, ...] = ("finite", "unmeasured", "inf", "nan")

# An event's health in SQL, as an index into HEALTHS. Compiled code may know that a value is bad but not how.
BADNESS = "CASE WHEN finite THEN 0 WHEN finite IS NULL THEN 1 WHEN nan = 0 THEN 2 ELSE 3 END"
SIZE = "coalesce(list_product(shape), 1) * coalesce(try_cast(regexp_extract(dtype, '[0-9]{1,3}') AS INTEGER), 8) / 8"

_COPIED = (
    *("seq", "step", "shape", "finite", "nan", "pos_inf", "neg_inf", "min", "max", "time", "duration"),
    *("mean", "norm", "zeros", "fingerprint", "call", "iteration"),
)


def load_events(process: Process, seqs: Iterable[int]) -> dict[int, Event]:
    """Those of `seqs` that the recording still holds."""
    seqs = set(seqs)
    rows = process.select("events", among("seq", seqs))
    rows += [row for seq in seqs if seq < 0 and process.part.is_foreign and (row := process.outline.row(seq))]
    return {event.seq: event for event in _events(process, rows)}


def select_events(process: Process, where: str) -> list[Event]:
    return _events(process, process.select("events", where))


def _events(process: Process, rows: list[Row]) -> list[Event]:
    process.load_sites(row["site"] for row in rows)
    kept = _kept(process, rows, "NULL")
    constants: dict[int, Row] = {}
    events = []
    for row in rows:
        try:
            fields = constants.get(row["site"]) or constants.setdefault(row["site"], _constant_fields(process, row))
        except MissingRow:  # lost with a damaged segment, which is one of the recording's gaps
            continue
        fields = fields | {name: row[name] for name in _COPIED}
        health = None if fields["slot"] is None else health_of(row)
        size = _size(fields["dtype"], row["shape"])
        fields["uninitialised"] = row["seq"] in kept and kept[row["seq"]]["uninitialised"]
        is_kept = row["seq"] in kept and not fields["uninitialised"]
        events.append(Event(**fields, health=health, size=size, inputs=row["inputs"] or [], kept=is_kept))
    return events


def load_values(process: Process, events: Iterable[Event]) -> dict[int, NDArray[Any]]:
    if read_value := process.part.read_value:
        return {event.seq: read_value(event.seq) for event in events if event.kept}
    wanted = [{"seq": event.seq, "shape": event.shape} for event in events if event.kept]
    return {seq: decode(row["dtype"], row["shape"], row["data"]) for seq, row in _kept(process, wanted, "data").items()}


def watch_for(process: Process, name: str) -> str | None:
    """The regex that matches this name alone. None where opscope did not record the run."""
    return None if process.part.is_foreign else re.escape(name) + "$"


def _kept(process: Process, events: list[Row], data: str) -> dict[int, Row]:
    """Watched values, and the evidence of a birth where it is exactly an event's value."""
    shapes = {event["seq"]: event["shape"] for event in events}
    where, columns = among("seq", shapes), f"seq, dtype, shape, shape IS NULL AS uninitialised, {data} AS data"
    found: list[Row] = []
    if shapes and process.has_rows("operands"):
        operands = process.select("operands", f"{where} AND whole AND data IS NOT NULL", columns=columns)
        found += [row for row in operands if row["shape"] == shapes[row["seq"]]]
    if shapes and process.has_rows("tensors"):
        found += process.select("tensors", where, columns=columns)
    return {row["seq"]: row for row in found}


def _constant_fields(process: Process, event: Row) -> Row:
    site = process.row("sites", event["site"])
    node = site["name"].removesuffix(f":{site['slot']}")
    own = {"node": node, "called_frame": process.called_frame(event["site"])}
    return vars(process.site(event)) | own | {name: site[name] for name in ("slot", "dtype", "device")}


def health_of(event: Row) -> Health:
    if event["finite"] is None:
        return "unmeasured"
    return "finite" if event["finite"] else "inf" if event["nan"] == 0 else "nan"


def _size(dtype: str | None, shape: list[int] | None) -> int | None:
    if dtype in (None, "string") or shape is None or min(shape, default=0) < 0:
        return None
    bits = re.search("[0-9]{1,3}", str(dtype))
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8

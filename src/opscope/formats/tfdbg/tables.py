"""Turns a dump's timeline into the tables of a recording."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opscope.formats.tensor_protos import Malformed
from opscope.formats.tfdbg.history import History
from opscope.formats.tfdbg.measures import Measure
from opscope.formats.tfdbg.timeline import UNSEEN, Timeline
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.segments import arrow_schema

_MEASURED = ("finite", "nan", "pos_inf", "neg_inf", "shape", "zeros", "min", "max", "mean")


def part_of(folder: Path, attempt: int, timeline: Timeline, facts: dict[str, Any], damage: list[str]) -> Part:
    tables = History(timeline).tables()  # first, since it may add a site
    tables |= timeline.structure.tables() | _events(timeline)
    slots = np.array([site.slot or 0 for site in timeline.structure.sites], np.int64)
    seconds = float(timeline.time.max(initial=0)) / 1e9
    facts = facts | {
        "framework": "tensorflow",
        "ops": int(np.count_nonzero(slots[timeline.site] == 0)),
        "steps": int(timeline.step.max(initial=-1)) + 1,
        "updated": facts["started"] and facts["started"] + seconds,
    }
    return Part(folder, attempt, 0, facts, damage=damage, tables=tables, read_value=_value_reader(timeline))


def _value_reader(timeline: Timeline) -> Callable[[int], NDArray[Any]]:
    def read_value(seq: int) -> NDArray[Any]:
        load = timeline.measure_of(seq).load
        assert load is not None
        try:
            return load()
        except (Malformed, IndexError):
            raise OpscopeError("the dump has changed since it was opened") from None

    return read_value


def _events(timeline: Timeline) -> dict[str, pa.Table]:
    schema, edges, seqs = arrow_schema("events"), timeline.edges, np.arange(timeline.length)
    fields = dict(zip(Measure._fields, zip(*timeline.measures, strict=True), strict=True))
    columns = {name: pa.array(fields[name], schema.field(name).type).take(timeline.measure) for name in _MEASURED}
    sizes = [None if each.shape is not None else (each.rank, each.elements) for each in timeline.measures]
    texts = {size: _size_attributes(*size) for size in set(sizes) if size}
    columns["attributes"] = pa.array([size and texts[size] for size in sizes], pa.string()).take(timeline.measure)
    is_seen = edges.sources != UNSEEN
    offsets = np.concatenate([[0], np.cumsum(is_seen)])[edges.offsets]
    columns["inputs"] = pa.LargeListArray.from_arrays(offsets, edges.sources[is_seen])
    columns |= {"seq": seqs, "site": timeline.site.astype(np.int32), "step": timeline.step, "time": timeline.time}
    columns["call"] = pa.array(timeline.start, mask=~timeline.is_trace)
    columns["iteration"] = pa.array(timeline.iteration, mask=timeline.repeats < 2)

    # As in a recording, a row with no shape is a variable that had no value yet.
    is_unset = timeline.where(lambda measure: not measure.is_initialised)
    kept = np.flatnonzero(timeline.where(lambda measure: measure.load is not None) | is_unset)
    shapes = columns["shape"].take(pa.array(kept, mask=is_unset[kept]))
    tensors = {"seq": kept, "step": timeline.step[kept], "shape": shapes}
    tensors["dtype"] = pa.array(fields["dtype"], pa.string()).take(timeline.measure[kept])
    inferred = {"seq": edges.consumers[edges.inferred], "input": edges.sources[edges.inferred]}
    return {"events": pa.table(columns), "tensors": pa.table(tensors), "inferred_edges": pa.table(inferred)}


def _size_attributes(rank: int | None, elements: int | None) -> str | None:
    """What is known of a tensor's size where its shape is not."""
    known = {name: value for name, value in (("rank", rank), ("elements", elements)) if value is not None}
    return json.dumps(known) if known else None

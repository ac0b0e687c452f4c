"""What `why` needs to explain a birth: the op's inputs, and their values at the offending elements."""

import numpy as np

from opscope.capture.arrays.values import Array, as_real, is_number, non_finite, raw_bytes, summarize
from opscope.capture.lineage import Lineage
from opscope.capture.lineage import Operand as Row
from opscope.capture.rules.runs import OpRun, Result
from opscope.recording.schema import RESULT
from opscope.recording.summary import Summary

_SAMPLES = 3
_MOST_OPERANDS = 8


def gather(run: OpRun, result: Result, mask: Array, lineage: Lineage) -> list[Row]:
    """Rows for the operands table: the result, then each input."""
    array = result.array
    assert array is not None
    # A NaN says more than an infinity, which a later op may yet absorb.
    offending = _first_positions(mask & np.isnan(as_real(array))) or _first_positions(mask)
    rows = [_row(RESULT, "result", array, result.summary, offending, lineage) | {"seq": result.seq, "whole": True}]
    for position, operand in enumerate(run.operands[:_MOST_OPERANDS]):
        values = operand.array
        if values is None or not is_number(values.dtype.name):
            continue
        summary = summarize(as_real(values))
        if run.traits.is_pointwise and values.ndim <= array.ndim:
            positions = [under_broadcast(at, array.shape, values.shape) for at in offending]
        else:
            positions = _first_positions(non_finite(values)) if summary.bad else []
        row = _row(position, operand.name, values, summary, positions, lineage)
        if run.iteration:  # the operand's event describes another iteration
            row["data"] = None
        rows.append(row | {"seq": operand.seq, "whole": operand.seq is not None})
    return rows


def _row(position: int, name: str, values: Array, summary: Summary, sample_at: list[int], lineage: Lineage) -> Row:
    dtype, data = raw_bytes(values) if lineage.has_room(values.nbytes) else (None, None)
    return {
        "position": position,
        "name": name,
        "dtype": values.dtype.name,
        "shape": list(values.shape),
        **summary._asdict(),
        "sample_at": sample_at,
        "sample": as_real(values.ravel()[sample_at]).tolist(),
        "data": data if dtype == values.dtype.name else None,
    }


def _first_positions(mask: Array) -> list[int]:
    return [int(position) for position in np.flatnonzero(mask)[:_SAMPLES]]


def under_broadcast(position: int, result_shape: tuple[int, ...], shape: tuple[int, ...]) -> int:
    if not shape:
        return 0
    return int(np.ravel_multi_index(np.unravel_index(position, result_shape)[-len(shape) :], shape, mode="clip"))

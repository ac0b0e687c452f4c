"""What `why` needs to explain a birth: the op's inputs, and their values at the offending elements."""

import numpy as np

from opscope.capture.lineage import Lineage, OperandRow
from opscope.capture.rules.runs import Array, ArrayOps, OpRun, Result
from opscope.recording.schema import RESULT
from opscope.recording.summary import Summary

_SAMPLES = 3
_MOST_OPERANDS = 8
_MOST_HITS = 2**17
_SURELY_KEPT = 2**16


def gather(run: OpRun, result: Result, mask: Array | None, lineage: Lineage, ops: ArrayOps) -> list[OperandRow]:
    """Rows for the operands table: the result, then each input."""

    def measured(values: Array, summary: Summary, sample_at: list[int]) -> OperandRow:
        dtype, data = ops.raw_bytes(values) if lineage.has_room(values.nbytes) else (None, None)
        real = ops.as_real(values)
        return {
            "dtype": ops.dtype_of(values),
            "shape": list(values.shape),
            **summary._asdict(),
            "sample_at": sample_at,
            "sample": [real[tuple(map(int, np.unravel_index(at, values.shape)))].item() for at in sample_at],
            "data": data if dtype == ops.dtype_of(values) else None,
        }

    array: Array = result.array
    bad = ops.non_finite(array) if mask is None else ops.xp.broadcast_to(mask, array.shape)
    # NaN comes first: it says more than an infinity, which a later op may yet absorb.
    nans = ops.first_true(bad & ops.xp.isnan(ops.as_real(array)), _SAMPLES) if result.summary.nan else []
    has_infs = not nans or result.summary.pos_inf or result.summary.neg_inf
    others = bad & ~ops.xp.isnan(ops.as_real(array)) if nans and has_infs else bad
    offending = nans + (ops.first_true(others, _SAMPLES) if has_infs else [])
    first = {"position": RESULT, "name": "result", "seq": result.seq, "whole": True}
    rows = [first | measured(array, result.summary, offending)]
    if _may_lack_values(rows[0], array) or not result.summary.bad:
        rows[0]["hits"] = _hits(bad & ops.xp.isnan(ops.as_real(array)) if nans else bad, ops)
    for at, operand in enumerate(run.operands):
        values, position = operand.array, at if operand.position is None else operand.position
        row: OperandRow = {"position": position, "name": operand.name, "seq": operand.seq}
        whole = {"whole": operand.is_whole and operand.seq is not None}
        if operand.number is not None:
            rows.append(row | {"sample": [float(operand.number)] * len(offending)})
        elif at < _MOST_OPERANDS and values is not None and ops.holds_numbers(values):
            summary = ops.summarize(ops.as_real(values))
            if run.traits.is_pointwise and run.lines_up and values.ndim <= array.ndim:
                positions = [_under_broadcast(own, array.shape, values.shape) for own in offending]
            else:
                positions = ops.first_true(ops.non_finite(values), _SAMPLES) if summary.bad else []
            # In a loop, the operand's event describes another iteration.
            rows.append(row | whole | measured(values, summary, positions) | ({"data": None} if run.iteration else {}))
            if summary.bad and _may_lack_values(rows[-1], values):
                rows[-1]["hits"] = _hits(ops.non_finite(values), ops)
        elif at < _MOST_OPERANDS and operand.dtype:
            rows.append(row | whole | {"dtype": operand.dtype})
    return rows


def _may_lack_values(row: OperandRow, array: Array) -> bool:
    """The disk budget may yet leave out those of a large one."""
    return row["data"] is None or array.nbytes > _SURELY_KEPT


def _hits(mask: Array, ops: ArrayOps) -> list[list[int] | None]:
    """For each axis, the indices along it at which some element offends."""
    axes = range(mask.ndim)
    return [
        _positions(mask.any(others) if others else mask, ops) if length <= _MOST_HITS else None
        for length, others in zip(mask.shape, (tuple(set(axes) - {axis}) for axis in axes), strict=True)
    ]


def _positions(mask: Array, ops: ArrayOps) -> list[int]:
    """A tensor's own `tolist` would be recorded as a read-out of the program's."""
    return [int(at) for at in np.flatnonzero(np.frombuffer(ops.raw_bytes(mask)[1], np.bool_))]


def _under_broadcast(position: int, result_shape: tuple[int, ...], shape: tuple[int, ...]) -> int:
    if not shape:
        return 0
    return int(np.ravel_multi_index(np.unravel_index(position, result_shape)[-len(shape) :], shape, mode="clip"))

"""What `why` needs to explain a birth: the op's inputs, and their values at the offending elements."""

import numpy as np
import torch
from torch import Tensor

from opscope.capture.lineage import Lineage
from opscope.capture.lineage import Operand as Row
from opscope.capture.rules.evidence import under_broadcast
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.values import as_real, dtype_name, is_plain_number, non_finite, raw_bytes, summarize
from opscope.recording.schema import RESULT
from opscope.recording.summary import Summary

_SAMPLES = 3
_MOST_OPERANDS = 8


def gather(call: Call, output: Output, mask: Tensor | None, lineage: Lineage) -> list[Row]:
    """Rows for the operands table: the result, then each input."""
    result = output.elements
    bad = non_finite(result) if mask is None else mask.expand(result.shape)
    # A NaN says more than an infinity, which a later op may yet absorb.
    offending = (output.summary.nan and _first_positions(bad & as_real(result).isnan())) or _first_positions(bad)
    rows = [_row(RESULT, "result", result, output.summary, offending, lineage) | {"seq": output.seq, "whole": True}]
    for operand in output.inputs[:_MOST_OPERANDS]:
        values, name = operand.before, call.name_of(operand.position)
        if operand.index is not None and not call.op.by_index:
            name += f"[{operand.index}]"
        row: Row = {"position": operand.position, "name": name, "dtype": dtype_name(operand.given.dtype)}
        if values is not None and is_plain_number(values):
            summary = summarize(as_real(values))
            if call.op.is_pointwise and call.is_regular and values.dim() <= result.dim():
                positions = [under_broadcast(position, result.shape, values.shape) for position in offending]
            else:
                positions = _first_positions(non_finite(values)) if summary.bad else []
            row = _row(operand.position, name, values, summary, positions, lineage)
        is_whole = len(operand.producers) == 1 and operand.memory is not None and not operand.memory.pieces
        rows.append(row | {"seq": next(iter(operand.producers), None), "whole": is_whole})
    for name, value in call.scalars(output.index):
        position = next(at for at, argument in enumerate(call.op.arguments) if argument.name == name)
        rows.append({"position": position, "name": name, "seq": None, "sample": [float(value)] * len(offending)})
    return rows


def _row(position: int, name: str, values: Tensor, summary: Summary, sample_at: list[int], lineage: Lineage) -> Row:
    real = as_real(values)
    dtype, data = raw_bytes(values) if lineage.has_room(values.nbytes) else (None, None)
    return {
        "position": position,
        "name": name,
        "dtype": dtype_name(values.dtype),
        "shape": list(values.shape),
        **summary._asdict(),
        "sample_at": sample_at,
        "sample": [real[tuple(map(int, np.unravel_index(at, values.shape)))].item() for at in sample_at],
        "data": data if dtype == dtype_name(values.dtype) else None,
    }


def _first_positions(mask: Tensor) -> list[int]:
    """The row-major positions of the first few true elements, without listing them all."""
    flat, positions, start = mask.reshape(-1).view(torch.uint8), list[int](), 0
    while len(positions) < _SAMPLES and start < len(flat):
        start += int(flat[start:].argmax())
        if not flat[start]:
            break
        positions.append(start)
        start += 1
    return positions

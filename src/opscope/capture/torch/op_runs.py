"""Describes a call to the rules."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opscope.capture.rules import runs
from opscope.capture.rules.runs import Event, OpRun, Result, Traits
from opscope.capture.torch import invocations
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.ops import Role
from opscope.capture.torch.storages import has_storage
from opscope.capture.torch.taints import ViewTaint
from opscope.capture.torch.values import dtype_of
from opscope.recording.vocabulary import Kind


def giving(call: Call, output: Output) -> OpRun:
    """The call as far as it concerns one of its results."""
    run = OpRun(traits_of(call), (output.seq, output.site), operands_of(call, output.inputs), [result_of(output)])
    run.operands = [*run.operands, *_numbers(call, output.index)]
    run.lines_up = call.is_regular
    run.has_unseen_inputs = call.op.is_collective or any(operand.elements is None for operand in output.inputs)
    run.rerun = functools.partial(rerun, call, output) if call.op.is_repeatable else None
    run.invocation = functools.partial(invocations.of_call, call, output)
    run.forward = functools.partial(invocations.of_forward, call)
    return run


def whole(call: Call, event: Event, outputs: Sequence[Output]) -> OpRun:
    operands = [*operands_of(call), *(_numbers(call, None) if call.op.traits.is_comparison else ())]
    return OpRun(traits_of(call), event, operands, list(map(result_of, outputs)))


def traits_of(call: Call) -> Traits:
    selects = call.op.kind == Kind.MOVE and any(operand.given.dtype == torch.bool for operand in call.operands)
    return call.op.traits._replace(masks=True) if selects else call.op.traits


def result_of(output: Output) -> Result:
    return Result(output.elements, output.seq, output.site, output.summary)


def operands_of(call: Call, operands: Sequence[Operand] | None = None) -> list[runs.Operand]:
    """By default, all that it reads."""
    described = []
    for operand in [own for own in call.operands if own.role is not Role.OVERWRITTEN] if operands is None else operands:
        name, memory, seqs = call.name_of(operand.position), operand.memory, operand.producers
        if operand.index is not None and not call.op.by_index:
            name += f"[{operand.index}]"
        own = runs.Operand(name, operand.before, taint_of(call, operand), seqs[0] if seqs else None)
        own.position, own.dtype, own.is_written = (
            operand.position,
            dtype_of(operand.given),
            operand.role is Role.UPDATED,
        )
        own.is_whole = len(seqs) == 1 and memory is not None and not memory.pieces
        described.append(own)
    return described


def taint_of(call: Call, operand: Operand) -> ViewTaint | None:
    """Kept with the operand, so that its elements are looked at once."""
    if operand.taint is None or operand.elements is None:
        return None
    if operand.view_taint is None or operand.view_taint.stored is not operand.taint:
        layout = operand.given if operand.is_copy and has_storage(operand.given) else operand.elements
        computes = not call.op.traits.copies
        operand.view_taint = ViewTaint(operand.taint, layout, operand.before, is_computed_with=computes)
    return operand.view_taint


def _numbers(call: Call, index: int | None) -> list[runs.Operand]:
    positions = {argument.name: at for at, argument in enumerate(call.op.arguments)}
    return [runs.Operand(name, None, None, None, value, positions[name]) for name, value in call.scalars(index)]


def rerun(call: Call, output: Output, arrays: list[Tensor | None]) -> list[Tensor]:
    """What it writes is a copy. A constant that it would put into the result is left out."""
    stand_ins = {own: array for own, array in zip(output.inputs, arrays, strict=False) if array is not None}
    for operand in call.written or ():
        stand_ins[operand] = stand_ins[operand].clone() if operand in stand_ins else torch.ones_like(operand.given)

    def tamed(value: Any) -> Any:
        is_literal = call.op.traits.copies and isinstance(value, float) and not math.isfinite(value)
        return 1.0 if is_literal else list(value) if isinstance(value, list) else value

    arguments = {at: tamed(value) for at, value in enumerate(call.args)}
    arguments |= {call.op.positions[name]: tamed(value) for name, value in call.kwargs.items()}
    for operand, stand_in in stand_ins.items():
        if operand.index is None:
            arguments[operand.position] = stand_in
        else:
            arguments[operand.position][operand.index] = stand_in
    named = {name: arguments[call.op.positions[name]] for name in call.kwargs}
    results = call.op.func(*(arguments[at] for at in range(len(call.args))), **named)
    if output.target is not None:
        return [stand_ins[output.target]]
    return [results if isinstance(results, Tensor) else results[output.index]]

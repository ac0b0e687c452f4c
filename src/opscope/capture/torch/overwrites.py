"""Tells a result that its op made non-finite from one that a kernel which is no op overwrote before the fetch."""

import dataclasses
from typing import Any

from opscope.capture.torch import op_runs
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.ops import Op, set_of
from opscope.capture.torch.values import summarize
from opscope.recording.summary import FINITE, Summary
from opscope.recording.vocabulary import Kind

DOUBT = "its result was looked at later, and this program has a kernel that is no op and overwrites results"
# Of finite values these make only finite ones, and those at worst infinities.
_BOUNDED = set_of("rand rand_like randn randn_like randint randint_like randperm random uniform bernoulli")
_NEVER_NAN = set_of(
    """normal normal_functional exponential cauchy log_normal geometric native_dropout fused_dropout dropout
    rrelu_with_noise add sub mul exp"""
)


def is_new(call: Call, output: Output) -> bool:
    """Nothing that is known of the op's arguments explains a non-finite result."""
    is_explained = any(own.elements is None or (own.memory and own.memory.taint) for own in output.inputs)
    return not is_explained and call.non_finite_scalar(output.index) is None


def own_summary(call: Call, output: Output, found: Summary) -> Summary | None:
    """Of what the op gave, where the fetch has `found` new non-finite values. None if that cannot be told."""
    if (again := _rerun(call, output)) is not None:
        return found if again.bad else again
    return FINITE if not output.elements.is_complex() and _cannot_give(call.op, found) else None


def _cannot_give(op: Op, found: Summary) -> bool:
    if not op.type.kernel.startswith("aten."):
        return False
    is_bounded = op.base in _BOUNDED or op.kind is Kind.CLAMP
    return is_bounded or (bool(found.nan) and (op.base in _NEVER_NAN or op.traits.copies))


def _rerun(call: Call, output: Output) -> Summary | None:
    op = call.op
    draws = op.may_draw and ("dropout_p" not in op.positions or dict(call.attributes).get("dropout_p"))
    lines_up = call.is_regular or (op.padded_dimension is not None and output.index == 0)
    if draws or (op.may_draw and not op.type.kernel.startswith("aten.")) or not lines_up:
        return None
    if any(own.before is None for own in output.inputs) or (op.by_index and output.index is None):
        return None
    if op.by_index:
        call, output = _one_element(call, output)
    try:
        return summarize(op_runs.rerun(call, output, [operand.before for operand in output.inputs])[0])
    except RuntimeError:  # there may be no memory for it
        return None


def _one_element(call: Call, output: Output) -> tuple[Call, Output]:
    """A foreach op on lists that have only what went into this result."""
    index, length = output.index, len(call.args[0])

    def narrowed(value: Any) -> Any:
        return (
            [value[index]] if isinstance(value, list | tuple) and index is not None and len(value) == length else value
        )

    operands = {
        own: dataclasses.replace(own, index=None if own.index is None else 0)
        for own in call.operands
        if own.index in (None, index)
    }
    alone = Call(call.op, call.place, tuple(map(narrowed, call.args)))
    alone.kwargs = {name: narrowed(value) for name, value in call.kwargs.items()}
    alone.written = [operands[own] for own in call.written or () if own in operands]
    inputs, target = [operands[own] for own in output.inputs], output.target and operands[output.target]
    return alone, output._replace(inputs=inputs, index=0, target=target)

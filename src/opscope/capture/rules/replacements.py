"""Finds an overflow or a NaN that the program computed, and then replaced with a finite number of its own."""

from collections.abc import Iterator

from opscope.capture.lineage import Flow
from opscope.capture.rules.runs import OpRun, Taint, size
from opscope.recording.vocabulary import Cause, Kind, Owner, primitive_of

_OVERFLOWING = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.MATMUL, Kind.SUM, Kind.MEAN, Kind.NORM, Kind.EXP, Kind.CAST)
_INNERMOST_FRAMES = 8


def replaced_by(run: OpRun) -> Iterator[Flow]:
    if not run.results or run.results[0].array is None:
        return
    left = run.results[0].summary.bad
    for taint in (operand.taint for operand in run.operands if operand.taint):
        for flow in taint.flows if _may_replace(run) else ():
            if left < flow.summary.bad and _is_accident(flow, taint):
                yield flow


def _may_replace(run: OpRun) -> bool:
    place = run.event[1].place
    if place.type.kind is Kind.CLAMP:
        return primitive_of(place.type.kernel) not in ("abs", "neg", "relu")
    if place.type.kind is not Kind.WHERE:
        return False
    called = (own.code.co_name for own in place.stack.frames[-_INNERMOST_FRAMES:] if own.file.owner != Owner.USER)
    # A choice by a test of each element is `nan_to_num` by hand. Any other discards values for its own reasons.
    tests_each = any(
        own.taint and own.taint.tests and own.array is not None and size(own.array) > 1 for own in run.operands
    )
    return tests_each or "nan_to_num" in (place.type.op.rstrip("_"), *called)


def _is_accident(flow: Flow, taint: Taint) -> bool:
    """Unlike the infinity of `log(0)`, which is the exact limit."""
    birth = flow.birth
    is_overflow = taint.wide is not None or birth.site.place.type.kind in _OVERFLOWING
    return flow.source.cause is Cause.COMPUTED and not flow.is_scaled and (is_overflow or bool(birth.summary.nan))

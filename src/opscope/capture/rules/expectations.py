"""Notices that a program expects some non-finite values: it masks them, computes them away, or tests for them."""

import re
from collections.abc import Sequence

from opscope.capture.lineage import Flow
from opscope.capture.rules.runs import ArrayOps, NanTest, Operand, OpRun, Region, Taint, size
from opscope.capture.sites import Site
from opscope.recording.vocabulary import Cause, Phase

_MOST_TESTS = 4
_MOST_REGIONS = 64


def is_expected(flow: Flow, region: Region | None) -> bool:
    """Whether the program dealt with these very elements. A table's labels may be masked while its features are not."""
    if region is not None:
        return any(known.overlaps(region) for known in flow.source.expected_in)
    return any(link.is_expected for link in flow.history() if link.source is flow.source)


def tests_in(run: OpRun, step: int, ops: ArrayOps) -> list[NanTest] | None:
    """What the op finds. None if it is no test."""
    arrays = [operand for operand in run.operands if operand.array is not None]
    if run.traits.is_test:
        name = run.traits.type.op.lower()
        finds_nan, finds_inf = not re.search("inf", name), not re.search("nan", name)
    elif run.traits.is_comparison:
        # PyTorch's `isfinite` arrives as `x == x` and `abs(x) != inf`.
        finds_nan = len(arrays) == 2 and _are_one(*arrays)
        single = (operand.array for operand in arrays if len(arrays) == 2 and size(operand.array) == 1)
        finds_inf = not finds_nan and (
            run.non_finite_number is not None or any(ops.summarize(one).bad for one in single)
        )
    if not (run.traits.is_test or (run.traits.is_comparison and (finds_nan or finds_inf))):
        return None
    tainted = [(operand.array, taint) for operand in arrays if (taint := operand.taint)]
    if not tainted:
        return []
    array, taint = max(tainted, key=lambda pair: (size(pair[0]), not pair[1].is_deliberate))
    return [
        NanTest(flow, run.event, size(array) == 1, step, taint.region_of(flow))
        for flow in taint.flows
        if (finds_nan and flow.summary.nan) or (finds_inf and (flow.summary.pos_inf or flow.summary.neg_inf))
    ]


def answer_of(run: OpRun, found: list[NanTest] | None, ops: ArrayOps) -> Taint | None:
    """The taint of a result that is, or follows from, the answer of a test."""
    tests = (
        [test for operand in run.operands if operand.taint for test in operand.taint.tests] if found is None else found
    )
    answer = run.results[0].array if run.results else None
    if not tests or answer is None:
        return None
    # A test's result is a mask once it meets numbers. Reduced to a yes, a no or a count, it is only a question.
    meets_numbers = found is None and any(ops.holds_floats(operand.array) for operand in run.operands)
    if meets_numbers or (ops.dtype_of(answer) != "bool" and size(answer) > 1):
        for test in tests:
            _mark(test.flow, test.region, test.event[1], is_mask=True)
        return None
    return Taint(tests=tuple(tests[:_MOST_TESTS]))


def note_lost(run: OpRun, taints: Sequence[Taint | None], ops: ArrayOps) -> list[tuple[Flow, Operand]]:
    """Marks the flows that went into the op and did not come out. Returns those of them that it masked."""
    is_mask, floats = run.traits.masks, [result for result in run.results if ops.holds_floats(result.array)]
    # A mask can discard one source while it lets another through, as in `where(hit, distance, inf)`.
    if not floats or not (is_mask or not (run.traits.copies or any(result.summary.bad for result in floats))):
        return []
    passed = {link.source.key for taint in taints if taint for flow in taint.flows for link in (flow, *flow.others)}
    lost = []
    for operand in run.operands:
        taint = operand.taint
        possible = taint.possible_flows if taint and operand.array is not None else []
        if taint and any(flow.source.key not in passed and _is_news(flow, is_mask) for flow in possible):
            # What a derivative makes of a value from the forward pass says nothing of what the program expects.
            own = (flow for flow in taint.flows if flow.is_gradient or run.event[1].place.phase != Phase.BACKWARD)
            for flow in (flow for flow in own if flow.source.key not in passed):
                _mark(flow, taint.region_of(flow), run.event[1], is_mask=is_mask)
                lost.append((flow, operand))
    return lost if is_mask else []


def _is_news(flow: Flow, is_mask: bool) -> bool:
    """Else there is no need to look at the elements, as for a mask that each softmax absorbs."""
    source = flow.source
    return source.cause == Cause.DATA or flow.is_gradient or not (source.masked_by if is_mask else source.absorbed_by)


def _mark(flow: Flow, region: Region | None, site: Site, *, is_mask: bool) -> None:
    source = flow.source
    if is_mask:
        source.masked_by = source.masked_by or site
    else:
        source.absorbed_by = source.absorbed_by or site
    if region is not None:
        if region not in source.expected_in:
            source.expected_in = [*source.expected_in[-_MOST_REGIONS:], region]
        return
    # Back through the ops that kept every one of the elements, such as a cast or a reshape.
    for link in flow.history():
        if link.source is not source or link.summary.bad > flow.summary.bad or link.is_expected:
            return
        link.is_expected = True


def _are_one(left: Operand, right: Operand) -> bool:
    return left.array is right.array or (left.taint is right.taint and left.seq == right.seq)

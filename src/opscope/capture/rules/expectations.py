"""Notices that a program expects some non-finite values: it masks them, computes them away, or tests for them."""

import numpy as np

from opscope.capture.arrays.values import holds_floats, summarize
from opscope.capture.lineage import Flow
from opscope.capture.rules.runs import NanTest, OpRun, Taint, flows_in
from opscope.capture.sites import Site

_MOST_TESTS = 4


def is_expected(flow: Flow) -> bool:
    """Whether the program dealt with these very elements. A table's labels may be masked while its features are not."""
    return any(link.is_expected for link in flow.history() if link.source is flow.source)


def note_expectations(run: OpRun, step: int) -> Taint | None:
    """Returns the taint of a result that is the answer of a test."""
    floats = [result for result in run.results if holds_floats(result.array)]
    if floats and not any(result.summary.bad for result in floats) and (run.traits.masks or not run.traits.copies):
        for flow in flows_in([operand for operand in run.operands if operand.array is not None]):
            _mark(flow, run.event[1], is_mask=run.traits.masks)
    if _is_test(run):
        given = [operand for operand in run.operands if operand.array is not None and operand.taint]
        tested = max(given, key=lambda operand: np.size(operand.array), default=None)  # type: ignore[arg-type]
        is_scalar = all(np.size(operand.array) == 1 for operand in given)  # type: ignore[arg-type]
        tests = [NanTest(flow, run.event, is_scalar, step) for flow in flows_in([tested] if tested else [])]
        meets_numbers = False
    else:
        tests = [test for operand in run.operands if operand.taint for test in operand.taint.tests]
        meets_numbers = any(holds_floats(operand.array) for operand in run.operands)
    answer = run.results[0].array if run.results else None
    if not tests or answer is None:
        return None
    # A test's result is a mask once it meets numbers. Reduced to a yes, a no or a count, it is only a question.
    if meets_numbers or (answer.dtype != bool and answer.size > 1):
        for test in tests:
            _mark(test.flow, test.event[1], is_mask=True)
        return None
    return Taint(tests=tuple(tests[:_MOST_TESTS]))


def note_discarded(run: OpRun, taints: list[Taint | None]) -> None:
    """A mask can discard one taint source while it lets another through, as in `where(hit, distance, inf)`."""
    passed = {link.source.key for taint in taints if taint for flow in taint.flows for link in (flow, *flow.others)}
    for flow in flows_in([operand for operand in run.operands if operand.array is not None]):
        if flow.source.key not in passed:
            _mark(flow, run.event[1], is_mask=True)


def _mark(flow: Flow, site: Site, *, is_mask: bool) -> None:
    source = flow.source
    if is_mask:
        source.masked_by = source.masked_by or site
    else:
        source.absorbed_by = source.absorbed_by or site
    # Back through the ops that kept every one of the elements, such as a cast or a reshape.
    for link in flow.history():
        if link.source is not source or link.summary.bad > flow.summary.bad or link.is_expected:
            return
        link.is_expected = True


def _is_test(run: OpRun) -> bool:
    if not run.traits.is_comparison or len(run.operands) != 2:
        return run.traits.is_test
    left, right = run.operands
    is_with_itself = left.taint is right.taint and left.seq == right.seq
    return is_with_itself or any(
        operand.array is not None and operand.array.size == 1 and summarize(operand.array).bad
        for operand in run.operands
    )

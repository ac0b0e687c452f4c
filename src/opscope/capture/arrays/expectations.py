"""Notices that a program expects some non-finite values: it masks them, computes them away, or tests for them."""

import numpy as np

from opscope.capture.arrays.runs import Finding, Run, Taint, flows_in
from opscope.capture.arrays.values import holds_floats, summarize
from opscope.capture.lineage import Flow
from opscope.capture.sites import Site

_MOST_FINDINGS = 4


def is_expected(flow: Flow) -> bool:
    """Whether the program dealt with these very elements. A table's labels may be masked while its features are not."""
    return any(link.is_expected for link in flow.history() if link.strand is flow.strand)


def note_expectations(run: Run, step: int) -> Taint | None:
    """Returns the taint of a result that is the answer of a test."""
    floats = [result for result in run.results if holds_floats(result.array)]
    if floats and not any(result.summary.bad for result in floats) and (run.traits.masks or not run.traits.copies):
        for flow in flows_in([operand for operand in run.operands if operand.array is not None]):
            _mark(flow, run.event[1], is_mask=run.traits.masks)
    if _is_test(run):
        given = [operand for operand in run.operands if operand.array is not None and operand.taint]
        tested = max(given, key=lambda operand: np.size(operand.array), default=None)  # type: ignore[arg-type]
        is_scalar = all(np.size(operand.array) == 1 for operand in given)  # type: ignore[arg-type]
        findings = [Finding(flow, run.event, is_scalar, step) for flow in flows_in([tested] if tested else [])]
        meets_numbers = False
    else:
        findings = [finding for operand in run.operands if operand.taint for finding in operand.taint.findings]
        meets_numbers = any(holds_floats(operand.array) for operand in run.operands)
    answer = run.results[0].array if run.results else None
    if not findings or answer is None:
        return None
    # A test's result is a mask once it meets numbers. Reduced to a yes, a no or a count, it is only a question.
    if meets_numbers or (answer.dtype != bool and answer.size > 1):
        for finding in findings:
            _mark(finding.flow, finding.event[1], is_mask=True)
        return None
    return Taint(findings=tuple(findings[:_MOST_FINDINGS]))


def note_discarded(run: Run, taints: list[Taint | None]) -> None:
    """A mask can discard one strand while it lets another through, as in `where(hit, distance, inf)`."""
    passed = {link.strand.key for taint in taints if taint for flow in taint.flows for link in (flow, *flow.others)}
    for flow in flows_in([operand for operand in run.operands if operand.array is not None]):
        if flow.strand.key not in passed:
            _mark(flow, run.event[1], is_mask=True)


def _mark(flow: Flow, site: Site, *, is_mask: bool) -> None:
    strand = flow.strand
    if is_mask:
        strand.masked_by = strand.masked_by or site
    else:
        strand.absorbed_by = strand.absorbed_by or site
    # Back through the ops that kept every one of the elements, such as a cast or a reshape.
    for link in flow.history():
        if link.strand is not strand or link.summary.bad > flow.summary.bad or link.is_expected:
            return
        link.is_expected = True


def _is_test(run: Run) -> bool:
    if not run.traits.is_comparison or len(run.operands) != 2:
        return run.traits.is_test
    left, right = run.operands
    is_with_itself = left.taint is right.taint and left.seq == right.seq
    return is_with_itself or any(
        operand.array is not None and operand.array.size == 1 and summarize(operand.array).bad
        for operand in run.operands
    )

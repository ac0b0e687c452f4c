"""Notices that a program expects some non-finite values: it masks them, computes them away, or tests for them."""

from typing import NamedTuple

import torch

from opscope.capture.lineage import Flow, TaintSource
from opscope.capture.sites import Site
from opscope.capture.torch.calls import Call, Operand, Output
from opscope.capture.torch.elements import flows_in
from opscope.capture.torch.events import Event
from opscope.capture.torch.memory import Memories, Region, Taint
from opscope.capture.torch.values import can_be_non_finite
from opscope.recording.vocabulary import Cause, Kind

_MOST_REGIONS = 64


class NanTest(NamedTuple):
    """A test such as `isnan` met this flow."""

    flow: Flow
    region: Region | None
    event: Event
    is_scalar: bool


def region_of_data(flow: Flow, operand: Operand) -> Region | None:
    """The part of a table that these elements came from. Its labels may be masked while its features are not."""
    if flow.birth is not flow:
        region: Region | None = flow.region
        return region
    is_strided = operand.given.layout is torch.strided and not operand.given.is_nested
    return Region.of(operand.given) if flow.source.cause == Cause.DATA and is_strided else None


def is_expected(source: TaintSource, region: Region | None) -> bool:
    return any(region is None or known is None or known.overlaps(region) for known in source.expected_in)


class Expectations:
    def __init__(self, memories: Memories) -> None:
        self._memories = memories

    def op_ran(self, call: Call, event: Event, outputs: list[Output]) -> None:
        tests = [test for operand in call.operands if operand.taint for test in operand.taint.tests]
        if _is_test(call):
            tests = [
                NanTest(flow, region_of_data(flow, operand), event, operand.given.numel() == 1)
                for operand in call.operands[:1]
                for flow in flows_in(operand)
                if flow.summary.nan or call.op.base != "isnan"
            ]
        if tests and outputs:
            self._pass_on(tests, call, outputs[0])
        floats = [output for output in outputs if can_be_non_finite(output.elements)]
        if floats and not any(output.summary.bad for output in floats):
            masks = call.op.masks or _has_boolean_index(call)
            if masks or not call.op.copies:
                self._made_finite(call, event[1], is_mask=masks)

    def _pass_on(self, tests: list[NanTest], call: Call, output: Output) -> None:
        """A test's result is a mask once it meets numbers. Reduced to a yes, a no or a count, it is only a question."""
        meets_numbers = any(can_be_non_finite(operand.given) for operand in call.operands) and not _is_test(call)
        if meets_numbers or (output.elements.dtype != torch.bool and output.elements.numel() > 1):
            for test in tests:
                _mark(test.flow.source, test.region, test.event[1], is_mask=True)
        elif not output.memory.taint:
            self._memories.set_taint(output.memory, Taint([], tests=tests[:4]))

    def _made_finite(self, call: Call, site: Site, *, is_mask: bool) -> None:
        def is_news(source: TaintSource) -> bool:
            return source.cause == Cause.DATA or (source.masked_by if is_mask else source.absorbed_by) is None

        for operand in call.operands:
            if operand.taint and any(is_news(flow.source) for flow in operand.taint.flows):
                for flow in flows_in(operand):
                    _mark(flow.source, region_of_data(flow, operand), site, is_mask=is_mask)


def _mark(source: TaintSource, region: Region | None, site: Site, *, is_mask: bool) -> None:
    if is_mask:
        source.masked_by = source.masked_by or site
    else:
        source.absorbed_by = source.absorbed_by or site
    if region not in source.expected_in:
        source.expected_in = [*source.expected_in[-_MOST_REGIONS:], region]


def _is_test(call: Call) -> bool:
    """Whether the op asks which elements are non-finite. `isfinite` arrives as `x == x` and `abs(x) != inf`."""
    if call.op.base in ("eq", "ne"):
        compares_with_itself = len(call.operands) == 2 and call.operands[0].given is call.operands[1].given
        return compares_with_itself or call.non_finite_scalar(None) is not None
    return call.op.is_test


def _has_boolean_index(call: Call) -> bool:
    return call.op.kind == Kind.MOVE and any(operand.given.dtype == torch.bool for operand in call.operands)

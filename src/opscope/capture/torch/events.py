"""Writes the event of one output: its site, edges and summary, and its value if that is watched."""

import dataclasses
import functools
import time
from typing import Any

from torch import Tensor

from opscope.capture.checking.gauges import Gauges
from opscope.capture.observers import Seen, tensor_info
from opscope.capture.rules.runs import Event
from opscope.capture.session import Session
from opscope.capture.sites import Site
from opscope.capture.torch import gauged, values
from opscope.capture.torch.calls import Call, Operand
from opscope.recording.summary import UNMEASURED, Summary

# These stand for a summary that the backlog will give, and are told apart by identity.
DUE, DUE_IF_TAINTED = Summary(), Summary()


class Events:
    def __init__(self, session: Session) -> None:
        self.wants_statistics = session.options.detail == "stats"
        self._session, self.gauges = session, Gauges(session)

    def name(self, call: Call) -> None:
        call.node, call.iteration = self._session.sites.next_node(call.place, self._session.steps.name_epoch)

    def add_without_output(self, call: Call) -> Event:
        return self.add(call, None, None, None, UNMEASURED, call.operands)

    def mark(self, call: Call) -> Event:
        """Record a call as an event with no output, to give harm a place where no result does."""
        marker = dataclasses.replace(call, started=time.perf_counter_ns())
        self.name(marker)
        return self.add_without_output(marker)

    def add(
        self,
        call: Call,
        slot: int | None,
        tensor: Tensor | None,
        elements: Tensor | None,
        summary: Summary,
        inputs: list[Operand],
        edges: tuple[int, ...] = (),
    ) -> Event:
        """`elements` is None where the values cannot, or must not, be read. `edges` adds to those of `inputs`."""
        session = self._session
        if tensor is None:
            dtype = shape = None
        else:
            dtype, shape = tensor.dtype, None if tensor.is_nested else tuple(tensor.shape)
        site = call.place.sites.get((call.node, slot, dtype)) or self._new_site(call, slot, tensor)
        for operand in inputs:
            edges += operand.producers
        extra: dict[str, Any] = {}
        if call.attributes != site.attributes:
            extra["attributes"] = call.attributes
        if call.iteration is not None:
            extra["iteration"] = call.iteration
        if session.is_sampled:
            extra["tracked"] = gauged.tracked_inputs(inputs)
        if site.wants_statistics and elements is not None and values.holds_numbers(elements):
            summary, columns = values.statistics(elements, summary)
            extra |= columns
        step, began, duration = session.steps.current, call.started - session.started, None if slot else call.duration
        if summary is DUE or summary is DUE_IF_TAINTED:
            session.writer.hold_back()
        seq = session.writer.add_event(site.id, step, began, duration, edges, shape, summary, extra or None)
        if site.keeps_value and elements is not None:
            self._keep(site, seq, elements)
        if site.gauge and elements is tensor and elements is not None:
            gauged.read(self.gauges, call, seq, site, elements, inputs)
        if session.observers:
            info = tensor_info(site, (session.attempt, session.rank, seq), step, shape, summary)
            self._tell(call, Seen(info, tensor is not None, site.wants, functools.partial(values.to_numpy, elements)))
        return seq, site

    def _new_site(self, call: Call, slot: int | None, tensor: Tensor | None) -> Site:
        dtype, device = (None, None) if tensor is None else (values.dtype_name(tensor.dtype), str(tensor.device))
        site = self._session.sites.add(call.place, call.node, slot, dtype, device, call.attributes)
        if self._session.options.checks and tensor is not None:
            site.gauge = gauged.gauge_of(call, site, tensor)
        call.place.sites[call.node, slot, None if tensor is None else tensor.dtype] = site
        return site

    def _keep(self, site: Site, seq: int, elements: Tensor) -> None:
        if values.holds_numbers(elements):
            self._session.keep(site, seq, elements.shape, elements.nbytes, lambda: values.raw_bytes(elements))
        else:
            self._session.not_kept(site, "has no plain values")

    def _tell(self, call: Call, event: Seen) -> None:
        if call.seen is None:
            call.seen = []
            for observer in self._session.observers:
                self._session.tell(functools.partial(observer.op_ran, call.seen))
        call.seen.append(event)

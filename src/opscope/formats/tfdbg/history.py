"""Derives the `harms` and `flows` tables from a dump's edges and counts.

A dump holds no read-outs, so harm is a non-finite value that leaves: as a function's result, into a variable, as a
session's fetch, or as an eager result that no later op uses.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from opscope.formats.structure import Site, table_of
from opscope.formats.tfdbg import evidence
from opscope.formats.tfdbg.ancestry import Ancestry
from opscope.formats.tfdbg.flows import Flow
from opscope.formats.tfdbg.timeline import Timeline
from opscope.formats.tfdbg.uses import uses_of
from opscope.formats.tfdbg.variables import Variables
from opscope.recording.vocabulary import Cause, Harm, Phase

LEFT = "left"  # the kind of harm that only a dump has

_AFTER_FIRST_HARM = 5000  # non-finite events that are still looked at, for harm from other lines
_MOST_HARMS = 20
_MOST_UNHARMFUL = 4
_PATH_ENDS = 200


class _Harm(NamedTuple):
    kind: str
    seq: int
    site: Site
    flow: Flow
    target: str
    stops: bool = True


class History:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._harms: dict[tuple[Site, Site], _Harm] = {}
        self._births: dict[Site, list[Flow]] = {}
        self._rows: dict[Flow, dict[str, Any]] = {}
        if bad := np.flatnonzero(timeline.where(lambda measure: measure.finite is False)).tolist():
            self._walk(bad)

    def tables(self) -> dict[str, pa.Table]:
        harms = [harm for harm in self._harms.values() if harm.stops or not harm.flow.birth.is_tested]
        # Within a step the earliest birth comes first: a loss leaves only after the update that its fault also spoils.
        harms.sort(key=lambda harm: (not harm.stops, self._step(harm.seq), harm.flow.birth.seq))
        # Later harm is listed as a separate fault, which one with no known origin may not be.
        harms[1:] = [harm for harm in harms[1:] if harm.flow.birth.cause != Cause.OUTSIDE][:_MOST_HARMS]
        rows = [
            {
                **harm._asdict(),
                "id": at,
                "site": harm.site.id,
                "flow": self._keep(harm.flow),
                "step": self._step(harm.seq),
            }
            for at, harm in enumerate(harms)
        ]
        unmasked = [births[0] for births in self._births.values() if not any(map(_is_handled, births))]
        for birth in [] if harms else unmasked[:_MOST_UNHARMFUL]:
            self._keep(birth)
        births = [(flow, row["id"]) for flow, row in self._rows.items() if flow.cause]
        operands = [row for flow, key in births for row in evidence.operands(self._timeline, flow, key)]
        tables = {"harms": rows, "flows": list(self._rows.values()), "operands": operands}
        caveats = [{"flow": key, "text": flow.caveat} for flow, key in births if flow.caveat]
        return {name: table_of(name, own) for name, own in tables.items()} | {"caveats": pa.Table.from_pylist(caveats)}

    def _walk(self, bad: list[int]) -> None:
        timeline, variables = self._timeline, Variables(self._timeline)
        ancestry, budget = Ancestry(timeline, bad, variables), _AFTER_FIRST_HARM
        absorbed, tested, leaving = uses_of(timeline, bad)
        has_stopped = False
        for flow in ancestry.flows():
            if (seq := flow.seq) in absorbed:
                flow.birth.is_absorbed = True
            if seq in tested:
                flow.birth.is_tested = True
            if flow.cause in (Cause.COMPUTED, Cause.OUTSIDE):
                self._births.setdefault(flow.site, []).append(flow)
            found = []
            for at, site in variables.write(flow):
                found.append(
                    _Harm(Harm.STATE, at, site, flow, f"a variable ({timeline.structure.described(site.node)})")
                )
            if seq in leaving:
                found.append(self._left(flow, leaving[seq]))
            for harm in found if found and not flow.is_harmless else ():
                self._harms.setdefault((flow.birth.site, harm.site), harm)
                has_stopped |= harm.stops
            if not (budget := budget - has_stopped):
                return

    def _left(self, flow: Flow, function: str | None) -> _Harm:
        if function is not None:
            return _Harm(LEFT, flow.seq, flow.site, flow, function)
        # A backward pass also computes gradients that nothing asked for, and a loss scaler discards some.
        structure = self._timeline.structure
        is_gradient = Phase.BACKWARD in (structure.phase(flow.site.node), structure.phase(flow.birth.site.node))
        target = f"the run as the result of {structure.described(flow.site.node)}"
        return _Harm(LEFT, flow.seq, flow.site, flow, target, stops=not is_gradient)

    def _keep(self, last: Flow) -> int:
        """Give rows to a flow and its ancestors. Of a long path, only the ends and what bears on the verdict."""
        path, flow = [], last
        while flow not in self._rows:
            path.append(flow)
            if flow.parent is None:
                break
            flow = flow.parent
        previous, skipped = (self._rows[flow]["id"] if flow in self._rows else None), False
        for at, flow in enumerate(reversed(path)):
            if _PATH_ENDS <= at < len(path) - _PATH_ENDS and not (flow.cause or flow.doubt):
                skipped = True
                continue
            previous, skipped = self._add(flow, previous, skipped), False
        for flow in path:
            if flow in self._rows:
                self._rows[flow]["others"] = [self._add(other, None, False) for other in flow.others]
        return int(self._rows[last]["id"])

    def _add(self, flow: Flow, parent: int | None, skipped: bool) -> int:
        if flow not in self._rows:
            key, timeline = len(self._rows), self._timeline
            site = evidence.credited(timeline, flow) if flow.cause else flow.site
            in_loop = timeline.repeats[flow.seq] > 1 and evidence.is_in_loop(flow.site)
            self._rows[flow] = {
                "id": key,
                "seq": flow.seq,
                "site": site.id,
                "step": self._step(flow.seq),
                "parent": parent,
                "nan": flow.measure.nan,
                "pos_inf": flow.measure.pos_inf,
                "neg_inf": flow.measure.neg_inf,
                "cause": flow.cause,
                "skipped": skipped,
                "inferred": flow.inferred,
                "doubt": flow.doubt,
                "birth": self._rows[flow.birth]["id"] if flow.birth in self._rows else key,
                "iteration": int(timeline.iteration[flow.seq]) if in_loop else None,
                "others": [],
            }
        return int(self._rows[flow]["id"])

    def _step(self, seq: int) -> int:
        return int(self._timeline.step[seq])


def _is_handled(birth: Flow) -> bool:
    return birth.is_absorbed or birth.is_tested

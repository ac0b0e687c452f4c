"""What becomes of each non-finite event: whether an op makes it finite, tests it, or lets it leave."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opscope.formats.structure import Node, Site
from opscope.formats.tfdbg.measures import Measure
from opscope.formats.tfdbg.timeline import Integers, Timeline
from opscope.formats.tfdbg.wiring import carries_values

_TESTS = ("IsFinite", "IsNan", "IsInf")


class Uses(NamedTuple):
    """`leaving` names what each event left, or has None where it simply was the last of its chain."""

    absorbed: set[int]
    tested: set[int]
    leaving: dict[int, str | None]


def uses_of(timeline: Timeline, bad_events: list[int]) -> Uses:
    bad, sites = np.array(bad_events), timeline.structure.sites
    from_bad = np.isin(timeline.edges.sources, bad)
    sources, consumers = timeline.edges.sources[from_bad], timeline.edges.consumers[from_bad]

    def consumer_is(test: Callable[[Node], object]) -> Any:
        return np.array([bool(test(site.node)) for site in sites])[timeline.site[consumers]]

    is_call = consumer_is(lambda node: node.callee)
    takes_values = consumer_is(carries_values) & (timeline.where(_may_be_float)[consumers] | is_call)
    takes_values &= consumer_is(
        lambda node: node.callee or None not in node.sites
    )  # a print or a summary gives nothing
    absorbed = sources[takes_values & ~is_call & timeline.where(lambda measure: measure.finite is True)[consumers]]
    # In a graph the test itself has no trace, since its result is not a float.
    checks = [node for graph in timeline.structure.graphs for node in graph.defined if node.op in _TESTS]
    checked = [
        site.id for node in checks for given in node.inputs for site in timeline.wiring.origins(given, False).traced
    ]
    tested = [sources[consumer_is(lambda node: node.op in _TESTS)], bad[np.isin(timeline.site[bad], checked)]]
    uses = Uses(set(absorbed.tolist()), set(np.concatenate(tested).tolist()), {})
    if timeline.fetched is not None:
        uses.leaving.update(
            {seq: f"the run as the fetch {timeline.site_of(seq).node.name}" for seq in timeline.fetched}
        )
        return uses

    unused = bad[~np.isin(bad, sources[takes_values])]
    may_end = np.array([_may_end_run(timeline, site) for site in sites])
    uses.leaving.update(dict.fromkeys(unused[may_end[timeline.site[unused]]].tolist()))
    results = {site.id: name for site in sites if (name := _function_of(site))}
    uses.leaving.update(_named(bad, timeline.site[bad], results))
    # Where a result was not measured, or the return is not recorded, the trace behind it stands for it.
    is_blind = timeline.is_trace[sources] & timeline.where(lambda measure: measure.finite is None)[consumers]
    uses.leaving.update(_named(sources[is_blind], timeline.site[consumers[is_blind]], results))
    if len(unreturned := bad[timeline.is_trace[bad] & (timeline.execution[bad] < 0)]):
        uses.leaving.update(_named(unreturned, timeline.site[unreturned], _returned_sites(timeline)))
    return uses


def _may_be_float(measure: Measure) -> bool:
    return measure.is_float and not (measure.dtype or "").startswith(("int", "uint", "bool", "string"))


def _named(seqs: Integers, sites: Integers, names: dict[int, str]) -> dict[int, str]:
    chosen = np.isin(sites, list(names))
    return {seq: names[key] for seq, key in zip(seqs[chosen].tolist(), sites[chosen].tolist(), strict=True)}


def _may_end_run(timeline: Timeline, site: Site) -> bool:
    node = site.node
    if node.graph:
        return node.graph.parent is None and bool(node.graph.defined)  # a session's graph
    if node.callee and node.op.startswith("__forward_"):  # its further outputs are only for the backward pass
        return (site.slot or 0) < len(timeline.wiring.results(node.callee))
    return True


def _function_of(site: Site) -> str | None:
    """The function that this is a result of. The halves of a differentiated one count as eager ops."""
    node = site.node
    if node.graph or not node.op.startswith("__inference_") or node.op.startswith("__inference___backward_"):
        return None
    return f"the function {node.callee.name if node.callee and node.callee.name else node.op}"


def _returned_sites(timeline: Timeline) -> dict[int, str]:
    wiring, found = timeline.wiring, dict[int, str]()
    for graph in timeline.structure.graphs:
        if graph.parent and not graph.parent.parent and not graph.is_branch_or_body and not graph.feeds_data:
            for origins in (wiring.origins(result, False) for result in wiring.results(graph)):
                found |= {site.id: f"the function {graph.name}" for site in origins.traced if not origins.is_looped}
    return found

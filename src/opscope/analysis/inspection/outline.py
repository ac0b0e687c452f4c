"""The graphs of a dump or a model, for the ops that have no recorded run.

Such an op is shown as an event that measured nothing. Its `seq` is -1-s, where s is its site.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opscope.analysis.catalog import Catalog
from opscope.recording.reader import Row
from opscope.recording.schema import TABLES


class _Node(NamedTuple):
    graph: int
    shape: list[int] | None
    inputs: list[int]
    controls: list[int]


class Outline:
    """Everything is by site."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        rows = catalog.select("nodes", "true ORDER BY graph, position")
        sites = {(row["graph"], row["position"]): row["site"] for row in rows}
        self.graph_names: dict[int, str] = {row["id"]: row["name"] or "" for row in catalog.select("graphs")}
        self.nodes: dict[int, _Node] = {}
        self._users: dict[tuple[int, bool], list[int]] = {}
        self._runs: dict[int | None, dict[int, int]] = {}
        for row in rows:
            inputs, controls = ([sites[row["graph"], at] for at in row[key]] for key in ("inputs", "control_inputs"))
            self.nodes[row["site"]] = _Node(row["graph"], row["shape"], inputs, controls)
            for key in [*((site, False) for site in inputs), *((site, True) for site in controls)]:
                self._users.setdefault(key, []).append(row["site"])

    def graph_name(self, site: int) -> str | None:
        return self.graph_names[self.nodes[site].graph] if site in self.nodes else None

    def seq_of(self, site: int, step: int | None = None) -> int:
        """Its first non-finite run, else its last, in `step` or in any. Without a run, the op itself."""
        if step not in self._runs:
            where = f"{'true' if step is None else f'step = {int(step)}'} GROUP BY site"
            columns = "site, coalesce(min(seq) FILTER (NOT finite), max(seq)) AS seq"
            self._runs[step] = {
                row["site"]: row["seq"] for row in self._catalog.select("events", where, columns=columns)
            }
        return self._runs[step].get(site, -1 - site)

    def row(self, seq: int) -> Row | None:
        if (node := self.nodes.get(-1 - seq)) is None:
            return None
        known = {
            "seq": seq,
            "site": -1 - seq,
            "step": 0,
            "shape": node.shape,
            "inputs": list(map(self.seq_of, node.inputs)),
        }
        return dict.fromkeys(TABLES["events"]) | known

    def further_edges(self, seq: int, direction: str, control: bool) -> Iterator[tuple[int, bool]]:
        """The neighbours that the inputs of events do not give, each with whether its edge is a control edge."""
        event = self._catalog.row("events", seq)
        site, step = event["site"], None if seq < 0 else event["step"]
        if site not in self.nodes:
            return
        if direction == "outputs":
            for user in self._users.get((site, False), ()):
                if (run := self.seq_of(user, step)) < 0 or seq < 0:
                    yield run, False
        controls = self.nodes[site].controls if direction == "inputs" else self._users.get((site, True), ())
        yield from ((self.seq_of(other, step), True) for other in controls if control)

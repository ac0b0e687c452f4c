"""All that is known of one op: its attributes, neighbours, kept values, stack and history."""

import math
from dataclasses import replace

from opscope.analysis.catalog import among
from opscope.analysis.inspection.edges import tree
from opscope.analysis.inspection.events import BADNESS, HEALTHS, select_events, watch_for
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.lookup import outputs_of, sites_named
from opscope.analysis.inspection.results import Event, GraphNode, OpDetail, StackFrame, StepRange
from opscope.analysis.inspection.values import event_fields
from opscope.recording.errors import OpscopeError
from opscope.recording.reader import Row
from opscope.recording.records import Site


def op_info(process: Process, event: Event, limit: int | None) -> OpDetail:
    row = process.row("events", event.seq)
    site = process.row("sites", row["site"])
    outputs = outputs_of(process, event)
    forward = None if site["forward_site"] is None else process.row("sites", site["forward_site"])
    dumps, dump_count = _dumps(process, event, limit)
    ran_elsewhere = site["run_stack"] not in (None, site["stack"])
    return OpDetail(
        **event_fields(replace(event, duration=outputs[0].duration)),
        kernel=site["kernel"],
        graph=process.outline.graph_name(row["site"]) if process.part.is_foreign else None,
        attributes=process.attributes(row),
        forward=None if forward is None else forward["name"].removesuffix(f":{forward['slot']}"),
        outputs=[output for output in outputs if output.slot is not None],
        producers=tree(process, outputs, "inputs", 1, True, limit),
        recipients=tree(process, outputs, "outputs", 1, True, limit),
        dumps=dumps,
        dump_count=dump_count,
        watch=watch_for(process, event.name),
        traceback=_frames(process, site["stack"]),
        run_traceback=_frames(process, site["run_stack"]) if ran_elsewhere else None,
    )


def stack(process: Process, site: Site) -> list[StackFrame]:
    return _frames(process, process.row("sites", process.row("events", site.seq)["site"])["stack"])


def history(process: Process, name: str, points: int | None) -> list[StepRange]:
    """Steps whose events went to the disk budget were healthy, and their trends remain."""
    own = f"{process.own} AND {among('site', (site['id'] for site in sites_named(process, name)))}"
    steps = max(int(process.part.facts.get("steps", 0)), 1)
    width = 1 if points is None else math.ceil(steps / max(points, 1))
    rows = process.reader.query(f"""
        SELECT min(first_step) AS first_step, max(last_step) AS last_step, min(min) AS min, max(max) AS max,
            max(badness) AS badness
        FROM (SELECT step AS first_step, step AS last_step, min, max, {BADNESS} AS badness FROM events WHERE {own}
            UNION ALL SELECT first_step, last_step, min, max, 0 FROM trends WHERE {own})
        GROUP BY last_step // {width} ORDER BY 1""")
    return [
        StepRange(row["first_step"], row["last_step"], row["min"], row["max"], HEALTHS[row["badness"]]) for row in rows
    ]


def graph_nodes(process: Process, graph: int, begin: int, end: int | None) -> list[GraphNode]:
    if not process.select("graphs", f"id = {int(graph)}"):
        raise OpscopeError(f"the recording has no graph {graph}")
    within = f"position >= {int(begin)}" + ("" if end is None else f" AND position < {int(end)}")
    rows = process.select("nodes", f"graph = {int(graph)} AND {within} ORDER BY position")
    process.load("sites", (row["site"] for row in rows))
    return [_graph_node(row, process.row("sites", row["site"])) for row in rows]


def _graph_node(row: Row, site: Row) -> GraphNode:
    inputs, control = row["inputs"] or [], row["control_inputs"] or []
    return GraphNode(row["position"], site["name"], site["op"], row["shape"], inputs, control)


def _dumps(process: Process, event: Event, limit: int | None) -> tuple[list[Event], int]:
    """The op's kept values in every step, or the `limit` of them nearest to this run, and how many there are."""
    own = among("site", (site["id"] for site in sites_named(process, event.node)))
    watched = f"SELECT seq FROM tensors WHERE {process.own}"
    evidence = f"SELECT seq FROM operands WHERE {process.own} AND whole AND data IS NOT NULL"
    where = f"{own} AND seq IN ({watched} UNION ALL {evidence})"
    seqs = [row["seq"] for row in process.select("events", where, columns="seq")]
    nearest = sorted(seqs, key=lambda seq: abs(seq - event.seq))[:limit]
    dumps = [dump for dump in select_events(process, f"{among('seq', nearest)} ORDER BY seq") if dump.kept]
    return dumps, len(seqs) - len(nearest) + len(dumps)


def _frames(process: Process, stack_id: int) -> list[StackFrame]:
    keys = process.row("stacks", stack_id)["frames"]
    process.load("frames", keys)
    process.load("files", (process.row("frames", key)["file"] for key in keys))
    frames = []
    for key in keys:
        file, excerpt = process.row("files", process.row("frames", key)["file"]), process.excerpt(key)
        text = excerpt.lines[0] if excerpt.lines else None
        end = len(text) if text and len(excerpt.lines) > 1 else excerpt.end
        place = vars(excerpt.frame)
        frames.append(
            StackFrame(**place, host=file["host"], owner=file["owner"], text=text, start=excerpt.start, end=end)
        )
    return frames

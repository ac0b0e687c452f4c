"""The tables of format 1 with their SQL types, and the keys of process.json. docs/format.md explains each."""

from types import UnionType

Columns = dict[str, str]


def _columns(text: str) -> Columns:
    return dict(column.split() for column in text.split(","))


# In the order of writing: a row refers only to tables above it, so a killed writer leaves no dangling id.
TABLES: dict[str, Columns] = {
    "files": _columns("id INTEGER, host VARCHAR, path VARCHAR, owner VARCHAR, text VARCHAR"),
    "frames": _columns(
        "id INTEGER, file INTEGER, function VARCHAR, line INTEGER, end_line INTEGER, col INTEGER, end_col INTEGER"
    ),
    "stacks": _columns("id INTEGER, frames INTEGER[], user_frame INTEGER, library_frame INTEGER"),
    "sites": _columns(
        "id INTEGER, name VARCHAR, op VARCHAR, kernel VARCHAR, kind VARCHAR, slot INTEGER, dtype VARCHAR,"
        "device VARCHAR, phase VARCHAR, module VARCHAR, stack INTEGER, run_stack INTEGER, forward_site INTEGER,"
        "attributes VARCHAR"
    ),
    "events": _columns(
        "seq BIGINT, site INTEGER, step BIGINT, time BIGINT, duration BIGINT, inputs BIGINT[], shape BIGINT[],"
        "finite BOOLEAN, nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, min DOUBLE, max DOUBLE, mean DOUBLE, norm DOUBLE,"
        "zeros BIGINT, fingerprint BIGINT, attributes VARCHAR, call BIGINT, iteration BIGINT, sketch DOUBLE[]"
    ),
    "graphs": _columns("id INTEGER, name VARCHAR, parent INTEGER"),
    "nodes": _columns(
        "graph INTEGER, position INTEGER, site INTEGER, inputs INTEGER[], control_inputs INTEGER[], shape BIGINT[]"
    ),
    "calls": _columns(
        "seq BIGINT, graph INTEGER, step BIGINT, time BIGINT, duration BIGINT, arguments BIGINT[], finite BOOLEAN[],"
        "nan BIGINT[], pos_inf BIGINT[], neg_inf BIGINT[], min DOUBLE[], max DOUBLE[], iteration BIGINT[],"
        "mean DOUBLE[], norm DOUBLE[], zeros BIGINT[], fingerprint BIGINT[], ran BOOLEAN[], shapes BIGINT[][],"
        "sketch DOUBLE[][]"
    ),
    "tensors": _columns("seq BIGINT, step BIGINT, dtype VARCHAR, shape BIGINT[], data BLOB"),
    "feeds": _columns("step BIGINT, seq BIGINT, name VARCHAR"),
    "fetches": _columns("step BIGINT, seq BIGINT, name VARCHAR"),
    "steps": _columns("step BIGINT, time BIGINT, loss DOUBLE"),
    "trends": _columns("site INTEGER, first_step BIGINT, last_step BIGINT, min DOUBLE, max DOUBLE"),
    "flows": _columns(
        "id BIGINT, seq BIGINT, site INTEGER, step BIGINT, birth BIGINT, parent BIGINT, skipped BOOLEAN,"
        "others BIGINT[], cause VARCHAR, nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, masked_by INTEGER,"
        "absorbed_by INTEGER, inferred BOOLEAN, iteration BIGINT, doubt VARCHAR, channel VARCHAR,"
        "number BIGINT, sources INTEGER[], adds BOOLEAN"
    ),
    "operands": _columns(
        "flow BIGINT, position INTEGER, name VARCHAR, seq BIGINT, whole BOOLEAN, dtype VARCHAR, shape BIGINT[],"
        "nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, min DOUBLE, max DOUBLE, sample_at BIGINT[], sample DOUBLE[],"
        "data BLOB"
    ),
    "sends": _columns("channel VARCHAR, number BIGINT, flow BIGINT, targets INTEGER[]"),
    "harms": _columns(
        "id INTEGER, kind VARCHAR, seq BIGINT, site INTEGER, step BIGINT, flow BIGINT, stops BOOLEAN, target VARCHAR"
    ),
}

# The `position` of the op's own result in the operands table.
RESULT = -1

# The keys of process.json, any of which may be absent.
FACTS: dict[str, type | UnionType] = {
    **dict.fromkeys(("pid", "ops", "steps", "skipped_updates", "member", "world_size"), int),
    **dict.fromkeys(("started", "updated"), int | float),
    **dict.fromkeys(("directory", "host", "framework", "ending", "error"), str | None),
    **dict.fromkeys(("rows", "versions", "settings", "options", "exchanges"), dict),
    **dict.fromkeys(("command", "gaps", "alarms", "restored", "spoilt"), list),
    **dict.fromkeys(("only_launched", "command_masked"), bool),
}
# The keys of each entry of those lists that hold objects.
FACT_ENTRIES = {"gaps": {"text", "hides_harm"}, "alarms": {"step", "seen", "reason", "stops", "command"}}

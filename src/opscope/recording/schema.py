"""The tables of format 1 with their SQL types, and the keys of process.json. docs/format.md explains each."""

from typing import Any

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
        "zeros BIGINT, fingerprint BIGINT, attributes VARCHAR, call BIGINT, iteration BIGINT, sketch DOUBLE[],"
        "tracked BIGINT[]"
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
    "steps": _columns(
        "step BIGINT, time BIGINT, loss DOUBLE, gradient_norm DOUBLE, learning_rate DOUBLE, loss_scale DOUBLE,"
        "skipped BOOLEAN"
    ),
    "weights": _columns(
        "weight INTEGER, name VARCHAR, step BIGINT, seq BIGINT, stack INTEGER, holder_stack INTEGER, held BOOLEAN,"
        "declared BOOLEAN, has_gradient BOOLEAN"
    ),
    "layers": _columns("module VARCHAR, stack INTEGER"),
    "modes": _columns(
        "model VARCHAR, layer VARCHAR, step BIGINT, stack INTEGER, training BOOLEAN, set_stack INTEGER,"
        "weights INTEGER[], traced BOOLEAN"
    ),
    "readings": _columns(
        "gauge VARCHAR, seq BIGINT, site INTEGER, step BIGINT, hits BIGINT, size BIGINT, flat_units BIGINT,"
        "units BIGINT, fingerprint BIGINT, value DOUBLE, usual DOUBLE, element BIGINT[]"
    ),
    "replacements": _columns(
        "seq BIGINT, site INTEGER, step BIGINT, birth_seq BIGINT, birth_site INTEGER, birth_step BIGINT, nan BIGINT,"
        "inf BIGINT"
    ),
    "trends": _columns("site INTEGER, first_step BIGINT, last_step BIGINT, min DOUBLE, max DOUBLE"),
    "flows": _columns(
        "id BIGINT, seq BIGINT, site INTEGER, step BIGINT, birth BIGINT, parent BIGINT, skipped BOOLEAN,"
        "others BIGINT[], cause VARCHAR, nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, masked_by INTEGER,"
        "absorbed_by INTEGER, inferred BOOLEAN, iteration BIGINT, doubt VARCHAR, channel VARCHAR,"
        "number BIGINT, sources INTEGER[], adds BOOLEAN, clock VARCHAR, only_compiled BOOLEAN, unrounded VARCHAR"
    ),
    "operands": _columns(
        "flow BIGINT, position INTEGER, name VARCHAR, seq BIGINT, whole BOOLEAN, dtype VARCHAR, shape BIGINT[],"
        "nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, min DOUBLE, max DOUBLE, sample_at BIGINT[], sample DOUBLE[],"
        "data BLOB, hits BIGINT[][]"
    ),
    "recipes": _columns("flow BIGINT, op VARCHAR, forward VARCHAR, obstacle VARCHAR"),
    "ingredients": _columns(
        "flow BIGINT, role VARCHAR, position INTEGER, name VARCHAR, seq BIGINT, dtype VARCHAR, shape BIGINT[],"
        "strides BIGINT[], device VARCHAR, provenance VARCHAR, data BLOB"
    ),
    "batches": _columns(
        "flow BIGINT, name VARCHAR, seq BIGINT, step BIGINT, shape BIGINT[], axis INTEGER, batch BIGINT,"
        "examples BIGINT[], ordered BOOLEAN, subset BOOLEAN"
    ),
    "states": _columns("flow BIGINT, name VARCHAR, role VARCHAR, seq BIGINT, stack INTEGER, update_stack INTEGER"),
    "iterations": _columns(
        "flow BIGINT, seq BIGINT, iteration BIGINT, nan BIGINT, pos_inf BIGINT, neg_inf BIGINT, min DOUBLE, max DOUBLE"
    ),
    "precursors": _columns(
        "flow BIGINT, kind VARCHAR, stack INTEGER, step BIGINT, text VARCHAR, example BIGINT, nan BIGINT, inf BIGINT,"
        "matched BOOLEAN"
    ),
    "sends": _columns("channel VARCHAR, number BIGINT, flow BIGINT, targets INTEGER[]"),
    "harms": _columns(
        "id INTEGER, kind VARCHAR, seq BIGINT, site INTEGER, step BIGINT, flow BIGINT, stops BOOLEAN, target VARCHAR"
    ),
}

# The columns that no row can do without.
REQUIRED: dict[str, list[str]] = {
    "files": ["id", "path"],
    "frames": ["id", "file", "function", "line"],
    "stacks": ["id", "frames"],
    "sites": ["id", "name", "op", "phase", "stack"],
    "events": ["seq", "site", "step"],
    "graphs": ["id"],
    "nodes": ["graph", "position", "site"],
    "calls": ["seq", "graph", "step"],
    "tensors": ["seq", "step"],
    "feeds": ["step", "name"],
    "fetches": ["step", "name"],
    "steps": ["step"],
    "weights": ["weight", "name", "step"],
    "layers": ["module", "stack"],
    "modes": ["model", "layer", "step", "stack", "training"],
    "readings": ["gauge", "seq", "site", "step"],
    "replacements": ["seq", "site", "step", "birth_seq", "birth_site", "birth_step", "nan", "inf"],
    "trends": ["site", "first_step", "last_step"],
    "flows": ["id", "seq", "site", "step", "birth"],
    "operands": ["flow", "position"],
    "recipes": ["flow"],
    "ingredients": ["flow", "role", "position", "dtype", "shape"],
    "batches": ["flow", "name", "seq", "step"],
    "states": ["flow", "name", "role", "seq"],
    "iterations": ["flow", "seq", "iteration"],
    "precursors": ["flow", "kind", "stack", "step", "text"],
    "sends": ["channel", "number"],
    "harms": ["id", "kind", "seq", "site", "step", "flow", "stops"],
}
# What tells one row from another.
KEYS = {table: ["id"] for table, columns in TABLES.items() if "id" in columns}
KEYS |= {"events": ["seq"], "calls": ["seq"], "nodes": ["graph", "position"]}
# The largest size of a whole number, which leaves room to add two.
LARGEST = {"INTEGER": 2**30 - 1, "BIGINT": 2**62 - 1}
# The disk budget drops rows of these, so a segment may have fewer than it stands for.
THINNED = ("events", "calls", "tensors", "feeds", "fetches", "trends")

# The `position` of the op's own result in the operands table.
RESULT = -1

# What else holds for each row, in SQL. A number in a required column is not negative, unless it is named here.
INVARIANTS: dict[str, dict[str, str]] = {
    "files": {"text": "strlen(text) - strlen(replace(text, chr(10), '')) <= 500000"},
    "stacks": {"frames": "len(frames) <= 100000"},
    "sites": {"slot": "slot BETWEEN 0 AND id::BIGINT + 100000"},  # the outputs before it have sites too
    "flows": {"number": "cause != 'received' OR (channel IS NOT NULL AND number IS NOT NULL)"},
    "operands": {
        "position": f"position >= {RESULT}",
        "sample": "coalesce(len(sample), 0) <= 100 AND len(sample_at) IN (0, coalesce(len(sample), 0))",
        "sample_at": "len(sample_at) = 0 OR (shape IS NOT NULL AND NOT list_contains(shape, 0))",
    },
}

# The form of a JSON value: a type; None; a range of whole numbers; a float, for any number from 0 up to it; a tuple of
# choices; a list of one form; or a dict of forms, in which "*" stands for any key.
Form = type | None | range | float | tuple[Any, ...] | list[Any] | dict[str, Any]
_COUNT, _RANK, _SECONDS, _TEXT = range(LARGEST["BIGINT"]), range(2**20 + 1), 2.0**37, (str, None)

# The keys that each entry of these lists must have.
FACT_ENTRIES: dict[str, dict[str, Form]] = {
    "gaps": {"text": str, "hides_harm": bool},
    "alarms": {"step": _COUNT, "seen": str, "reason": str, "stops": bool, "command": str},
    "discarded": {"file": str, "line": _COUNT, "count": _COUNT, "site": _COUNT, "step": _COUNT},
}
# The keys of process.json.
FACTS: dict[str, Form] = {
    **dict.fromkeys(("pid", "ops", "steps", "skipped_updates", "stopped_after"), _COUNT),
    **dict.fromkeys(("member", "world_size"), _RANK),
    **dict.fromkeys(("started", "updated"), _SECONDS),
    **dict.fromkeys(("directory", "host", "framework", "tap", "ending", "error"), _TEXT),
    **{name: {"*": _COUNT} for name in ("rows", "exchanges")},
    **{name: [entry] for name, entry in FACT_ENTRIES.items()},
    **{name: [str] for name in ("command", "restored", "spoilt")},
    "versions": {"*": _TEXT},
    "settings": dict,
    "options": {
        "mode": str,
        "detail": str,
        "watch": [str],
        "checks": bool,
        **dict.fromkeys(("first_step", "end_step", "stop_after"), (int, None)),
    },
    **dict.fromkeys(("only_launched", "unhooked", "command_masked"), bool),
}

"""An overflow or a NaN is replaced by a clamp or `nan_to_num`, and the program goes on with the replacement."""

from collections.abc import Iterator

from opscope.analysis.results import Finding
from opscope.analysis.training.run import Run
from opscope.analysis.training.values import Op, Value, downstream, reachable
from opscope.recording.phrases import count
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind

_SATURATING = ("sigmoid", "logistic", "tanh")
_COUNTING = (Kind.VIEW, Kind.CAST, Kind.MOVE, Kind.SUM)


def hidden_non_finite(run: Run) -> Iterator[Finding]:
    ops, seen = run.loader.ops, set[int]()
    for row in run.replacements:
        birth, hider = ops.get(row["birth_site"]), run.values.get(row["seq"])
        if birth is None or hider is None or birth.stack in seen:
            continue
        seen.add(birth.stack)
        if not (_is_discarded(hider) or _divides_by_count(run.values.get(row["birth_seq"]))):
            yield _finding(run, row, birth, hider)


def _finding(run: Run, row: Row, birth: Op, hider: Value) -> Finding:
    forward = None if birth.forward_site is None else run.loader.ops.get(birth.forward_site)
    born = run.catalog.event(row["birth_seq"]) or {}
    if row["nan"] and born.get("nan") == 0:  # what is replaced is not what was born
        made, remedy = f"gives an Inf that leads to {count(row['nan'], 'NaN')}", "Keep the op's result within range."
    elif row["nan"]:
        made, remedy = f"gives {count(row['nan'], 'NaN')}", "Keep the op's inputs within its range and its domain."
    else:
        made, remedy = f"overflows {birth.dtype} in {count(row['inf'], 'element')}", "Use a wider dtype, or scale down."
    text = (
        f"{f'The gradient of {forward.name}' if forward else birth.name} {made}, first at step {row['birth_step']}. "
        f"{hider.op.name} at {run.line(hider.op.stack)} puts other numbers in their place, so the program goes on "
        "with values that are finite and wrong."
    )
    return run.finding(
        {"site": birth.id, "step": row["birth_step"], "seq": row["birth_seq"]}, "suspected", text, remedy
    )


def _is_discarded(hider: Value) -> bool:
    """Whether each use masks the replacement, or would give the same for the true value."""
    same = downstream(hider, lambda own: own.op.caller == hider.op.caller or own.source is not None) | {hider}
    users = [
        user for own in same for user in own.users if user not in same and (hider.is_backward or not user.is_backward)
    ]
    return bool(users) and all(user.primitive in _SATURATING or _masks(user, same) for user in users)


def _masks(user: Value, given: set[Value]) -> bool:
    by_mask = any(own.origin.dtype == "bool" for own in user.inputs if own not in given)
    return by_mask and user.kind in (Kind.WHERE, Kind.MUL, Kind.MOVE)


def _divides_by_count(birth: Value | None) -> bool:
    """The mean of a group that has no members is missing data."""
    if birth is None or birth.kind != Kind.DIV or len(birth.inputs) < 2:
        return False

    def summed(value: Value) -> list[Value]:
        is_sum = value.kind in _COUNTING or "scatter" in value.primitive or "add" in value.primitive
        return value.inputs if value.op.is_float and is_sum else []

    leaves = [own for own in reachable(birth.inputs[1:], summed) if not summed(own)]
    return all(not own.op.is_float or own.is_constant or own.primitive in ("onehot", "bincount") for own in leaves)

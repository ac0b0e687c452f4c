"""Why data held a NaN or an Inf as it entered: what NumPy or pandas showed of it, or bytes of another dtype."""

import ast
import warnings
from contextlib import suppress

from opscope.analysis.catalog import Catalog
from opscope.analysis.dtypes import LIMITS
from opscope.analysis.why.causes.leads import Finding
from opscope.analysis.why.upstream import Tensor
from opscope.recording.phrases import bad_counts
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind, Precursor

_MOST_ERRORS = 2
_CLEANERS = ("where", "nan_to_num", "select")


def before_any_tensor(entrance: Tensor, has_nan: bool, examples: list[int] | None) -> list[Finding]:
    """The nearest first."""
    rows = list(
        {
            (row["stack"], row["text"], row["example"]): row for row in entrance.upstream.scene("precursors", "step")
        }.values()
    )
    columns = [row for row in rows if row["kind"] != Precursor.FLOAT_ERROR]
    errors = [
        row for row in rows if row["kind"] == Precursor.FLOAT_ERROR and not any(own["matched"] for own in columns)
    ]
    found = [_column(entrance, row) for row in columns]
    if own := [row for row in errors if row["example"] in (examples or ())]:
        for row in list({row["stack"]: row for row in own}.values())[::-1][:_MOST_ERRORS]:
            text = f'NumPy reported "{row["text"]}" here, while example {row["example"]} was being loaded.'
            found.append(
                Finding(
                    entrance,
                    text,
                    "Guard this line against that case, or leave such examples out.",
                    row["stack"],
                    is_data=True,
                )
            )
        return found
    able = [row for row in errors if row["example"] is None and ("invalid" in row["text"]) == has_nan]
    able = [row for row in able if not _is_cleaned(entrance.upstream.catalog, row["stack"])]
    for row in [row for row in able if row["step"] == able[-1]["step"]][::-1][:_MOST_ERRORS]:
        text = (
            f'NumPy reported "{row["text"]}" here at step {row["step"]}, before the data entered. opscope cannot '
            "follow an array, so the link is inferred."
        )
        found.append(Finding(entrance, text, None, row["stack"], is_data=True))
    return found


def _column(entrance: Tensor, row: Row) -> Finding:
    held = bad_counts(row["nan"], row["inf"], 0, " and ").replace("+Inf", "Inf")
    if row["kind"] == Precursor.ASSIGNED_COLUMN:
        text = f"This line assigned the column {row['text']!r}, with {held}"
    else:
        text = f"The column {row['text']!r} had {held} when it became an array here"
    link = (
        "The batch has that column's values"
        if row["matched"]
        else "No other column that was seen could give the batch its own"
    )
    remedy = (
        "Replace the column's infinities, which dropna and fillna leave."
        if row["inf"]
        else "Fill or drop the column's missing values."
    )
    return Finding(entrance, f"{text}. {link}.", remedy, row["stack"], is_data=True)


def _is_cleaned(catalog: Catalog, stack: int) -> bool:
    """Whether the expression is an argument of a call such as `np.where`, which is how programs discard its result."""
    if (key := catalog.row("stacks", stack)["user_frame"]) is None:
        return False
    frame = catalog.row("frames", key)
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        calls = (
            own for own in ast.walk(ast.parse("\n".join(catalog.lines(frame["file"])))) if isinstance(own, ast.Call)
        )
        return any(
            (call.lineno, call.col_offset) < (frame["line"], frame["col"] or 0) < (call.end_lineno, call.end_col_offset)
            for call in calls
            if getattr(call.func, "attr", None) in _CLEANERS
        )
    return False


def in_state(used: list[Tensor]) -> list[Finding]:
    """If what an op first used of it was no batch, but a constant of the model's."""
    named = (each for own in used for each in own.carried_from() if each.seq in own.upstream.model_state)
    return [
        Finding(own, f"It is in {state['name']}.", "Fix it where it is computed.", state["stack"], is_state=True)
        for own, state in ((own, own.upstream.states[own.seq]) for own in named)
    ][:1]


def other_bytes(entrance: Tensor) -> list[Finding]:
    """The ops that wrote its memory as integers, the widest write first."""
    writers = {own.root.seq: own.root for own in entrance.inputs}
    for own in list(writers.values()):
        while own.kind in (Kind.VIEW, Kind.INPUT) and own.inputs:
            writers |= {each.seq: each for each in own.inputs}
            own = own.inputs[0]
    found = [own for own in writers.values() if own.dtype not in LIMITS and own.kind not in (Kind.VIEW, Kind.INPUT)]
    return [
        Finding(
            own, f"{own.label} wrote this memory as {own.dtype}.", "Clear the memory before it is used as floats again."
        )
        for own in sorted(found, key=lambda own: -(own.size or 0))[:1]
    ]

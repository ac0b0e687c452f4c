"""Draws the tables of `lt`, `pf`, `ls`, `lp` and `sql`."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from opscope.analysis.inspection.results import Event, Feed, OpCost, SourceFile
from opscope.views import cells
from opscope.views.links import name_link, op_link, source_link, tensor_link
from opscope.views.text import plain, short_path, table

_WIDEST_CELL = 200


def draw_tensors(events: Sequence[Event], *, with_attempt: bool, with_rank: bool) -> Iterator[Text]:
    header = (">Rank", ">Step", "Tensor", "Type", "Health", "Range", "Values", "Source", "Library", "Op", ">Size")
    rows = [
        (
            str(event.attempt) if with_attempt else "",
            str(event.rank) if with_rank else "",
            str(event.step),
            tensor_link(event, style=cells.name_style(event.health)),
            *described(event),
            cells.place(event.called_frame.file, event.called_frame.line) if event.called_frame else "",
            op_link(event, event.op),
            cells.size(event.size),
            "" if event.time is None else f"{event.time / 1e6:.3f}",
        )
        for event in events
    ]
    return table((">Attempt", *header, ">t (ms)"), rows)


def draw_feeds(feeds: Sequence[Feed]) -> Iterator[Text]:
    rows = [(str(feed.step), feed.feed or "", tensor_link(feed), *described(feed)) for feed in feeds]
    return table((">Step", "Argument", "Tensor", "Type", "Health", "Range", "Values", "Source"), rows)


def described(event: Event) -> tuple[Text | str, ...]:
    """Five cells: type, health, range, whether it was kept, and source line."""
    kept = tensor_link(event, "kept", "blue") if event.kept else ""
    range_ = cells.span(event.min, event.max)
    return cells.kind(event), cells.health(event), range_, kept, cells.place(event.file, event.line)


def draw_files(files: Sequence[SourceFile]) -> Iterator[Text]:
    rows: list[tuple[Text | str, ...]] = [
        (
            source_link(short_path(file.file), file.file, file.first_line, "cyan" if file.owner == "user" else ""),
            (file.host or "") if len({file.host for file in files}) > 1 else "",
            plain(file.owner, "" if file.owner == "user" else "dim"),
            *(f"{count:,}" for count in (file.ops, file.tensors, file.dumps)),
            cells.mark(file.health),
        )
        for file in files
    ]
    return table(("File", "Host", "Owner", ">Ops", ">Tensors", ">Watched", "Health"), rows)


def draw_profile(costs: Sequence[OpCost], total: int, unit: str | None, step: int | None) -> Iterator[Text]:
    with_rank = len({cost.rank for cost in costs}) > 1
    rows: list[tuple[Text | str, ...]] = [
        (
            str(cost.rank) if with_rank else "",
            name_link(cost.name, step, cost.rank),
            cost.op,
            f"{cost.runs:,}",
            *(cells.duration(time, unit) for time in (cost.start, cost.time / cost.runs, cost.time)),
            f"{cost.time / (total or 1):.1%}",
            cells.place(cost.file, cost.line),
        )
        for cost in costs
    ]
    yield from table((">Rank", "Node", "Op", ">Runs", ">Start", ">Mean", ">Total", ">Share", "Source"), rows)
    yield plain(f"{cells.duration(total, unit)} in all the ops that match.", "dim")


def draw_rows(columns: Sequence[str], rows: Sequence[dict[str, Any]], *, whole: bool) -> Iterator[Text]:
    def cell(value: Any) -> Text:
        text = "NULL" if value is None else str(value)
        if not whole and len(text) > _WIDEST_CELL:
            return plain(text[:_WIDEST_CELL]) + Text(f"… ({len(text):,} characters; --all shows them)", "dim")
        return plain(text or " ", "dim" if value is None else "")

    header = [">" * all(isinstance(row[name], int | float | None) for row in rows) + name for name in columns]
    return table(header, [[cell(row[name]) for name in columns] for row in rows])

"""Draws one op for `ni`, and the trees of `li` and `lo`."""

import json
from collections.abc import Iterator, Sequence

from rich.text import Text

from opscope.analysis.inspection.results import Branch, OpDetail, StackFrame, StepRange, Tree
from opscope.recording.phrases import count
from opscope.views import cells
from opscope.views.links import name_link, op_link, source_link, tensor_link
from opscope.views.listings import described
from opscope.views.text import heading, plain, short_path, table
from opscope.views.values import not_kept

_UNHEADED = ("",) * 6
_MORE = "--limit N or --all shows more"


def draw_op(info: OpDetail) -> Iterator[Text]:
    yield plain(info.node, "bold")
    library = info.library_frame
    facts: dict[str, Text | str | None] = {
        "Op": info.op + (f" ({info.kernel})" if info.kernel not in (None, info.op) else ""),
        "Graph": info.graph,
        "Ran": (f"step {info.step}, {info.phase}, rank {info.rank}" if info.seq >= 0 else "no run is recorded")
        + (f", on {info.device}" if info.device else "")
        + (f", in {cells.duration(info.duration)}" if info.duration is not None else ""),
        "Module": info.module if info.module != info.graph else None,
        "Source": _frame_place(info.file, info.line, info.function) if info.file else None,
        "Library": _frame_place(library.file, library.line, library.function) if library else None,
        "Gradient of": name_link(info.forward, info.step, info.rank) if info.forward else None,
    }
    yield from table(("", ""), [(Text(label, "dim"), fact) for label, fact in facts.items() if fact], "  ")
    yield from _neighbours("Inputs", info.producers)
    yield from heading(f"Outputs ({len(info.outputs)})")
    rows = [(tensor_link(output, style=cells.name_style(output.health)), *described(output)) for output in info.outputs]
    yield from table(_UNHEADED, rows, "  ")
    yield from _neighbours("Recipients", info.recipients)


def draw_attributes(info: OpDetail) -> Iterator[Text]:
    yield from heading(f"Attributes ({len(info.attributes)})")
    rows = [(name, value if isinstance(value, str) else json.dumps(value)) for name, value in info.attributes.items()]
    yield from table(("", ""), rows, "  ")


def draw_dumps(info: OpDetail, history: Sequence[StepRange]) -> Iterator[Text]:
    if len(history) > 1:
        yield from heading("Range over steps")
        yield from (Text("  ") + line for line in cells.sparkline(history))
    yield from heading(f"Dumps ({info.dump_count:,})")
    rows = [(f"step {dump.step}", tensor_link(dump), *described(dump)[:3]) for dump in info.dumps]
    yield from table(_UNHEADED[:5], rows, "  ")
    if info.dump_count > len(info.dumps):
        yield Text(f"  … {info.dump_count - len(info.dumps):,} more; {_MORE}.", "dim")
    if info.outputs and not info.dumps:
        yield Text("  ") + not_kept(info.watch)


def draw_traceback(info: OpDetail) -> Iterator[Text]:
    yield from heading(f"Traceback of {'its forward op' if info.forward else 'its creation'} (innermost last)")
    yield from _frames(info.traceback) if info.traceback else [Text("  No stack was recorded for it.", "dim")]
    if info.run_traceback:
        yield from heading("It ran from")
        yield from _frames(info.run_traceback)


def draw_tree(tree: Tree, label: str, depth: int, *, op_types: bool) -> Iterator[Text]:
    root = tree.root
    title = Text(f"{'Inputs to' if tree.direction == 'inputs' else 'Recipients of'} ")
    when = f" at step {root.step}" * (root.seq >= 0)
    yield Text.assemble(title, op_link(root, label, "bold"), when, ":" if tree.branches else ": none")
    rows = []
    for branch, guide in zip(tree.branches, _guides(tree.branches), strict=True):
        name, *rest = _branch(branch, root.step, op_types=op_types)
        rows.append((Text.assemble((guide, "dim"), name), *rest))
    yield from table(("",) * 7, rows)
    if tree.cut:
        yield Text(f"… only the nearest {count(len(rows), 'row')}; {_MORE}.", "dim")
    elif tree.deeper and depth > 1:
        yield Text(f"… stopped at depth {depth}; -d N goes deeper.", "dim")
    if tree.searched_through_step is not None:
        yield Text(f"Below the first level, uses after step {tree.searched_through_step} were not looked for.", "dim")


def _neighbours(title: str, tree: Tree) -> Iterator[Text]:
    yield from heading(f"{title} ({'the first ' * tree.cut}{len(tree.branches)})")
    yield from table(("",) * 7, [_branch(branch, tree.root.step, op_types=False) for branch in tree.branches], "  ")
    if tree.cut:
        yield Text(f"  … {_MORE}.", "dim")


def _branch(branch: Branch, step: int, *, op_types: bool) -> tuple[Text | str, ...]:
    name = Text.assemble(("(control) " * branch.control + "(inferred) " * branch.inferred, "magenta"))
    if (event := branch.event) is None:
        return name.append(f"(event {branch.seq}, no longer in the recording)", "dim"), *_UNHEADED
    if op_types:
        name.append_text(plain(f"[{event.op}] ", "blue"))
    name.append_text(op_link(event, style=cells.name_style(event.health)))
    notes = [f"step {event.step}"] * (event.step != step and event.seq >= 0) + ["shown elsewhere"] * branch.repeated
    return name, *described(event), Text(", ".join(notes), "dim")


def _guides(branches: Sequence[Branch]) -> list[str]:
    """Drawn from the bottom up, where it is known whether a later row continues each level."""
    guides, continued = [], set[int]()
    for branch in reversed(branches):
        trunk = "".join("│ " if level in continued else "  " for level in range(1, branch.depth))
        guides.append(trunk + ("├─" if branch.depth in continued else "└─") + " ")
        continued = {level for level in continued if level < branch.depth} | {branch.depth}
    return guides[::-1]


def _frame_place(file: str, line: int | None, function: str | None, style: str = "cyan") -> Text:
    return Text.assemble(
        source_link(f"{short_path(file)}:{line}", file, line, style), plain(f" in {function}" if function else "")
    )


def _frames(frames: Sequence[StackFrame]) -> Iterator[Text]:
    for frame in frames:
        is_users = frame.owner == "user"
        line = Text("  ") + _frame_place(frame.file, frame.line, frame.function, "cyan" if is_users else "")
        line.style = "" if is_users else "dim"
        yield line
        if text := frame.text:
            start, end = (0, 0) if frame.start is None or not is_users else (frame.start, frame.end or 0)
            pieces = (
                plain(text[:start].lstrip()),
                plain(text[start:end], "bold"),
                plain(text[end:] if end else text.lstrip()),
            )
            yield Text.assemble("      ", *pieces, style=line.style)

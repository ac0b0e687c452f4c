"""What the panes beside the page show: the tensors of a step, and the selected op's detail and source."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from rich.text import Text

from opscope.analysis.inspection.results import AnnotatedSource, Event, OpDetail, StepRange
from opscope.analysis.inspection.selection import Selection
from opscope.analysis.results import Why
from opscope.recording.errors import OpscopeError
from opscope.views import cells
from opscope.views.links import linked, op_link, tensor_link
from opscope.views.listings import described
from opscope.views.source import highlighted
from opscope.views.text import heading, plain, table

_BLOCK = 256
_NAME_WIDTH = 27
_FILE_AND_LINE = re.compile(r"([^\s,(]+\.py|<[^\s<>]+>):(\d+)")


class TensorRows(Sequence[Text]):
    """One line for each tensor, loaded a block at a time as they scroll into view."""

    WIDTH = 110

    def __init__(self, tensors: Selection, *, with_steps: bool) -> None:
        self.tensors, self._with_steps = tensors, with_steps
        self._blocks: dict[int, list[Event]] = {}

    def __len__(self) -> int:
        return len(self.tensors)

    @overload
    def __getitem__(self, row: int) -> Text: ...
    @overload
    def __getitem__(self, row: slice) -> list[Text]: ...
    def __getitem__(self, row: int | slice) -> Text | list[Text]:
        if isinstance(row, slice):
            return [self[at] for at in range(len(self))[row]]
        if (event := self.event(range(len(self))[row])) is None:
            return Text("(no longer in the recording)", "dim")
        word, style = cells.MARKS[event.health]
        name = tensor_link(event, style=cells.name_style(event.health))
        return Text.assemble(
            (f"{word:>3} ", style),
            (f"{event.step:>4} " if self._with_steps else "", "dim"),
            name,
            ("*" if event.kept else " ", "blue"),
            " " * (_NAME_WIDTH - name.cell_len),
            plain(f" {cells.span(event.min, event.max):<22} {cells.kind(event)}", "dim"),
        )

    def event(self, row: int) -> Event | None:
        block, at = divmod(row, _BLOCK)
        if block not in self._blocks:
            try:
                self._blocks[block] = self.tensors[block * _BLOCK : (block + 1) * _BLOCK]
            except OpscopeError:  # the folder was removed under us
                self._blocks[block] = []
        return self._blocks[block][at] if at < len(self._blocks[block]) else None


def draw_detail(info: OpDetail, history: Sequence[StepRange]) -> Iterator[Text]:
    """The most telling lines come first, since a small terminal shows only five."""
    yield op_link(info, style="bold")
    values = [tensor_link(info, "print", "blue")] if info.kept else []
    yield Text("  ").join([plain(cells.kind(info)), cells.health(info), *values])
    if range_ := cells.span(info.min, info.max):
        yield Text.assemble(("range ", "dim"), range_)
    if len(history) > 1:
        yield from cells.sparkline(history)
    where = plain(f"{info.phase}{f' of {info.module}' if info.module else ''}, step {info.step} ")
    yield Text.assemble(where, cells.place(info.file, info.line))
    if info.attributes:
        yield plain(", ".join(f"{name}={value}" for name, value in info.attributes.items()), "dim")
    for label, tree in (("from", info.producers), ("to", info.recipients)):
        for at, event in enumerate(branch.event for branch in tree.branches if branch.event):
            name = op_link(event, style=cells.name_style(event.health))
            yield Text.assemble(
                (f"{'' if at else label:>4} ", "dim"), name, (f"  {cells.span(event.min, event.max)}", "dim")
            )
        if tree.cut:
            yield Text("     …", "dim")


def draw_context(source: AnnotatedSource) -> list[Text]:
    """One row for each line. The number of a line that made ops leads to them."""
    width = len(str(source.lines[-1].line)) if source.lines else 0
    rows = []
    for line, text in zip(source.lines, highlighted([line.text for line in source.lines]), strict=True):
        number = Text(f"{line.line:>{width}}", "cyan" if line.omitted else "dim")
        word, style = cells.MARKS[line.health]
        link = linked(number, "ps", path=source.file, line_begin=line.line)
        rows.append(Text.assemble(link, (f" {word:>3}", style), (" │ ", "dim"), text))
    return rows


def linked_answer(answer: Why, lines: Iterable[Text], path: Sequence[Event]) -> Iterator[Text]:
    """The answer of `why` with each `file:line` as a link, and then the tensors on its path."""
    known = [(excerpt.frame.file, excerpt.frame.line) for excerpt in answer.source]
    known += [(site.file, site.line) for site in (*answer.causes, *answer.path, *answer.other_sources) if site.file]
    for line in lines:
        for match in _FILE_AND_LINE.finditer(line.plain) if "│" not in line.plain else ():
            name, number = match[1], int(match[2])
            file = next((file for file, at in known if file.endswith(name) and at == number), name)
            linked(line, "ps", *match.span(), path=file, line_begin=number).stylize("cyan", *match.span())
        yield line
    if path:
        yield from heading("On the path")
        rows = [(op_link(event, style=cells.name_style(event.health)), *described(event)) for event in path]
        yield from table(("",) * 6, rows, "  ")


KEYS = [
    ("tab, shift+tab", "complete a word, or move between panes; escape returns to the prompt"),
    ("arrows, enter", "move over lines and links, and follow one; or click it"),
    ("alt+left, alt+right", "back and forward; in a pane, backspace also goes back"),
    ("/REGEX, F3", "search the pane that you were last in, and find the next"),
    ("[ and ]", "in a pane, list the previous or the next step"),
    ("F2", "let the pane fill the screen, or restore it"),
    ("F4", "list only the tensors with a NaN or Inf, from every step; * marks a kept tensor"),
    ("ctrl+q", "leave; a paused program goes on to its end"),
]


def draw_keys() -> Iterator[Text]:
    yield from heading("Keys")
    yield from table(("", ""), KEYS)

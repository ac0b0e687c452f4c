"""Draws a source file, with what each line made."""

from collections.abc import Iterator, Sequence

from rich.syntax import Syntax
from rich.text import Text

from opscope.analysis.inspection.results import AnnotatedSource, SourceLine
from opscope.recording.phrases import count
from opscope.recording.printable import printable
from opscope.views import cells
from opscope.views.links import linked, name_link
from opscope.views.text import plain

_BAR_WIDTH = 8


def highlighted(lines: Sequence[str]) -> list[Text]:
    safe = [printable(line.expandtabs(4)) for line in lines]
    syntax = Syntax("", "python", theme="ansi_dark")
    coloured = list(syntax.highlight("\n".join(safe) + "\n").split("\n", allow_blank=True))
    return [Text(text.plain, spans=text.spans) for text in coloured[: len(safe)]]


class SourceDrawing:
    """`rows` gives the position in `lines` of each source line that was drawn."""

    def __init__(
        self,
        source: AnnotatedSource,
        shown: Sequence[SourceLine],
        width: int,
        options: dict[str, object],
        *,
        step: int | None,
        rank: int | None,
    ) -> None:
        self._source, self._width, self._step, self._rank = source, width, step, rank
        self._tensors, self._has_costs = bool(options["tensors"]), options["cost_type"] is not None
        self._unit = str(options["time_unit"]) if options["time_unit"] else None
        self._slowest = max((line.time or 0 for line in source.lines), default=0)
        self._time_width = max((len(cells.duration(line.time, self._unit)) for line in shown), default=0)
        self._number_width = len(str(shown[-1].line)) if shown else 1
        self.rows: dict[int, int] = {}
        self.lines = list(self._title())
        # Colouring starts at the top, since a line may begin inside a string.
        above = [line for line in source.lines if shown and line.line <= shown[-1].line]
        texts = highlighted([line.text for line in above])
        for line, text in zip(shown, texts[len(texts) - len(shown) :], strict=True):
            self.rows[line.line] = len(self.lines)
            self.lines += self._line(line, text)

    def _title(self) -> Iterator[Text]:
        steps = "all steps" if self._step is None else f"step {self._step}"
        yield Text.assemble(plain(self._source.file, "bold"), (f"  {steps}", "dim"))
        if not self._source.has_text:
            yield Text("The text of this file was not saved, or could not be read when the program ran.", "yellow")
        if self._has_costs and not self._slowest:
            yield Text("No time was measured for the ops of this file.", "yellow")

    def _line(self, line: SourceLine, text: Text) -> Iterator[Text]:
        gutter = Text.assemble((f"{line.line:>{self._number_width}} ", "" if line.ops else "dim"))
        if self._has_costs:
            bar = cells.bar((line.time or 0) / (self._slowest or 1), _BAR_WIDTH)
            gutter.append(f"{cells.duration(line.time, self._unit):>{self._time_width}} ")
            gutter.append(f"{bar:<{_BAR_WIDTH}} ", "yellow")
        word, style = cells.MARKS[line.health]
        yield Text.assemble(gutter, (f"{word:>3}", style), (" │ ", "dim"), text)
        if not (line.ops or line.omitted):
            return
        indent = " " * min(len(text) - len(text.plain.lstrip()), 16)
        margin = Text.assemble(" " * (len(gutter) + 3), (" │ ", "dim"), indent)
        row = margin + Text("↳", "dim")
        for piece in self._pieces(line):
            if row.cell_len + piece.cell_len + 2 > self._width and row.cell_len > margin.cell_len + 1:
                yield row
                row = margin + " "
            row.append(" " if row.cell_len == margin.cell_len + 1 else "  ").append_text(piece)
        yield row

    def _pieces(self, line: SourceLine) -> Iterator[Text]:
        if range_ := cells.span(line.min, line.max):
            yield Text(f"[{range_}]", "dim")
        for name in line.ops:
            health = line.non_finite.get(name)
            shown = name if self._tensors else name.removesuffix(":0")
            link = name_link(shown, self._step, self._rank, cells.name_style(health) or "dim", as_tensor=self._tensors)
            yield Text.assemble(link, (f" ({cells.MARKS[health][0]})" if health else "", cells.name_style(health)))
        if line.omitted:
            most = len(line.ops) + line.omitted
            more = Text(f"… {count(line.omitted, 'more tensor' if self._tensors else 'more op')} (-m {most})", "dim")
            scope = {"step": self._step, "rank": self._rank, "tensors": self._tensors}
            yield linked(more, "ps", path=self._source.file, line_begin=line.line, max_elements_per_line=most, **scope)

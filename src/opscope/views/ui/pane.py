"""A scrolling pane of lines, with a cursor that moves over their links."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from re import Pattern
from typing import ClassVar

from rich.console import Console
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from opscope.views.command_table import Request
from opscope.views.links import Link, links_in

_CURSOR_ROW = "on #2a303c"
_SIDEWAYS = 12


class Pane(ScrollView, can_focus=True):
    """Only the lines in view are drawn, so `lines` may be long and lazy."""

    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("pageup", "turn(-1)"),
        Binding("pagedown", "turn(1)"),
        Binding("home", "jump(0)"),
        Binding("end", "jump(-1)"),
        Binding("left", "sideways(-1)"),
        Binding("right", "sideways(1)"),
        Binding("enter", "follow"),
    ]

    @dataclass
    class Followed(Message):
        request: Request

    @dataclass
    class Moved(Message):
        pane: "Pane"
        row: int

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self.lines: Sequence[Text] = []
        self.row = 0
        self.sought: Pattern[str] | None = None
        self._prose: Sequence[Text] | None = None
        self._link = 0
        self._marks_row = False
        self._hovered: tuple[int, int] | None = None

    def show(
        self,
        title: Text,
        lines: Sequence[Text],
        row: int | None = None,
        *,
        wraps: bool = False,
        width: int | None = None,
    ) -> None:
        """`row` is marked and brought into view. Give `width` if it would be costly to measure every line."""
        self.border_title = Text.assemble(" ", title, " ")
        self._prose, self.lines = lines if wraps else None, lines
        self._marks_row, self.row, self._link, self._hovered = row is not None, row or 0, 0, None
        self._lay_out(width)
        self._centre()

    def place_cursor(self, row: int) -> None:
        self.row, self._link = max(min(row, len(self.lines) - 1), 0), 0
        top, height = self.scroll_offset.y, self.scrollable_content_region.height
        self._go(x=0, y=min(max(top, self.row - height + 1), self.row))
        self.refresh()

    def search(self, pattern: Pattern[str]) -> bool:
        """Go to the next line that matches, wrapping round at the end."""
        start = self.row + (pattern == self.sought)
        self.sought = pattern
        for row in (at % len(self.lines) for at in range(start, start + len(self.lines))):
            if match := pattern.search(self.lines[row].plain):
                self.row, self._marks_row = row, True
                self._link = next((at for at, link in enumerate(self._links(row)) if link.end > match.start()), 0)
                self._centre()
                self._reveal(*match.span())
                self.post_message(self.Moved(self, row))
                return True
        self.refresh()
        return False

    def render_line(self, y: int) -> Strip:
        left, top = self.scroll_offset
        row, width = top + y, self.scrollable_content_region.width
        if row >= len(self.lines):
            return Strip.blank(width, self.rich_style)
        text, links = self.lines[row].copy(), self._links(row)
        text.pad_right(max(left + width - text.cell_len, 0))
        if row == self.row and (self.has_focus or self._marks_row):
            text.stylize_before(_CURSOR_ROW)
        for at, link in enumerate(links):
            if self.has_focus and (row, at) == (self.row, self._link):
                text.stylize("reverse not dim", link.start, link.end)
            elif (row, at) == self._hovered:
                text.stylize("underline not dim", link.start, link.end)
        for match in self.sought.finditer(self.lines[row].plain) if self.sought else ():
            text.stylize("black on yellow underline not dim", *match.span())
        text.stylize_before(text.style)
        return Strip(text.render(self.app.console)).apply_style(self.rich_style).crop(left, left + width)

    def action_move(self, rows: int) -> None:
        self.place_cursor(self.row + rows)
        self.post_message(self.Moved(self, self.row))

    def action_turn(self, pages: int) -> None:
        rows = pages * max(self.scrollable_content_region.height - 1, 1)
        self._go(y=self.scroll_offset.y + rows)
        self.action_move(rows)

    def action_jump(self, row: int) -> None:
        self.action_move(row % max(len(self.lines), 1) - self.row)

    def action_sideways(self, direction: int) -> None:
        """To the next link on the line, and past the last one the pane scrolls."""
        links = self._links(self.row)
        if 0 <= self._link + direction < len(links):
            self._link += direction
            self._reveal(links[self._link].start, links[self._link].end)
        else:
            self._go(x=self.scroll_offset.x + direction * _SIDEWAYS)
        self.refresh()

    def action_follow(self) -> None:
        for link in self._links(self.row)[self._link : self._link + 1]:
            self.post_message(self.Followed(link.request))

    def on_click(self, event: events.Click) -> None:
        if (spot := self._under(event)) is None:
            return
        self.row, self._link = spot[0], max(spot[1], 0)
        self.refresh()
        self.action_follow() if spot[1] >= 0 else self.post_message(self.Moved(self, self.row))

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if (spot := self._under(event)) != self._hovered:
            self._hovered = spot
            self.refresh()

    def on_leave(self) -> None:
        self._hovered = None
        self.refresh()

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def on_resize(self) -> None:
        if self._prose is not None:
            self._lay_out(None)
        if self._marks_row:
            self._centre()

    def _lay_out(self, width: int | None) -> None:
        if self._prose is not None:
            room = max(self.content_size.width - 1, 20)
            self.lines = [piece for line in self._prose for piece in _wrapped(line, room, self.app.console)]
        self.virtual_size = Size(width or max((line.cell_len for line in self.lines), default=0), len(self.lines))
        self.refresh()

    def _go(self, x: int | None = None, y: int | None = None) -> None:
        # Forced, since just after `show` Textual does not yet know that there is more than fits.
        self.scroll_to(x, y, animate=False, immediate=True, force=True)

    def _centre(self) -> None:
        above = (self.scrollable_content_region.height + 1) // 3
        self._go(x=0, y=max(self.row - above, 0))
        self.refresh()

    def _reveal(self, start: int, end: int) -> None:
        line = self.lines[self.row]
        left, right = line[:start].cell_len, line[:end].cell_len - self.scrollable_content_region.width
        self._go(x=min(max(self.scroll_offset.x, right), left))

    def _links(self, row: int) -> list[Link]:
        return list(links_in(self.lines[row])) if row < len(self.lines) else []

    def _under(self, event: events.MouseEvent) -> tuple[int, int] | None:
        """The row under the pointer, and which of its links, or -1."""
        offset = event.get_content_offset(self)
        if offset is None or (row := offset.y + self.scroll_offset.y) >= len(self.lines):
            return None
        line, x = self.lines[row], offset.x + self.scroll_offset.x
        spans = ((line[: link.start].cell_len, line[: link.end].cell_len) for link in self._links(row))
        return row, next((at for at, (start, end) in enumerate(spans) if start <= x < end), -1)


def _wrapped(line: Text, width: int, console: Console) -> Iterator[Text]:
    """With a hanging indent. A line of quoted source stays whole, so that its underline stays under it."""
    if line.cell_len <= width or "│" in line.plain:
        yield line
        return
    indent = min(len(line) - len(line.plain.lstrip()), width // 2)
    for piece in line[indent:].wrap(console, width - indent):
        piece.rstrip()
        yield Text(" " * indent) + piece

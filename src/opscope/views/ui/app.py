"""The application: a page that commands and links fill, and panes that follow the selected op."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from rich.terminal_theme import TerminalTheme
from rich.text import Text
from textual import events, work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.widgets import Static

from opscope.analysis.api import Recording
from opscope.analysis.inspection.results import Event
from opscope.recording.errors import OpscopeError, surprises
from opscope.recording.records import Site
from opscope.views.command_table import Request, request
from opscope.views.pause import Pause, leave
from opscope.views.prompt_line import parse_line
from opscope.views.settings import settings
from opscope.views.text import plain
from opscope.views.ui.content import Content, Sheet
from opscope.views.ui.pane import Pane
from opscope.views.ui.panels import TensorRows
from opscope.views.ui.prompt import Prompt

Result = TypeVar("Result")

_FOLLOW_SECONDS = 1.0
_MOST_VISITS = 100
_HINTS = "tab panes · enter open · alt+←→ back · [ ] step · F1 help · F2 zoom · ^q quit"
_COLOURS = [
    *((40, 44, 52), (240, 98, 107), (152, 195, 121), (229, 192, 123)),
    *((97, 175, 239), (198, 120, 221), (86, 182, 194), (220, 223, 228)),
]


@dataclass
class _Visit:
    request: Request
    sheet: Sheet
    row: int | None


class Inspector(App[None], inherit_bindings=False):
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = "Prompt"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+q,ctrl+d", "quit"),
        Binding("ctrl+c", "cancel", priority=True),
        Binding("escape", "to_prompt"),
        Binding("alt+left,ctrl+b", "travel(-1)", priority=True),
        Binding("backspace", "travel(-1)"),
        Binding("alt+right,ctrl+f", "travel(1)", priority=True),
        Binding("left_square_bracket", "step(-1)"),
        Binding("right_square_bracket", "step(1)"),
        Binding("pageup", "turn(-1)"),
        Binding("pagedown", "turn(1)"),
        Binding("f1", "help"),
        Binding("f2", "zoom"),
        Binding("f3", "search('')"),
        Binding("f4", "toggle_non_finite"),
    ]

    def __init__(self, recording: Recording, pause: Pause | None = None) -> None:
        super().__init__()
        self.ansi_theme_dark = TerminalTheme((18, 18, 18), _COLOURS[-1], _COLOURS, [(127, 132, 142), *_COLOURS[1:]])
        self.page, self.source, self.tensors, self.detail = map(Pane, ("page", "source", "tensors", "detail"))
        self.prompt, self.top_line, self.status = Prompt(), Static(id="header"), Static(id="status")
        self.selected: Event | None = None
        self.has_answered = False
        self._content, self._pause = Content(recording, pause), pause
        # One thread, so that the screen never waits for a query, and answers come in the order of their questions.
        self._reading = ThreadPoolExecutor(1)
        self._visits: list[_Visit] = []
        self._at = -1
        self._last_pane = self.page
        self._listed: tuple[int | None, int | None] | None = None
        self._only_non_finite = False
        self._is_following = False

    def compose(self) -> ComposeResult:
        yield self.top_line
        yield Container(
            Vertical(self.page, self.source, id="reading"), Container(self.tensors, self.detail, id="side"), id="panes"
        )
        yield Horizontal(Static("opscope>"), self.prompt, id="entry")
        yield self.status

    def on_mount(self) -> None:
        self._say("Reading…", "dim")
        self._begin()

    def on_unmount(self) -> None:
        self._reading.shutdown(wait=False, cancel_futures=True)

    def on_input_submitted(self) -> None:
        line = self.prompt.take()
        try:
            if line.startswith("/"):
                self.action_search(line[1:])
            elif (asked := parse_line(line)) is not None and asked.command.prompt_only:
                leave(asked, self._pause)
                self.has_answered = True
                self.exit()
            elif asked is not None:
                self._go_to(asked, line.strip())
        except OpscopeError as error:
            self._say(str(error))

    def on_prompt_offered(self, message: Prompt.Offered) -> None:
        self._say("  ".join(message.candidates) if len(message.candidates) > 1 else None, "")

    def on_pane_followed(self, message: Pane.Followed) -> None:
        self._go_to(message.request)

    def on_pane_moved(self, message: Pane.Moved) -> None:
        if isinstance(rows := message.pane.lines, TensorRows) and rows and (event := rows.event(message.row)):
            self.selected = event
            self._preview(event)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(event.widget, Pane):
            self._last_pane = event.widget

    def on_key(self, event: events.Key) -> None:
        """Typing in a pane goes to the prompt."""
        if event.is_printable and event.character not in ("[", "]") and self.focused is not self.prompt:
            self.action_to_prompt()
            self.prompt.insert_text_at_cursor(event.character or "")

    def action_to_prompt(self) -> None:
        self.screen.minimize()
        self.set_focus(self.prompt)

    def action_cancel(self) -> None:
        self.prompt.value = ""
        self._say("Type exit, or press ctrl+q, to leave.", "")

    def action_help(self) -> None:
        self._go_to(request("help"))

    def action_turn(self, pages: int) -> None:
        self.page.action_turn(pages)

    def action_zoom(self) -> None:
        if self.screen.maximized:
            self.screen.minimize()
        else:
            self.set_focus(pane := self.focused if isinstance(self.focused, Pane) else self.page)
            self.screen.maximize(pane, container=False)

    def action_search(self, text: str) -> None:
        pane = self._last_pane
        try:
            pattern = re.compile(text, re.IGNORECASE if text.islower() else 0) if text else pane.sought
        except re.error:
            pattern = re.compile(re.escape(text))
        if pattern is not None and pane.search(pattern):
            self.set_focus(pane)
            self._say("F3 finds the next.", "dim")
        else:
            self._say(f"{pattern.pattern} is not in the {pane.id} pane" if pattern else "type /text to search")

    @work
    async def action_travel(self, direction: int) -> None:
        if 0 <= self._at + direction < len(self._visits):
            self._remember_row()
            self._at += direction
            await self._show_visit()

    @work
    async def action_step(self, direction: int) -> None:
        if (step := self._listed and self._listed[0]) is None or not 0 <= step + direction < self._content.steps:
            return
        chosen = self.selected
        if chosen and (same := await self._read(lambda: self._content.at_step(chosen, step + direction))):
            await self._select(same)
        else:
            await self._list(step + direction, self._listed and self._listed[1])

    @work
    async def action_toggle_non_finite(self) -> None:
        self._only_non_finite = not self._only_non_finite
        await self._list_selected()

    @work
    async def _begin(self) -> None:
        await self._visit(request("why"), None)
        if self._pause is not None and (first := await self._read(self._content.paused_at)):
            await self._visit(first, None)
        if self.selected is None:
            await self._select(await self._read(self._content.last_tensor))
        await self._take_stock()
        self.set_interval(_FOLLOW_SECONDS, self._tick)

    def _tick(self) -> None:
        if self._content.is_live and not self._is_following:
            self._is_following = True
            self._follow()

    @work
    async def _follow(self) -> None:
        """Take in what a running program wrote. A list at the newest step stays at the newest."""
        was_at_end = self._listed is None or (self._listed[0] or 0) >= self._content.steps - 2
        if await self._read(self._content.update):
            await self._take_stock()
            visit = self._visits[self._at] if self._visits else None
            if visit and visit.request.command.name in ("why", "ri") and visit.request.redirect is None:
                sheet = await self._read(lambda: self._content.sheet(visit.request, None, self.page.size.width))
                if sheet and sheet.lines != visit.sheet.lines:
                    visit.sheet = sheet
                    await self._show_visit()
            is_reading_an_op = self.focused is self.tensors or (visit and visit.sheet.subject)
            if was_at_end and not is_reading_an_op:
                await self._select(await self._read(lambda: self._content.newest(self.selected)), relist=True)
        self._is_following = False

    async def _take_stock(self) -> None:
        if header := await self._read(self._content.header):
            self.top_line.update(header)
        self.prompt.vocabulary = await self._read(self._content.vocabulary) or self.prompt.vocabulary

    @work(group="page")
    async def _go_to(self, asked: Request, title: str | None = None) -> None:
        self._say("Reading…", "dim")
        await self._visit(asked, title)

    async def _visit(self, asked: Request, title: str | None) -> None:
        if sheet := await self._read(lambda: self._content.sheet(asked, title, self.page.size.width - 2)):
            self._say(None)
            self._remember_row()
            self._visits = [*self._visits[: self._at + 1][-_MOST_VISITS:], _Visit(asked, sheet, sheet.row)]
            self._at, self._last_pane, self.page.sought = len(self._visits) - 1, self.page, None
            if self.screen.maximized not in (None, self.page):
                self.screen.minimize()
            await self._show_visit()

    def _remember_row(self) -> None:
        if self._visits and self.page.row:
            self._visits[self._at].row = self.page.row

    async def _show_visit(self) -> None:
        visit = self._visits[self._at]
        sheet, is_long = visit.sheet, visit.request.command.name != "why" and len(visit.sheet.lines) > 8
        if is_long and self.focused is self.source:
            self.set_focus(self.page)
        self.query_one("#panes").set_class(is_long, "long")
        arrows = "◂ " * (self._at > 0), " ▸" * (self._at < len(self._visits) - 1)
        self.page.show(plain(sheet.title.join(arrows)), sheet.lines, visit.row, wraps=sheet.is_prose)
        await self._select(sheet.subject)

    @work(exclusive=True, group="preview")
    async def _preview(self, event: Event) -> None:
        """Exclusive, so that holding an arrow key down reads only the row where it stops."""
        await self._describe(event)

    async def _select(self, site: Site | None, *, relist: bool = False) -> None:
        if site is not None and await self._describe(site):
            await self._list_selected(relist=relist)

    async def _describe(self, site: Site) -> bool:
        if (detail := await self._read(lambda: self._content.detail(site, self.detail.size.width - 2))) is None:
            return False
        self.selected = event = detail.event
        self.detail.show(Text("Op"), detail.lines)
        if context := await self._read(lambda: self._content.context(event)):
            self.source.show(plain(context.title), context.lines, context.row)
        return True

    async def _list_selected(self, *, relist: bool = False) -> None:
        if relist:
            self._listed = None
        if self.selected is not None:
            await self._list(None if self._only_non_finite else self.selected.step, self.selected.rank)

    async def _list(self, step: int | None, rank: int | None) -> None:
        known = self.tensors.lines if self._listed == (step, rank) else None
        if sheet := await self._read(lambda: self._content.tensor_list(step, rank, self.selected, known)):
            self._listed = step, rank
            if sheet.lines is not known or sheet.row != self.tensors.row:
                self.tensors.show(plain(sheet.title), sheet.lines, sheet.row, width=TensorRows.WIDTH)

    async def _read(self, question: Callable[[], Result]) -> Result | None:
        """None if it failed, and then the status line says why."""
        try:
            with surprises("the recording"):
                return await asyncio.get_running_loop().run_in_executor(self._reading, question)
        except OpscopeError as error:
            self._say(str(error))
            return None

    def _say(self, text: str | None, style: str = "bold red") -> None:
        hints = (
            _HINTS
            if self._pause is None
            else "run [-t N] [-f FILTER] goes on · pdb enters the frame · exit ends it · F1 help"
        )
        self.status.update(Text(hints, "dim") if text is None else plain(text, style))


def run_app(recording: Recording, pause: Pause | None) -> int:
    app = Inspector(recording, pause)
    app.run(mouse=bool(settings()["mouse_mode"]))
    if pause is not None and not app.has_answered:
        pause.answer(None)
    return app.return_code or 0

"""The line at which commands are typed, with history and completion."""

import os
from dataclasses import dataclass
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Input

from opscope.views.ui.completion import Vocabulary, completions


class Prompt(Input):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "recall(-1)"),
        Binding("down", "recall(1)"),
        Binding("tab", "complete"),
        Binding("ctrl+d", "delete_or_leave"),
    ]

    @dataclass
    class Offered(Message):
        candidates: list[str]

    def __init__(self) -> None:
        super().__init__(placeholder="a command, such as lt or help; /text searches", select_on_focus=False)
        self.cursor_blink = False
        self.vocabulary = Vocabulary()
        self._history: list[str] = []
        self._recalled = 0
        self._draft = ""
        self._cycle: list[str] = []

    def take(self) -> str:
        """Empty the prompt into the history."""
        line, self.value = self.value, ""
        if line.strip() and self._history[-1:] != [line]:
            self._history.append(line)
        self._recalled = len(self._history)
        return line

    def action_recall(self, direction: int) -> None:
        if self._recalled == len(self._history):
            self._draft = self.value
        self._recalled = min(max(self._recalled + direction, 0), len(self._history))
        self._set([*self._history, self._draft][self._recalled])

    def action_complete(self) -> None:
        """First as far as the candidates agree, then through each in turn. An empty prompt passes the focus on."""
        if not self.value:
            self.screen.focus_next()
            return
        typed, rest = self.value[: self.cursor_position], self.value[self.cursor_position :]
        if typed in self._cycle:
            self._set(self._cycle[(self._cycle.index(typed) + 1) % len(self._cycle)], rest)
            return
        start, candidates = completions(typed, self.vocabulary)
        lines = [typed[:start] + candidate for candidate in candidates]
        agreed = os.path.commonprefix(lines)  # noqa: RUF071, as these are not paths
        self._cycle = []
        if len(agreed) > len(typed) and typed[start:] in agreed[start:]:
            self._set(agreed, rest)
        elif lines:
            self._cycle = lines if len(lines) > 1 else []
            self._set(lines[0], rest)
        self.post_message(self.Offered(candidates))

    async def action_delete_or_leave(self) -> None:
        self.action_delete_right() if self.value else await self.app.action_quit()

    def _set(self, before_cursor: str, rest: str = "") -> None:
        self.value = before_cursor + rest
        self.cursor_position = len(before_cursor)

"""Asks the recording for what each part of the screen shows. It runs off the UI's thread, and touches no widget."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from opscope.analysis.api import Recording
from opscope.analysis.inspection.results import Event
from opscope.recording.errors import OpscopeError
from opscope.recording.filters import HAS_INF_OR_NAN, filter_names
from opscope.recording.phrases import count, file_name
from opscope.recording.records import Site
from opscope.views.command_table import Request
from opscope.views.commands import Commands
from opscope.views.links import op_request
from opscope.views.page import text_of
from opscope.views.pause import Pause
from opscope.views.prose import VERDICT_STYLES
from opscope.views.text import plain, short_path
from opscope.views.ui import panels
from opscope.views.ui.completion import Vocabulary

_NEIGHBOURS = 6
_MOST_PATH_ROWS = 40


class Sheet(NamedTuple):
    title: str
    lines: Sequence[Text]
    row: int | None = None
    subject: Site | None = None
    is_prose: bool = False


class Detail(NamedTuple):
    event: Event
    lines: list[Text]


class Content:
    def __init__(self, recording: Recording, pause: Pause | None) -> None:
        self._recording, self._pause = recording, pause
        self._info = recording.run_info()
        self._vocabulary = Vocabulary()
        self._contexts: dict[tuple[str, int, int], tuple[list[int], list[Text]]] = {}

    @property
    def steps(self) -> int:
        return self._info.steps

    @property
    def is_live(self) -> bool:
        return not self._info.complete or self._info.ending is None  # a dump does not say that it has ended

    def update(self) -> bool:
        if changed := self._recording.update():
            self._info = self._recording.run_info()
            self._contexts.clear()
        return changed

    def header(self) -> Text:
        if self._pause is not None:
            return Text.assemble((" PAUSED ", "bold reverse yellow"), plain(f" {self._pause.reason}", "bold"))
        info, verdict = self._info, self._recording.why().verdict
        facts = [
            count(info.steps, "step"),
            count(info.ops, "op"),
            *[count(len(info.ranks), "rank")][: len(info.ranks) - 1],
        ]
        facts += [count(len(found), "finding")] if (found := self._recording.findings()) else []
        facts += ["following"] if info.ending is None else [count(len(info.gaps), "gap")] if info.gaps else []
        name = plain(f" {Path(self._recording.path).resolve().name}  ", "bold")
        return Text.assemble(
            (f" {verdict.upper()} ", f"{VERDICT_STYLES[verdict]} reverse"), name, (" · ".join(facts), "dim")
        )

    def vocabulary(self) -> Vocabulary:
        """Made again only when a running program has used a new name."""
        names = self._recording.names()
        if names != self._vocabulary.names:
            self._vocabulary = self._new_vocabulary(names)
        return self._vocabulary

    def _new_vocabulary(self, names: list[str]) -> Vocabulary:
        paths = [file.file for file in self._recording.source_files()]
        endings = [file_name(path) for path in paths]
        files = [name if endings.count(name) == 1 else path for name, path in zip(endings, paths, strict=True)]
        feeds = list(dict.fromkeys(feed.feed or feed.name for feed in self._recording.feeds()))
        stops = [*self._pause.stops, "step="] if self._pause else []
        return Vocabulary(names, feeds, files, stops, filter_names)

    def sheet(self, request: Request, title: str | None, width: int) -> Sheet:
        page, name = Commands(self._recording, width, scrolls=True).run(request), request.command.name
        lines = list(text_of(page, request))
        if name == "why" and not request.options["json"]:
            path = [event for site in page.result.path[:_MOST_PATH_ROWS] if (event := self._event(site))]
            lines = list(panels.linked_answer(page.result, lines, path))
        if name == "help" and request.options["topic"] is None:
            lines += panels.draw_keys()
        about = request.options.get("name") or request.options.get("topic") or ""
        about = file_name(request.options["path"]) if name == "ps" else about
        subject = page.subject and self._event(page.subject)
        return Sheet(title or f"{name} {about}".strip(), lines, page.row, subject, page.is_prose)

    def detail(self, site: Site, width: int) -> Detail:
        info = self._recording.op(site, limit=_NEIGHBOURS)
        history = self._recording.history(info, points=max(width, 8)) if info.outputs else []
        return Detail(info, list(panels.draw_detail(info, history)))

    def context(self, event: Event) -> Sheet:
        if event.file is None:
            return Sheet("Source", [Text("This op has no source line.", "dim")])
        key = event.file, event.step, event.rank
        if key not in self._contexts:
            source = self._recording.source(event.file, most=0, step=event.step, rank=event.rank)
            self._contexts = {key: ([line.line for line in source.lines], panels.draw_context(source))}
        numbers, lines = self._contexts[key]
        row = numbers.index(event.line) if event.line in numbers else None
        return Sheet(f"{short_path(event.file)}:{event.line}", lines, row)

    def tensor_list(
        self, step: int | None, rank: int | None, selected: Site | None, known: Sequence[Text] | None
    ) -> Sheet:
        """The tensors of one step, or with no step the non-finite ones of all. `known` is the same list, if drawn."""
        if not isinstance(rows := known, panels.TensorRows):
            tensors = self._recording.tensors(step=step, rank=rank, filter=HAS_INF_OR_NAN if step is None else None)
            rows = panels.TensorRows(tensors, with_steps=step is None)
        row = rows.tensors.position(selected) if selected else None
        rows.event(row or 0)  # loaded here, not while drawing
        title = count(len(rows), "tensor") + (" with NaN or Inf" if step is None else f" of step {step}")
        return Sheet(title + (f", rank {rank}" if len(self._info.ranks) > 1 else ""), rows, row)

    def paused_at(self) -> Request | None:
        """The op that a breakpoint stopped at, unless there is a fault to explain."""
        if self._pause is None or self._recording.why().verdict == "fault":
            return None
        with suppress(OpscopeError):
            if self._pause.tensor is not None:
                return op_request(self._recording.find(self._pause.tensor, step=self._pause.step))
        return op_request(last) if (last := self.last_tensor()) else None

    def last_tensor(self) -> Event | None:
        for step in (self.steps - 1, self.steps - 2, None):
            if last := self._recording.tensors(step=step, reverse=True)[:1]:
                return last[0]
        return None

    def newest(self, event: Event | None) -> Event | None:
        """The same tensor in the newest steps, or else the newest tensor."""
        same = event and (self.at_step(event, self.steps - 1) or self.at_step(event, self.steps - 2))
        return same or self.last_tensor()

    def at_step(self, event: Event, step: int) -> Event | None:
        with suppress(OpscopeError):
            return self._recording.find(event.name, step=step, rank=event.rank, attempt=event.attempt)
        return None

    def _event(self, site: Site) -> Event | None:
        with suppress(OpscopeError):  # it may have gone to the disk budget
            return self._recording.find(site.seq, rank=site.rank, attempt=site.attempt)
        return None

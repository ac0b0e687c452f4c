"""Links from drawn text to what it names. They carry values, never a line to parse, and only the UI follows them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.style import Style
from rich.text import Text

from opscope.analysis.inspection.results import Event
from opscope.recording.records import Site
from opscope.views.command_table import Request, request
from opscope.views.text import plain

_KEY = "opscope"
_WHOLE_INFO = {"attributes": True, "dumps": True, "traceback": True}


class Link(NamedTuple):
    start: int
    end: int
    command: str
    options: dict[str, Any]

    @property
    def request(self) -> Request:
        return request(self.command, **self.options)


def linked(text: Text, command: str, start: int = 0, end: int | None = None, /, **options: Any) -> Text:
    text.stylize(Style(meta={_KEY: (command, options)}), start, end)
    return text


def links_in(text: Text) -> Iterator[Link]:
    for start, end, style in sorted(text.spans, key=lambda span: span.start):
        if isinstance(style, Style) and _KEY in style.meta:
            yield Link(start, end, *style.meta[_KEY])


def op_link(site: Site, label: str | None = None, style: str = "") -> Text:
    return linked(plain(label or site.name, style), "ni", **_exactly(site), **_WHOLE_INFO)


def op_request(site: Site) -> Request:
    return request("ni", **_exactly(site), **_WHOLE_INFO)


def tensor_link(event: Event, label: str | None = None, style: str = "") -> Text:
    """Prints a kept tensor, and opens the op of any other."""
    if not event.kept:
        return op_link(event, label, style)
    return linked(plain(label or event.name, style), "pt", **_exactly(event), numeric_summary=True)


def name_link(name: str, step: int | None, rank: int | None, style: str = "", *, as_tensor: bool = False) -> Text:
    command, flags = ("pt", {"numeric_summary": True}) if as_tensor else ("ni", _WHOLE_INFO)
    return linked(plain(name, style), command, name=name, step=step, rank=rank, **flags)


def source_link(label: str, path: str, line: int | None, style: str = "cyan") -> Text:
    return linked(plain(label, style), "ps", path=path, line_begin=line or 1)


def _exactly(site: Site) -> dict[str, Any]:
    return {"name": site.name, "seq": site.seq, "rank": site.rank, "attempt": site.attempt}

"""Draws the results of `locate` and `export`."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from opscope.recording.phrases import count
from opscope.views.text import plain, short_path

if TYPE_CHECKING:
    from opscope.analysis.locate import Location
    from opscope.formats.tfdbg.export import Exported


def draw_locations(places: Sequence["Location"]) -> Iterator[Text]:
    for place in places:
        yield Text.assemble(plain(place.node, "bold"), plain(f" in {place.function}" if place.function else "", "dim"))
        if place.file is None:
            reason = "There is no such node." if place.function is None else "No line of the program was saved for it."
            yield Text(f"  {reason}", "yellow")
            continue
        yield plain(f"  {short_path(place.file)}:{place.line}", "cyan")
        if place.text:
            yield plain(f"      {place.text}")
    if len({place.node for place in places}) < len(places):
        yield Text("Several functions have a node of that name; NODE@FUNCTION chooses one.", "dim")


def draw_export(done: "Exported", is_one_of_many: bool) -> Iterator[Text]:
    which = f" of attempt {done.attempt}, rank {done.rank}" if is_one_of_many else ""
    yield plain(f"Wrote {count(done.executions, 'execution')} and {count(done.traces, 'graph trace')}{which}.")
    yield plain(f"tensorboard --logdir {shlex.quote(done.path)} shows them under Debugger V2.", "dim")

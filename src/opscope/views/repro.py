"""Draws the result of `repro`."""

import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.text import Text

from opscope.views.text import plain

if TYPE_CHECKING:
    from opscope.analysis.repro.folder import Repro


def draw_repro(done: "Repro") -> Iterator[Text]:
    what = "the forward op and its gradient" if done.is_gradient else done.origin.op
    yield plain(f"Wrote {done.script}, which runs {what} alone, on the operands of step {done.origin.step}.")
    yield plain(f"{done.data} holds those: real values of your run, so look before you share it.", "dim")
    yield plain(f"It exits with 1 if the value recurs: python {shlex.quote(done.script)}", "dim")

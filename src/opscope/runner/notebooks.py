"""IPython, whose program is a series of cells and has no end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and getattr(ipython, "get_ipython", lambda: None)()


def after_each_cell(undo: ExitStack, ended: Callable[[BaseException | None], None]) -> None:
    def cell_ended(result: Any) -> None:
        ended(result and result.error_in_exec)

    if shell := current_shell():
        shell.events.register("post_run_cell", cell_ended)
        undo.callback(shell.events.unregister, "post_run_cell", cell_ended)

"""opscope: a source-level debugger for tensor programs.

PYTEST_DONT_REWRITE, or pytest would warn that the package of a plugin was imported before it.
"""

# Each Python under `opscope run -- COMMAND` imports this file, so it loads nothing, and Python 3.8 can run it.
from __future__ import annotations

import importlib
import os

from opscope.recording.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from opscope.capture.watches import Watch
    from opscope.formats.debug_info import DebugInfo
    from opscope.formats.graph_drawings import graph_to_dot
    from opscope.formats.graph_dumps import dump_graph, set_graph_dumper
    from opscope.recording.errors import OpscopeError
    from opscope.recording.filters import add_tensor_filter
    from opscope.runner.record import Fault, allow, record, step
    from opscope.runner.rewrite import rewrite_graph
    from opscope.views.notebook import Recording

__all__ = ["Fault", "OpscopeError", "Recording", "__version__", "add_tensor_filter", "allow", "open", "record", "step"]
__all__ += ["Watch", "rewrite_graph"]
__all__ += ["DebugInfo", "dump_graph", "graph_to_dot", "set_graph_dumper"]

# Loaded on first use: a training process must not import the reader's libraries, nor a reader the capture.
_HOMES = {
    "Recording": "views.notebook",
    "OpscopeError": "recording.errors",
    "add_tensor_filter": "recording.filters",
    "Watch": "capture.watches",
    "rewrite_graph": "runner.rewrite",
    "DebugInfo": "formats.debug_info",
    "graph_to_dot": "formats.graph_drawings",
    **dict.fromkeys(("Fault", "allow", "record", "step"), "runner.record"),
    **dict.fromkeys(("dump_graph", "set_graph_dumper"), "formats.graph_dumps"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"opscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def open(path: str | os.PathLike[str]) -> Recording:
    """Open a recording or the newest in a folder of them, a tfdbg dump, a SavedModel or a graph file.

    `path` may be an fsspec URL. No framework is needed. Raises `OpscopeError` if it cannot be read.
    """
    recording: Recording = __getattr__("Recording")(path)
    return recording

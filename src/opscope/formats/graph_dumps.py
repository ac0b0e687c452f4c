"""Writes a graph to a file of its own, for a person to read. Nothing here raises into the user's program."""

import itertools
import logging
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from opscope.formats import graph_drawings
from opscope.recording.errors import OpscopeError

Dumper = Callable[[Any], str | bytes]

_PREFIX = "TF_DUMP_GRAPH_PREFIX"
_TEST_OUTPUTS = "TEST_UNDECLARED_OUTPUTS_DIR"
_STDERR = "-"
_LONGEST_NAME = 200  # in bytes, which leaves room for a number and a suffix
_UNSAFE = re.compile(r"[/\[\]*?\\]")

_log = logging.getLogger("opscope")
_custom: tuple[Dumper, str] | None = None
_first_free: dict[tuple[str, str], int] = {}  # only a hint: creating the file is what claims a number


def set_graph_dumper(dumper: Dumper | None, suffix: str = ".pbtxt") -> None:
    """Have `dump_graph` write `dumper(graph)` for every graph but a bare proto. None brings back the text."""
    global _custom
    if dumper is not None and not callable(dumper):
        raise OpscopeError(f"a dumper is a function from a graph to text or bytes, not {type(dumper).__name__}")
    if _UNSAFE.search(suffix):
        raise OpscopeError(f"{suffix!r} cannot be the suffix of a file")
    _custom = None if dumper is None else (dumper, suffix)


def dump_graph(name: str, graph: Any, directory: str | os.PathLike[str] | None = None) -> str:
    """Write a graph as text. The result is the path, `(stderr)`, or in brackets what went wrong.

    `graph` is a `tf.Graph`, GraphDef, FunctionDef, CostGraphDef, `torch.fx` graph or jaxpr, or one step of a recording
    as `recording.tensors(step=N)`. The folder is `directory`, else TF_DUMP_GRAPH_PREFIX.
    """
    try:
        folder = _folder(directory)
        if folder is None:
            _log.warning("The graph %s was not dumped: give a folder, or set %s.", name, _PREFIX)
            return f"(not dumped: no folder was given, and {_PREFIX} is not set)"
        content, suffix = _render(graph)
        if folder == _STDERR:
            sys.stderr.write(f"# {name}\n{content.decode(errors='backslashreplace')}\n")
            where = "(stderr)"
        else:
            where = _write_new(folder, name, suffix, content)
    except Exception as error:
        reason = str(error) if isinstance(error, OpscopeError | OSError) else f"{type(error).__name__}: {error}"
        _log.warning("Failed to dump the graph %s: %s", name, reason)
        return f"(failed to dump {name}: {reason})"
    _log.info("Dumped the graph %s to %s", name, where)
    return where


def _folder(directory: str | os.PathLike[str] | None) -> str | None:
    folder = os.fspath(directory or "") or os.environ.get(_PREFIX)
    if not folder or folder.lower() not in ("sponge", _TEST_OUTPUTS.lower()):
        return folder or None
    if not os.environ.get(_TEST_OUTPUTS):
        _log.warning("The folder for graph dumps is %s, but %s is not set; writing to stderr.", folder, _TEST_OUTPUTS)
    return os.environ.get(_TEST_OUTPUTS) or _STDERR


def _render(graph: Any) -> tuple[bytes, str]:
    custom = None if graph_drawings.is_proto(graph) else _custom
    content, suffix = (custom[0](graph), custom[1]) if custom else graph_drawings.as_text(graph)
    if not isinstance(content, str | bytes):
        raise OpscopeError(f"the dumper gave {type(content).__name__}, not text or bytes")
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content, suffix


def _write_new(folder: str, name: str, suffix: str, content: bytes) -> str:
    os.makedirs(folder, exist_ok=True)
    stem = os.path.join(folder, _UNSAFE.sub("_", name).encode()[:_LONGEST_NAME].decode(errors="ignore"))
    start = _first_free.get((stem, suffix), 0) if os.path.exists(stem + suffix) else 0
    for number in itertools.count(start):
        path = f"{stem}_{number}{suffix}" if number else stem + suffix
        try:
            with open(path, "xb") as file:
                file.write(content)
        except FileExistsError:
            continue
        _first_free[stem, suffix] = number + 1
        return path
    raise AssertionError

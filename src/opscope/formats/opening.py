"""Recognises the files of other tools. The readers are imported only once one is found."""

import os
from pathlib import Path

from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import MANIFEST
from opscope.recording.parts import Source

V2_PREFIX = "tfdbg_events."
V1_PREFIX = "_tfdbg_"
V1_RUN_PREFIX = "run_"
MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_GRAPH_SUFFIXES = (".pb", ".pbtxt", ".meta")


def foreign_source(path: Path) -> Source | None:
    """A reader for the dump, SavedModel or graph at `path`, or for the newest directly inside it. Else None."""
    with file_errors("read", path):
        if (found := _source_at(path)) or not path.is_dir() or (path / MANIFEST).exists():
            return found
        if any(path.glob(f"*/{MANIFEST}")):
            return None
        inside = [child for child in path.iterdir() if child.is_dir() and os.access(child, os.R_OK) and _kind(child)]
        if not inside and (graph := next(path.glob("*.[pP][bB][tT][xX][tT]"), None)):
            raise OpscopeError(f"{path} is a folder of graphs; name one of them, such as {graph}")
        return _source_at(max(inside, key=lambda child: child.stat().st_mtime)) if inside else None


def _kind(path: Path) -> str | None:
    if not path.is_dir():
        return "model" if path.suffix.lower() in _GRAPH_SUFFIXES and path.exists() else None
    names = os.listdir(path)
    if MANIFEST in names:
        return None
    if any(name.startswith(V2_PREFIX) for name in names):
        return "v2"
    if any(name.startswith(V1_PREFIX) for name in names) or any(path.glob(f"{V1_RUN_PREFIX}*/{V1_PREFIX}*")):
        return "v1"
    return "model" if any(name.lower() in MODEL_FILES for name in names) else None


def _source_at(path: Path) -> Source | None:
    match _kind(path):
        case "v2":
            from opscope.formats.tfdbg.v2 import Dump

            return Dump(path)
        case "v1":
            from opscope.formats.tfdbg.v1 import SessionDump

            return SessionDump(path)
        case "model":
            from opscope.formats.models import Model

            return Model(path)
    return None

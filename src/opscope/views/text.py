"""Building blocks for terminal output, in which text from a recording stays text."""

from pathlib import Path, PurePath, PureWindowsPath

from rich.text import Text

from opscope.recording.printable import printable


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def short_path(path: str | None) -> str:
    """Within an installed package, the path from the package on. Otherwise relative to here, or in full."""
    if path is None:
        return "(no source)"
    parts = PureWindowsPath(path).parts
    for folder in ("site-packages", "dist-packages"):
        if folder in parts:
            return "/".join(parts[parts.index(folder) + 1 :])
    here = Path.cwd()
    return str(PurePath(path).relative_to(here)) if PurePath(path).is_relative_to(here) else path

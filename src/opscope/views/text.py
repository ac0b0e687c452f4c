"""Building blocks for terminal output, in which text from a recording stays text."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath, PureWindowsPath

from rich.text import Text

from opscope.recording.printable import printable

_WIDEST_COLUMN = 72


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


def table(header: Sequence[str], rows: Iterable[Sequence[Text | str]], indent: str = "") -> Iterator[Text]:
    """Aligned columns. A heading that starts with `>` is aligned right, and a column with no text is left out."""
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    used = [at for at in range(len(header)) if any(row[at] for row in cells)]
    if cells and any(heading.strip(">") for heading in header):
        cells.insert(0, [plain(heading.removeprefix(">"), "bold") for heading in header])
    # One very long cell pushes its own row along, not every row.
    widths = {at: min(max(row[at].cell_len for row in cells), _WIDEST_COLUMN) for at in used}
    for row in cells:
        line = Text(indent)
        for at, width in widths.items():
            gap = " " * (width - row[at].cell_len)
            line.append_tokens([(gap, None)] if header[at].startswith(">") else [])
            line.append_text(row[at]).append("  " if header[at].startswith(">") else gap + "  ")
        line.rstrip()
        yield line


def heading(text: str) -> Iterator[Text]:
    yield Text()
    yield plain(text, "bold")

"""Looks up the sites, stacks, source and single events of one process."""

from collections.abc import Iterable
from typing import Any

from opscope.analysis.results import Excerpt
from opscope.recording.attributes import attributes_of
from opscope.recording.errors import OpscopeError
from opscope.recording.parts import Part
from opscope.recording.reader import Reader, Row
from opscope.recording.records import Frame, Site

# Beyond this many, one string is parsed much faster than a list of numbers.
_MOST_LITERALS = 50


class MissingRow(OpscopeError, LookupError):
    """A row that another refers to was lost with its segment."""


def among(column: str, keys: Iterable[int]) -> str:
    """The SQL condition that `column` is one of `keys`. Its range lets the query skip whole segments."""
    if not (wanted := sorted({int(key) for key in keys})):
        return "false"
    within = f"{column} BETWEEN {wanted[0]} AND {wanted[-1]}"
    if len(wanted) == wanted[-1] - wanted[0] + 1:
        return within
    listed = ",".join(map(str, wanted))
    if len(wanted) > _MOST_LITERALS:
        listed = f"SELECT unnest(string_split('{listed}', ','))::BIGINT"
    return f"{within} AND {column} IN ({listed})"


class Catalog:
    def __init__(self, reader: Reader, part: Part) -> None:
        self.reader, self.part = reader.within(part), part
        self.own = f"attempt = {part.attempt} AND rank = {part.rank}"
        self._cache: dict[tuple[str, int], Row] = {}
        self._siblings = {(part.attempt, part.rank): self}

    def of(self, row: Row) -> "Catalog":
        """The catalog of the process that wrote `row`, which along a history need not be this one."""
        if (key := (row["attempt"], row["rank"])) not in self._siblings:
            part = next(part for part in self.reader.parts if (part.attempt, part.rank) == key)
            self._siblings[key] = sibling = Catalog(self.reader, part)
            sibling._siblings = self._siblings
        return self._siblings[key]

    def select(self, table: str, where: str = "true", *parameters: Any, columns: str = "*") -> list[Row]:
        return self.reader.query(f"SELECT {columns} FROM {table} WHERE {self.own} AND {where}", parameters)

    def row(self, table: str, key: int) -> Row:
        if (table, key) not in self._cache:
            self.load(table, [key])
        if (table, key) not in self._cache:
            raise MissingRow(f"row {key} of the {table} table is missing")
        return self._cache[table, key]

    def load(self, table: str, keys: Iterable[int | None]) -> None:
        """Fetch many rows by id in one query, ahead of `row`."""
        column = "seq" if table == "events" else "id"
        if wanted := sorted({int(key) for key in keys if key is not None and (table, key) not in self._cache}):
            self._cache |= {(table, row[column]): row for row in self.select(table, among(column, wanted))}

    def load_sites(self, ids: Iterable[int]) -> None:
        ids = set(ids)
        self.load("sites", ids)
        stacks = {self._cache["sites", key]["stack"] for key in ids if ("sites", key) in self._cache}
        self.load("stacks", stacks)
        rows = [self._cache["stacks", key] for key in stacks if ("stacks", key) in self._cache]
        self.load("frames", (row[column] for row in rows for column in ("user_frame", "library_frame")))

    def site_row(self, flow: Row) -> Row:
        """Of a flow of any process."""
        return self.of(flow).row("sites", flow["site"])

    def event(self, seq: int) -> Row | None:
        """None if it was dropped for the disk budget, or lost."""
        self.load("events", [seq])
        return self._cache.get(("events", seq))

    def attributes(self, event: Row) -> dict[str, Any]:
        return attributes_of(event["attributes"] or self.row("sites", event["site"])["attributes"])

    def site(self, event: Row) -> Site:
        """The result for any row that has a `site`, a `step` and a `seq`."""
        row = self.row("sites", event["site"])
        stack = self.row("stacks", row["stack"])
        user, library = (self.frame(stack[column]) for column in ("user_frame", "library_frame"))
        # A program that is all installed code, as with `-m package`, has no frame of the user's own.
        shown = user or library
        return Site(
            op=row["op"],
            name=row["name"],
            file=shown.file if shown else None,
            line=shown.line if shown else None,
            step=event["step"],
            rank=self.part.rank,
            phase=row["phase"],
            module=row["module"],
            library_frame=library,
            function=shown.function if shown else None,
            attempt=self.part.attempt,
            seq=event["seq"],
        )

    def frame(self, key: int | None) -> Frame | None:
        if key is None:
            return None
        row = self.row("frames", key)
        return Frame(self.row("files", row["file"])["path"], row["line"], row["function"])

    def inner_frames(self, site: int) -> list[int]:
        """The user's innermost frame, then the innermost frame of a library that it called, as far as they exist."""
        return self.inner_frames_of(self.row("sites", site)["stack"])

    def called_frame(self, site: int) -> Frame | None:
        """The library's line that the user's line led to. One that called the user's code does not count."""
        return next(map(self.frame, self.inner_frames(site)[1:]), None)

    def inner_frames_of(self, key: int) -> list[int]:
        stack = self.row("stacks", key)
        frames, user, library = stack["frames"], stack["user_frame"], stack["library_frame"]
        called = frames[len(frames) - frames[::-1].index(user) :] if user in frames else frames
        return [key for key in (user, library if library in called else None) if key is not None]

    def lines(self, file: int) -> list[str]:
        text = self.row("files", file)["text"]
        return text.removesuffix("\n").split("\n") if text else []

    def excerpt(self, key: int) -> Excerpt:
        row, frame = self.row("frames", key), self.frame(key)
        assert frame is not None
        first = row["line"] or 0
        lines = self.lines(row["file"])[first - 1 : row["end_line"] or first] if first else []
        if not lines or row["col"] is None or row["end_col"] is None:
            return Excerpt(frame, lines, None, None)
        return Excerpt(frame, lines, _characters(lines[0], row["col"]), _characters(lines[-1], row["end_col"]))


def _characters(line: str, utf8_bytes: int) -> int:
    return len(line.encode()[:utf8_bytes].decode(errors="ignore"))

"""A recording behind an fsspec URL. It is listed in place, and a file is fetched only when a query needs it."""

import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from opscope.recording.errors import OpscopeError
from opscope.recording.layout import JSON_BYTES, MANIFEST, PART_NAME, PROCESS, SEGMENT_BYTES
from opscope.recording.parts import find_recording


class Remote:
    """Stands in for the disk under `folder`, which holds the copies and goes when this object does."""

    def __init__(self, url: str) -> None:
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        self.url = url
        self._names: dict[Path, list[str]] = {}
        self._copies = Path(tempfile.mkdtemp(prefix="opscope-"))
        weakref.finalize(self, shutil.rmtree, self._copies, ignore_errors=True)
        try:
            with self._reaching():
                self._files, root = fsspec.core.url_to_fs(url)
                self._files.invalidate_cache()  # the process shares one file system, and its old listings
                self._root = root.rstrip("/")
                inside = self._list(self._copies)
                holders = [self._copies] if MANIFEST in inside else [self._copies / name for name in inside]
                self._fetch_those_there([holder / MANIFEST for holder in holders])
        except FileNotFoundError:
            raise OpscopeError(f"{url} does not exist") from None
        self.folder = find_recording(self._copies, shown=url)
        if self.folder != self._copies:
            self.url = f"{url.rstrip('/')}/{self.folder.name}"

    def look(self) -> None:
        """Fetch each process's description, and then list the files."""
        with self._reaching():
            self._files.invalidate_cache()
            parts = [name for name in self._list(self.folder) if PART_NAME.fullmatch(name)]
            self._fetch_those_there([self.folder / name / PROCESS for name in parts])
            names = defaultdict(list, {self.folder: parts})
            for path, about in self._files.find(self._far(self.folder), detail=True).items():
                near = self._copies / path.removeprefix(self._root).lstrip("/")
                if near.parent != self.folder and about["type"] == "file" and (about["size"] or 0) <= SEGMENT_BYTES:
                    names[near.parent].append(near.name)
        self._names = names

    def names(self, folder: Path) -> list[str]:
        return self._names.get(folder, [])

    def fetch(self, paths: list[Path]) -> None:
        """Raises FileNotFoundError if a live writer merged one away."""
        with self._reaching():
            for folder in {path.parent for path in paths}:
                folder.mkdir(parents=True, exist_ok=True)
            if paths:
                self._files.get([self._far(path) for path in paths], [str(path) for path in paths])

    def _fetch_those_there(self, paths: Iterable[Path]) -> None:
        near = {self._far(path): path for path in paths}
        if "file" in self._files.protocol:  # only a disk has named pipes, and only there is asking cheap
            near = {far: path for far, path in near.items() if self._files.isfile(far)}
        starts, ends = [0] * len(near), [JSON_BYTES + 1] * len(near)
        for far, data in zip(near, self._files.cat_ranges([*near], starts, ends, on_error="return"), strict=True):
            if isinstance(data, bytes):
                near[far].parent.mkdir(parents=True, exist_ok=True)
                near[far].write_bytes(data)
            elif not isinstance(data, FileNotFoundError | NotADirectoryError | KeyError):
                raise data

    def _list(self, folder: Path) -> list[str]:
        paths = self._files.ls(self._far(folder), detail=False)
        return [name for path in paths if (name := path.rstrip("/").rpartition("/")[2]) not in ("", ".", "..")]

    def _far(self, path: Path) -> str:
        return "/".join(filter(None, [self._root, *path.relative_to(self._copies).parts]))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:  # each protocol's package has errors of its own
            cause = " ".join(str(error).split()) or type(error).__name__
            problem = "access was refused: " if isinstance(error, PermissionError) else ""
            raise OpscopeError(f"cannot read {self.url}: {problem}{cause}") from None

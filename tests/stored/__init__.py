"""Recordings that spare the tests of views and analyses a framework. `remake.py` makes them."""

import shutil
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from opscope.recording.layout import PROCESS, covering_segments, read_json, write_json
from opscope.recording.segments import encode

FOLDER = Path(__file__).parent
NEUTRAL = Path("/example")


def restore(name, script, destination):
    """A copy of the stored recording or recordings, as if `script` had made them where it now is."""

    def in_place(file):
        if file["path"] != str(NEUTRAL / script.name):
            return file
        assert file["text"] == script.read_text("utf-8"), "it has changed: run `python -m stored.remake` in tests/"
        return file | {"path": str(script)}

    shutil.copytree(FOLDER / name, destination)
    rewrite(destination, in_place, {"directory": str(script.parent)})
    return destination


def rewrite(folder, change_file, facts):
    """Changes each row of the table `files`, and some facts of each process."""
    for process in folder.rglob(PROCESS):
        write_json(process, read_json(process) | facts)
        files = process.with_name("files")
        for segment in covering_segments(path.name for path in files.iterdir()):
            rows = pq.ParquetFile(files / segment.name).read()
            data = encode(rows.schema, [pa.Table.from_pylist(list(map(change_file, rows.to_pylist())), rows.schema)])
            (files / segment.name).unlink()
            (files / segment._replace(crc=zlib.crc32(data)).name).write_bytes(data)

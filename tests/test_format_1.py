"""Recordings of format 1, which every release must open whole. Never regenerate them.

They hold no source but their own script's, and their paths and the host's name were made neutral.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import opscope

FOLDER = Path(__file__).with_name("format_1")
FRAMEWORKS = ["torch", "tensorflow", "jax"]


def shown(rows, columns):
    return {repr([row[column] for column in columns]) for row in rows}  # as text, in which NaN equals NaN


@pytest.mark.parametrize("name", [*FRAMEWORKS, "torch_ranks", "torch_guard"])
def test_every_row_that_was_written_is_read(name):
    recording = opscope.open(FOLDER / name)
    parts = [path.parent for path in (FOLDER / name).glob("*/process.json")]
    segments = [
        segment
        for part in parts
        if not json.loads((part / "process.json").read_text())["only_launched"]
        for segment in part.glob("*/*.parquet")
    ]

    assert (recording.run_info().complete, len(segments) > 3) == (True, True)
    for segment in segments:
        written, read = pq.ParquetFile(segment).read(), recording.table(segment.parent.name)
        columns = written.column_names
        assert shown(written.to_pylist(), columns) <= shown(read.to_pylist(), columns), segment


@pytest.mark.parametrize(("name", "rank"), [*((name, 0) for name in FRAMEWORKS), ("torch_ranks", 1)])
def test_the_origin_is_named(name, rank):
    recording = opscope.open(FOLDER / name)
    answer = recording.why()
    origin = answer.origin

    assert (answer.verdict, origin.file, origin.step, origin.rank) == ("fault", "/example/train.py", 2, rank)
    assert answer.mechanism.startswith("log of zero")
    assert [line.line for line in recording.source("train.py").lines if line.text.endswith("# born")] == [origin.line]


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_values_edges_and_statistics_serve_every_view(name, tmp_path):
    recording = opscope.open(FOLDER / name)
    log = recording.why().origin.name

    np.testing.assert_allclose(recording.value(recording.find(log, step=0)), np.log([4, 2]), rtol=1e-6)
    np.testing.assert_allclose(recording.value(log), [np.log(4), -np.inf], rtol=1e-6)
    assert recording.diff(opscope.open(FOLDER / name)).verdict == "same"
    recording.report(tmp_path / "report.html")
    assert "log(width)</mark>" in (tmp_path / "report.html").read_text("utf-8")


def test_an_alarm_of_guard_mode_keeps_its_step_and_command():
    answer = opscope.open(FOLDER / "torch_guard").why()

    assert (answer.verdict, answer.origin) == ("unknown", None)
    assert "at step 2" in answer.summary
    assert "opscope run --steps 2:3 train.py" in "".join([answer.remedy or "", *answer.details])

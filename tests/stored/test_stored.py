"""The stored recordings are what PyTorch's adapter writes today, and hold nothing of the machine that made them."""

import pytest

import opscope
from stored import FOLDER
from stored.remake import record_all

RECORDINGS = sorted(path.parent.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("opscope.json"))


def outline(path):
    """What does not depend on the processor or the clock."""
    recording = opscope.open(path)
    events = recording.sql("SELECT seq, site, step, inputs, shape, finite, nan, pos_inf, neg_inf FROM events")
    sites = recording.sql("SELECT id, name, op, kind, dtype, phase, module, forward_site, attributes FROM sites")
    lines = [(event.line, recording.value(event) is None) for event in recording.events()]
    return recording.why().verdict, sorted(map(repr, events.to_pylist() + sites.to_pylist())), lines


def test_they_are_up_to_date(tmp_path):
    fresh = {name: folder for name, _, folder in record_all(tmp_path)}
    for path in RECORDINGS:
        name, _, rest = path.partition("/")
        assert outline(FOLDER / path) == outline(fresh[name] / rest), "run `python -m stored.remake` in tests/"


@pytest.mark.parametrize("path", RECORDINGS)
def test_they_are_neutral(path):
    files = opscope.open(FOLDER / path).table("files").to_pylist()
    assert {file["host"] for file in files} == {"example"}
    assert all(file["path"].startswith(("/example/", "/venv/", "/python/", "<")) for file in files)
    assert [file["path"].split("/")[1] for file in files if file["text"]] == ["example"]

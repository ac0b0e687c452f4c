"""Whole programs whose cause is not at the origin. The answers are model-labelled; `source` credits a report."""

import json
import re
import zlib
from pathlib import Path

import pytest
from harness import run_preloaded

import opscope

PROGRAMS = Path(__file__).with_name("programs")
MODES = ["trace", "guard"]


def marks(name, mode):
    """CI has time for half of the programs, each in one mode."""
    return [] if zlib.crc32(name.encode()) % 4 == MODES.index(mode) else [pytest.mark.thorough]


CASES = [
    pytest.param((PROGRAMS / name).resolve(), case, mode, id=f"{Path(name).name}-{mode}", marks=marks(name, mode))
    for name, case in json.loads((PROGRAMS / "expected.json").read_text()).items()
    for mode in case.get("modes", MODES)
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "expected", "mode"), CASES)
def test_program(script, expected, mode, tmp_path):
    server = "trainers" if re.search("transformers|lightning", script.read_text()) else expected["framework"]
    run = run_preloaded(script, tmp_path / "recording", "--mode", mode, framework=server)
    answer = opscope.open(run.recording).why()

    status = expected.get("statuses", [3 if expected["verdict"] == "fault" else 0])[0]
    assert (answer.verdict, run.status) == (expected["verdict"], status), run.stderr
    lines = [site.line for site in (answer.origin, *answer.causes) if site and site.file == str(script)]
    assert "lines" not in expected or lines[0] in expected["lines"], run.stderr
    assert "fix" not in expected or set(lines) & set(expected["fix"]), run.stderr
    assert len(answer.causes) <= 5
    assert answer.rows == expected.get("rows", answer.rows), run.stderr
    said = str([answer.summary, answer.mechanism, answer.details, answer.remedy, [own.text for own in answer.causes]])
    assert all(re.search(pattern, said, re.I) for pattern in expected.get("mentions", ())), said
    assert not any(re.search(pattern, said, re.I) for pattern in expected.get("avoids", ())), said
    assert all(cause.text in " ".join(run.stderr.split()) for cause in answer.causes[answer.origin is None :])

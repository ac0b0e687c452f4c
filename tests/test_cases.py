"""Whole programs with a known answer, run as a user would, in both modes. The answers are model-labelled."""

import importlib
import json
import zlib
from pathlib import Path

import pytest
from harness import CASES, TAP, cli, run_preloaded, run_script, strict_json

import opscope

# These run in a new process, where the adapter attaches during the program's own imports.
IMPORT_THEIR_FRAMEWORK = {
    ("torch_box_log.py", "trace"),
    ("torch_compile_acos.py", "trace"),
    ("tf_fit_log_loss.py", "trace"),
    ("tf_std_gradient.py", "guard"),
    ("jax_scan_euler.py", "trace"),
}
MODES = ["trace", "guard"]


def marks(name, case, mode):
    """CI has time for half of the cases in each mode."""
    is_due = "modes" in case or (name, mode) in IMPORT_THEIR_FRAMEWORK
    return [] if is_due or mode == MODES[zlib.crc32(name.encode()) % 2] else [pytest.mark.thorough]


def ways(name, case):
    """Each of PyTorch's cases also runs on the Python tap. In CI a quarter of them do, in their other mode."""
    for mode in case.get("modes", MODES):
        yield mode, "", marks(name, case, mode)
        if case["framework"] == "torch":
            is_due = marks(name, case, mode) and zlib.crc32(name.encode()) % 8 < 2
            yield mode, "python", [] if is_due else [pytest.mark.thorough]


EXPECTED = [
    pytest.param(
        file.parent / name, case, mode, tap, id=f"{file.parent.name}/{name}{tap and '-python-tap'}-{mode}", marks=own
    )
    for file in sorted(CASES.glob("*/expected.json"))
    for name, case in json.loads(file.read_text()).items()
    for mode, tap, own in ways(name, case)
]
STATUSES = {"healthy": 0, "fault": 3, "unknown": 4}


def exists(name):
    module, _, attribute = name.partition(":")
    return hasattr(importlib.import_module(module), attribute)


@pytest.mark.parametrize(("script", "expected", "mode", "other_tap"), EXPECTED)
def test_case(script, expected, mode, other_tap, tmp_path, monkeypatch):
    if other_tap:
        monkeypatch.setenv(TAP, other_tap)
    if "needs" in expected and not exists(expected["needs"]):
        pytest.skip(f"this release has no {expected['needs']}")
    verdict = expected.get(f"{mode}_verdict", expected["verdict"])
    if (script.name, mode) in IMPORT_THEIR_FRAMEWORK:
        run = run_script(script, tmp_path / "recording", "--mode", mode)
        why = cli("why", run.recording, "--json")
        assert (strict_json(why.stdout)["verdict"], why.returncode) == (verdict, STATUSES[verdict])
    else:
        run = run_preloaded(script, tmp_path / "recording", "--mode", mode, framework=expected["framework"])
    assert_right(run, expected, mode)


def assert_right(run, expected, mode):
    script, verdict = run.script, expected.get(f"{mode}_verdict", expected["verdict"])
    answer = opscope.open(run.recording).why()

    assert (answer.verdict, run.status) == (verdict, expected.get("status", STATUSES[verdict])), run.stderr
    if verdict == "fault":
        assert Path(answer.origin.file) == script
        assert answer.origin.line in expected["lines"], run.stderr
        assert expected.get("step") in (None, answer.origin.step)
        assert answer.origin.phase == expected["phase"]
        assert f"{script.name}:{answer.origin.line}" in run.stderr

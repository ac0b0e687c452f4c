"""Whole programs with a known answer, run as a user would. The answers are model-labelled."""

import json
from pathlib import Path

import pytest
from harness import CASES, cli, run_preloaded, run_script, strict_json

import opscope

EXPECTED = [
    pytest.param(file.parent / name, case, id=f"{file.parent.name}/{name}")
    for file in sorted(CASES.glob("*/expected.json"))
    for name, case in json.loads(file.read_text()).items()
]
# These run in a new process, where the adapter attaches during the program's own imports.
IMPORT_THEIR_FRAMEWORK = {
    "torch_box_log.py",
    "torch_compile_acos.py",
    "tf_fit_log_loss.py",
    "tf_std_gradient.py",
    "jax_scan_euler.py",
}


@pytest.mark.parametrize(("script", "expected"), EXPECTED)
def test_case(script, expected, tmp_path):
    status = 3 if expected["verdict"] == "fault" else 0
    if script.name in IMPORT_THEIR_FRAMEWORK:
        run = run_script(script, tmp_path / "recording")
        why = cli("why", run.recording, "--json")
        assert (strict_json(why.stdout)["verdict"], why.returncode) == (expected["verdict"], status)
    else:
        run = run_preloaded(script, tmp_path / "recording", framework=expected["framework"])
    answer = opscope.open(run.recording).why()

    assert (answer.verdict, run.status) == (expected["verdict"], status), run.stderr
    if status:
        assert Path(answer.origin.file) == script
        assert answer.origin.line in expected["lines"], run.stderr
        assert expected.get("step") in (None, answer.origin.step)
        assert f"{script.name}:{answer.origin.line}" in run.stderr

"""Whole programs with a known answer, run as a user would. The answers are model-labelled."""

import json
from pathlib import Path

import pytest
from harness import CASES, cli, run_preloaded, run_script, strict_json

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
    if script.name in IMPORT_THEIR_FRAMEWORK:
        run = run_script(script, tmp_path / "recording")
    else:
        run = run_preloaded(script, tmp_path / "recording", framework=expected["framework"])
    why = cli("why", run.recording, "--json")
    answer = strict_json(why.stdout)

    status = 3 if expected["verdict"] == "fault" else 0
    assert (answer["verdict"], run.status, why.returncode) == (expected["verdict"], status, status), run.stderr
    if status:
        origin = answer["origin"]
        assert Path(origin["file"]) == script
        assert origin["line"] in expected["lines"], run.stderr
        assert expected.get("step") in (None, origin["step"])
        assert f"{script.name}:{origin['line']}" in run.stderr

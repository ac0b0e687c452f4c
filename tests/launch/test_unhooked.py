"""A framework that cannot be hooked never passes in silence, and `opscope doctor` says which can."""

import os
import sys
import venv

import pytest
from harness import ENVIRONMENT, cli, execute, write_script
from launched import TRAIN, answer_in, stand_in


def with_stand_ins(folder, *frameworks):
    paths = [str(stand_in(folder / "releases", framework)) for framework in frameworks]
    return {"PYTHONPATH": os.pathsep.join([*paths, ENVIRONMENT.get("PYTHONPATH", paths[0])]), "OPSCOPE_DEBUG": "0"}


@pytest.mark.no_framework
@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
@pytest.mark.parametrize("command", [[], ["--", sys.executable]], ids=["script", "command"])
def test_the_status_is_4_and_the_answer_says_what_to_do(tmp_path, framework, command):
    script = write_script(tmp_path, f"import {framework}; print('ran')")
    done = cli("run", "-o", tmp_path / "recording", *command, script, env=with_stand_ins(tmp_path, framework))
    (advice,) = [line for line in done.stderr.splitlines() if "opscope doctor" in line]

    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (4, "ran\n", False)
    assert f"{framework} 99.0 could not be hooked" in advice
    assert answer_in(tmp_path / "recording")["verdict"] == "unknown"


@pytest.mark.torch
def test_beside_a_model_that_was_recorded_it_rules_out_healthy_and_keeps_the_status(tmp_path):
    script = write_script(tmp_path, f"import jax, runpy; runpy.run_path({str(TRAIN)!r})['train'](2.0)", "both.py")
    done = cli("run", "-o", tmp_path / "recording", script, env=with_stand_ins(tmp_path, "jax"))

    assert (done.returncode, answer_in(tmp_path / "recording")["verdict"]) == (0, "unknown")


@pytest.mark.no_framework
@pytest.mark.parametrize(("source", "status"), [("import torch", 4), ("importlib.util.find_spec('torch')", 0)])
def test_a_python_that_cannot_load_opscope_is_named_if_it_imports_a_framework(tmp_path, source, status):
    venv.create(tmp_path / "other", symlinks=True)
    variables = with_stand_ins(tmp_path, "torch")
    write_script(tmp_path, "raise ImportError('built for another Python')", "wrapt.py")
    command = [
        python := tmp_path / "other" / "bin" / "python",
        write_script(tmp_path, f"import importlib.util; {source}"),
    ]
    done = cli("run", "-o", tmp_path / "recording", "--", *command, env=variables)

    assert done.returncode == status
    assert (f"torch ran in {python}, which cannot load opscope" in done.stderr) == bool(status)


@pytest.mark.no_framework
def test_pytest_says_so_too(tmp_path):
    write_script(tmp_path, "def test_it():\n    import jax", "test_it.py")
    done = execute(sys.executable, "-m", "pytest", "--opscope", cwd=tmp_path, env=with_stand_ins(tmp_path, "jax"))

    assert (done.returncode, "could not check test_it.py::test_it: jax 99.0" in done.stdout) == (4, True)


def rows(table):
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("|"))
    return {(framework, device, mode): result for framework, _, device, mode, result in list(cells)[2:]}


@pytest.mark.jax
def test_the_doctor_tells_what_works_from_what_does_not(tmp_path):
    variables = with_stand_ins(tmp_path, "torch", "tensorflow") | {"RANK": "1", "WORLD_SIZE": "2"}
    done = cli("doctor", env=variables, cwd=tmp_path)
    results = rows(done.stdout)

    assert (done.returncode, done.stderr, len(results)) == (4, "", 6)
    assert results["jax", "cpu", "trace"] == results["jax", "cpu", "guard"] == "ok"
    assert results["torch", "cpu", "guard"].startswith("FAILED: torch 99.0 could not be hooked")
    assert [path.name for path in tmp_path.iterdir()] == ["releases"]


@pytest.mark.thorough
@pytest.mark.torch
@pytest.mark.jax
@pytest.mark.tensorflow
def test_the_doctor_passes_all_three_frameworks():
    done = cli("doctor")

    assert (done.returncode, list(rows(done.stdout).values())) == (0, ["ok"] * 6), done.stdout
    assert f"Using the {'Python' if os.environ.get('OPSCOPE_TAP') == 'python' else 'native'} tap" in done.stdout

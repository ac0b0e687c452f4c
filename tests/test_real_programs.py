"""Models and trainers that other people wrote."""

from pathlib import Path

import pytest
from harness import fork, line_of, run_preloaded

import opscope

REAL = Path(__file__).parent / "real"
network = pytest.mark.network


def result_line(stdout):
    (line,) = [line for line in stdout.splitlines() if line.startswith("result")]
    return line


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        pytest.param("gpt2_trainer", 3, marks=network),
        pytest.param("t5_sampling", None, marks=network),
        ("lightning_model", 8),
    ],
)
def test_healthy_with_the_same_result(name, steps, tmp_path):
    script = REAL / f"{name}.py"
    status, stdout, stderr = fork("trainers", [script], tmp_path)
    assert status == 0, stderr

    for mode in ("trace", "guard"):
        run = run_preloaded(script, tmp_path / mode, "--mode", mode, framework="trainers")
        recording = opscope.open(run.recording)
        assert (run.status, recording.why().verdict) == (0, "healthy"), run.stderr
        assert result_line(run.stdout) == result_line(stdout)
        assert steps in (None, recording.run_info().steps)


@pytest.mark.parametrize("mode", ["trace", "guard"])
@pytest.mark.parametrize(
    ("name", "marker", "expected"),
    [
        pytest.param("gpt2_trainer", "planted", {"module": "transformer.h.3.mlp.act", "op": "sqrt"}, marks=network),
        pytest.param(
            "t5_sampling", ".generate(", {"module": "decoder.block.2.layer.2.DenseReluDense.wo"}, marks=network
        ),
        ("lightning_model", "planted", {"step": 5, "phase": "backward"}),
    ],
)
def test_a_planted_bug_is_named(name, marker, expected, mode, tmp_path):
    script = REAL / f"{name}.py"
    run = run_preloaded(script, tmp_path / "recording", "--mode", mode, framework="trainers", arguments=["bug"])

    origin = run.json("why")["origin"]
    assert run.status == 3
    assert (origin["file"], origin["line"]) == (str(script), line_of(script, marker))
    assert {key: origin[key] for key in expected} == expected
    if name == "t5_sampling":
        assert origin["library_frame"]["file"].endswith("modeling_t5.py")
        assert "transformers/models/t5/modeling_t5.py" in run.stderr

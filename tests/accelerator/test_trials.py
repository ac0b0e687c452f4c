"""Programs that meet what only an accelerator has. The comment in each has its answer, which is model-labelled."""

from pathlib import Path

import pytest
from harness import run_preloaded
from test_cases import MODES, assert_right

TRIALS = Path(__file__).with_name("trials")
HEALTHY = {"verdict": "healthy"}


def fault(line, phase, step=2):
    return {"verdict": "fault", "lines": [line], "phase": phase, "step": step}


# The program and its arguments, its answer, and the modes that CI has time for.
ANSWERS = [
    ("allow_backward sim", HEALTHY, "trace"),
    ("attention_lse sim", HEALTHY, ""),
    ("attention_lse sim fault", fault(10, "backward"), "guard"),
    ("attention_overflow sim 50", fault(9, "backward", 0), "trace"),
    ("attention_overflow sim 64", fault(9, "backward", 0), ""),
    ("bce_assert sim", fault(9, "forward"), "trace guard"),
    ("bce_assert sim bernoulli", fault(9, "forward"), "guard"),
    ("bce_assert cpu", fault(9, "forward"), ""),
    ("checkpoint sim", fault(12, "backward"), "guard"),
    ("checkpoint sim reentrant", fault(12, "backward"), "trace guard"),
    ("cudagraph_backward sim", HEALTHY, "guard"),
    ("fsdp2 sim", fault(16, "backward"), "guard"),
    ("memory sim other", HEALTHY, ""),
    ("step_in_backward sim", fault(14, "backward"), "guard"),
    ("step_in_backward cpu", fault(14, "backward"), ""),
    ("two_devices sim", fault(11, "backward"), "guard"),
    ("unseen_kernel sim", HEALTHY, ""),
    ("unseen_kernel sim later", fault(22, "forward"), "guard"),
    # A kernel that is no op has no line. Trace mode names the allocation that it filled, and points to the kernel.
    ("unseen_kernel sim kernel", fault(12, "forward") | {"guard_verdict": "unknown"}, "guard"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected", "mode"),
    [
        pytest.param(command, answer, mode, id=f"{command}-{mode}", marks=[] if mode in due else [pytest.mark.thorough])
        for command, answer, due in ANSWERS
        for mode in MODES
    ],
)
def test_trial(command, expected, mode, tmp_path):
    name, *arguments = command.split()
    script, recording = TRIALS / f"{name}.py", tmp_path / "recording"
    run = run_preloaded(script, recording, "--mode", mode, framework="simdevice", arguments=arguments)
    assert_right(run, expected, mode)

"""`tf.distribute`, with logical devices in one process and with real workers on loopback."""

import json
from pathlib import Path

import pytest
from harness import fork, line_of

import opscope

SCRIPT = Path(__file__).with_name("replicated.py")
WORKERS = Path(__file__).with_name("two_workers.py")


@pytest.mark.parametrize(("mode", "style"), [("trace", "eager"), ("guard", "fit")])
def test_the_replica_that_made_the_nan_is_named(tmp_path, mode, style):
    command = ["opscope", "run", "--mode", mode, "-o", "recording", SCRIPT, "mirrored", style]
    status, _, stderr = fork("tensorflow", command, tmp_path)
    why = opscope.open(tmp_path / "recording").why()
    assert status == 3, stderr
    assert (why.origin.module, why.origin.step) == ("replica_1/sequential/length", 2)
    assert (why.origin.line, why.origin.phase, why.other_harms) == (line_of(SCRIPT, "# root"), "backward", [])


@pytest.mark.parametrize(
    ("mode", "arguments", "marker"),
    [("guard", ["graph"], "# root"), ("trace", ["eager", "missing"], "# entry")],
    ids=["both hold it", "one stops while the other waits"],
)
def test_the_worker_that_made_the_nan_is_named_once_and_both_stop(tmp_path, mode, arguments, marker):
    command = [WORKERS, "run", "--mode", mode, "-o", "recording", SCRIPT, "workers", *arguments]
    _, stdout, stderr = fork("tensorflow", command, tmp_path)
    origin = opscope.open(tmp_path / "recording").why().origin
    assert json.loads(stdout.splitlines()[-1]) == [3, 3], stderr
    assert (origin.rank, origin.step, origin.line) == (1, 2, line_of(SCRIPT, marker))
    assert stderr.count(f"{SCRIPT}:{origin.line}") == 1

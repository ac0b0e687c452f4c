"""Two real processes of `jax.distributed` on loopback, with two devices each. See programs/jax_train.py."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import OPSCOPE, QUICK_COMPILING, execute, line_of

import opscope

pytestmark = [pytest.mark.jax, pytest.mark.slow]
PROGRAM = Path(__file__).with_name("programs") / "jax_train.py"
MODES = ["trace", "guard"]


def launch(*command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = QUICK_COMPILING | {"JAX_PLATFORMS": "cpu", "COORDINATOR": address, "WORLD_SIZE": "2"}
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda rank: execute(*command, env=env | {"RANK": rank}), "01"))
    stderr = "".join(rank.stderr for rank in ranks)
    assert "Traceback" not in stderr, stderr
    ends = [json.loads(line) for rank in ranks for line in rank.stdout.splitlines() if line.startswith("{")]
    assert len(ends) == 2, stderr
    weights = np.array([end["w"] for end in ends])
    return SimpleNamespace(statuses=[rank.returncode for rank in ranks], stderr=stderr, ends=ends, weights=weights)


def record(folder, mode, style, trouble, *options):
    job = launch(OPSCOPE, "run", "-o", folder / "job", "--mode", mode, *options, PROGRAM, style, trouble)
    job.recording = opscope.open(folder / "job")
    job.why = job.recording.why()
    return job


def in_both_modes(*cases, in_ci=None):
    return [
        pytest.param(mode, *case, marks=[] if (mode, at) == (in_ci, 0) else [pytest.mark.thorough])
        for at, case in enumerate(cases)
        for mode in MODES
    ]


@pytest.mark.parametrize(
    ("mode", "style", "trouble", "marker", "rank"),
    in_both_modes(
        ("auto", "zero", "# log", None),
        ("explicit", "zero", "# log", None),
        ("split", "zero", "# log", None),
        ("manual", "zero", "# log", None),
        ("pmap", "zero", "# log", None),
        ("auto", "data", "# step", 1),
        ("auto", "prepared", "# prepared", 1),
        ("eager", "zero", "# log", 1),
        in_ci="guard",
    ),
)
def test_a_fault_in_the_rows_of_one_process_is_named_and_stops_both(tmp_path, mode, style, trouble, marker, rank):
    job = record(tmp_path, mode, style, trouble)

    assert (job.statuses, job.why.verdict) == ([3, 3], "fault"), job.stderr
    assert (job.why.origin.line, job.why.origin.step) == (line_of(PROGRAM, marker), 2)
    assert job.why.origin.rank == rank or (rank is None and "does not say whose part" in job.why.gaps[0])
    assert job.stderr.count("stopped the job") == 1
    is_spoilt = style == "pmap"  # whose results are copies, which a stop does not know to put back
    assert (not np.isfinite(job.weights).all(), "Do not save the model" in job.stderr) == (is_spoilt, is_spoilt)


@pytest.mark.parametrize(
    ("mode", "style", "trouble"),
    in_both_modes(
        ("auto", "skipped"),
        ("auto", "missing"),
        ("split", "none"),
        ("manual", "skipped"),
        ("eager", "none"),
        in_ci="trace",
    ),
)
def test_a_healthy_job_is_healthy(tmp_path, mode, style, trouble):
    job = record(tmp_path, mode, style, trouble)

    assert (job.statuses, job.why.verdict, job.why.gaps) == ([0, 0], "healthy", []), job.stderr
    assert [end["steps"] for end in job.ends] == [3, 3]
    assert not any("Worth a look" in detail for detail in job.why.details)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES)
def test_a_call_that_cannot_be_replayed_gives_no_origin(tmp_path, mode):
    job = record(tmp_path, mode, "opaque", "zero")

    assert (job.statuses, job.why.verdict, job.why.harm.site.step) == ([4, 4], "unknown", 2), job.stderr
    assert "its shard_map needs the devices of other processes" in job.why.summary


@pytest.mark.thorough
def test_a_skip_that_cannot_be_replayed_does_not_stop_the_job(tmp_path):
    job = record(tmp_path, "trace", "opaque", "skipped")

    assert ([end["steps"] for end in job.ends], job.why.verdict, job.why.harm) == ([3, 3], "unknown", None), job.stderr


@pytest.mark.thorough
def test_a_watch_gets_the_rows_of_both_processes_and_changes_no_result(tmp_path):
    job = record(tmp_path, "trace", "auto", "none", "--watch", "loss_of@.*/log:0")
    logs = [tensor for tensor in job.recording.tensors(step=0, op="log") if tensor.phase == "forward"]
    rows = np.concatenate([np.random.default_rng([rank, 0]).uniform(1, 2, (4, 4)) for rank in (0, 1)])

    np.testing.assert_allclose(job.recording.value(logs[0]), np.log(rows), atol=1e-6)
    np.testing.assert_allclose(job.weights, launch(sys.executable, PROGRAM, "auto", "none").weights, rtol=1e-6)

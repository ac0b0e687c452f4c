"""Real gloo processes on loopback. Most are forked, which saves each from importing PyTorch."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import Run, execute, line_of, run_preloaded, write_script

import opscope
from opscope.analysis.catalog import Catalog
from opscope.analysis.why.fault import explain_harm
from opscope.capture.membership import membership
from opscope.recording.layout import Mark, claim_part, write_atomically
from opscope.recording.reader import Reader

PROGRAMS = Path(__file__).with_name("programs")
TRAIN = PROGRAMS / "train.py"
CLUSTER = {"worker": ["a", "b"], "chief": ["c"]}


def environment(folder, **settings):
    named = {name.upper(): str(value) for name, value in settings.items()}
    return {"GLOO_SOCKET_IFNAME": "lo", "STORE": str(folder / "store"), **named}


def train(folder, *options, start="fork", ranks=2, **settings):
    env = environment(folder, start=start, ranks=ranks, **settings)
    return run_preloaded(TRAIN, folder / "job", *options, env=env)


def born(run):
    origin = opscope.open(run.recording).why().origin
    return origin.rank, origin.step, origin.line


def endings(run):
    return [part.facts["ending"] for part in Reader(run.recording).parts]


def test_the_guilty_rank_among_four_under_ddp(tmp_path):
    run = train(tmp_path, ranks=4, wrap="hook", trouble="gradient")

    assert (run.status, born(run)) == (3, (3, 3, line_of(TRAIN, "# singular")))
    assert (run.stderr.count("It was born on rank 3"), "Traceback" in run.stderr) == (1, False)
    assert endings(run) == ["stopped"] * 4
    assert opscope.open(run.recording).run_info().gaps == []

    # Each of the others comes to the same answer from its own harm, and cannot once the guilty rank's part is lost.
    shutil.rmtree(next(run.recording.glob("*.rank-3")) / "harms")
    (description := next(run.recording.glob("*.rank-3/process.json"))).write_text(
        description.read_text().replace('"harms"', '"lost"')
    )
    answer = opscope.open(run.recording).why()
    assert (answer.origin.rank, answer.origin.line, answer.harm.site.rank) == (3, line_of(TRAIN, "# singular"), 0)
    assert [(site.op, site.rank) for site in answer.path if site.op in ("allreduce_", "received")] == [
        ("allreduce_", 3),
        ("received", 0),
    ]
    shutil.rmtree(description.parent)
    answer = opscope.open(run.recording).why()
    assert (answer.verdict, "lacks what rank 3 sent" in answer.summary) == ("unknown", True)
    assert any(gap.startswith("rank 3: nothing was recorded") for gap in answer.gaps)


@pytest.mark.parametrize(
    ("mode", "wrap", "ranks"), [("trace", "fsdp", 2), ("guard", "fsdp", 2), ("guard", "tensor", 2), ("guard", "ddp", 4)]
)
def test_the_guilty_rank_under_fsdp2_and_in_guard_mode(tmp_path, mode, wrap, ranks):
    if wrap == "fsdp" and not hasattr(pytest.importorskip("torch").cpu.Stream, "record_event"):
        pytest.skip("this release's FSDP2 does not run on a CPU")
    run = train(tmp_path, "--mode", mode, ranks=ranks, wrap=wrap, trouble="gradient")

    assert (run.status, born(run)) == (3, (ranks - 1, 3, line_of(TRAIN, "# singular")))
    assert (run.stderr.count("It was born"), "Traceback" in run.stderr) == (1, False)


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_pipeline_schedule_is_one_step_and_its_rehearsal_is_no_fault(tmp_path, mode):
    script = PROGRAMS / "pipeline.py"
    run = run_preloaded(script, tmp_path / "job", "--mode", mode, env=environment(tmp_path))

    assert (run.status, born(run)) == (3, (0, 2, line_of(script, "# singular")))


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_a_healthy_job_says_so_once_despite_constants_a_skipped_update_and_loader_workers(tmp_path, mode):
    run = train(tmp_path, "--mode", mode, wrap="view", trouble="skip")

    assert (run.status, run.stdout.count("finished")) == (0, 2)
    assert run.stderr.count("Healthy: no NaN or Inf did harm in 6 steps on 2 ranks") == 1
    assert ("skipped 1 update" in run.stderr, "Worth a look" in run.stderr) == (True, False)
    assert opscope.open(run.recording).run_info().ranks == [0, 1]


def test_a_killed_rank_is_a_named_gap_and_its_peers_are_not_blamed(tmp_path):
    run = train(tmp_path, start="process", ranks=3, trouble="kill")

    assert run.stderr.count("cannot tell, because of rank 2: the run is incomplete") == 1
    assert [ending is None for ending in endings(run)] == [False, False, True]


def test_torchrun_stops_a_blocked_peer_answers_once_and_a_restart_adds_an_attempt(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*torchrun, *rendezvous, "-m", "opscope", "run", "-o", tmp_path / "job", TRAIN]
    done = execute(*command, env=environment(tmp_path, trouble="loss"))
    run = Run(TRAIN, tmp_path / "job", done.returncode, done.stdout, done.stderr)

    assert (run.status, born(run)) == (0, (1, 3, line_of(TRAIN, "# log of zero"))), run.stderr
    assert [run.stderr.count(text) for text in ("It was born", "stopped the job", "Healthy", "by peer")] == [1, 1, 1, 0]
    assert endings(run) == ["stopped", "stopped", "finished", "finished"]
    assert opscope.open(run.recording).why(attempt=1).verdict == "healthy"


def test_ranks_that_the_program_starts_as_lightning_does_and_that_never_notice_a_lost_peer(tmp_path):
    source = """
        import os, subprocess, sys, time
        if "LOCAL_RANK" not in os.environ:
            os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE="2")
            subprocess.Popen([sys.executable, __file__, "an argument"], env=os.environ | {"LOCAL_RANK": "1"})
            import torch
            (weight := torch.zeros((), requires_grad=True)).log().backward()
            torch.optim.SGD([weight], lr=0.1).step()
        print(sys.argv[1:])
        time.sleep(600)
    """
    run = run_preloaded(write_script(tmp_path, source), tmp_path / "job")

    assert (run.status, born(run), run.stderr.count("It was born")) == (3, (0, 0, 6), 1)
    assert endings(run) == ["stopped", "stopped"]


def test_every_kind_of_collective_leads_back_to_the_rank_that_made_the_value(tmp_path):
    run = run_preloaded(PROGRAMS / "collectives.py", tmp_path / "job", env=environment(tmp_path))
    reader, expected, found = Reader(run.recording), json.loads((tmp_path / "expected.json").read_text()), {}
    catalogs = [Catalog(reader, part) for part in reader.parts]
    for name, case in expected.items():
        (harm,) = catalogs[case["reader"]].select("harms", "step = ?", case["step"])
        answer = explain_harm(catalogs[case["reader"]], harm, [])
        found[name] = case | {"guilty": None, "op": None}
        if answer:
            site = answer.origin
            found[name] |= {"guilty": site.rank, "step": site.step, "op": site.op, "id": answer.mechanism_id}

    assert (run.status, len(found) > 20) == (3, True)
    assert found == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (5, 8)),
        ({"RANK": "0", "WORLD_SIZE": "1", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, None),
        ({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),  # a batch script, outside srun
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}, (2, 3)),
        ({"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": "worker", "index": 1}})}, (2, 3)),
        ({"TF_CONFIG": "{}"}, None),
    ],
)
def test_a_rank_comes_from_its_launcher(variables, expected):
    found = membership(variables)

    assert (found and found[:2]) == expected


def test_a_rank_that_missed_an_attempt_joins_its_peers_in_the_next(tmp_path):
    names = [claim_part(tmp_path, rank, joins=True).name for rank in (0, 1, 0, 2)]
    Mark.OVER.path(tmp_path, 1).touch()
    names += [claim_part(tmp_path, rank, joins=True).name for rank in (1, 0)]

    assert [int(name[8]) for name in names] == [0, 0, 1, 1, 2, 2]


def test_jobs_that_run_at_once_keep_to_their_own_attempts(tmp_path):
    arrivals = [("a", 0), ("alone", 0), ("b", 1), ("a", 1), ("b", 0), ("a", 1), ("c", 2)]
    names = [claim_part(tmp_path, rank, joins=True, job=job).name for job, rank in arrivals]

    assert [int(name[8]) for name in names] == [0, 1, 2, 0, 2, 3, 4]


def test_processes_with_one_id_can_write_one_file_at_once(tmp_path):
    """Threads share an id, as the first processes of containers do."""
    texts = [bytes([number]) * 50_000 for number in range(4)]
    with ThreadPoolExecutor(len(texts)) as pool:
        list(pool.map(lambda text: write_atomically(tmp_path / "manifest", text), texts * 50))

    assert [path.read_bytes() in texts for path in tmp_path.iterdir()] == [True]

"""A recording outlives a kill, damage, a full disk and its own budget, and says what it lacks."""

import json
import shutil
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import CASES, ENVIRONMENT, OPSCOPE, cli, line_of, run_preloaded, strict_json, write_script

import opscope
from opscope.recording.reader import Reader


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_preloaded(
        CASES / "torch" / "torch_box_log.py", tmp_path_factory.mktemp("faulty") / "recording"
    ).recording


@pytest.fixture
def copy(faulty, tmp_path):
    return shutil.copytree(faulty, tmp_path / "copy")


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_what_ran_before_a_kill_is_on_disk(tmp_path):
    script = write_script(
        tmp_path,
        """
        import time, torch
        for _ in range(25):
            torch.ones(2)
        print("done", flush=True)
        time.sleep(600)
        """,
    )
    recording = tmp_path / "recording"
    with subprocess.Popen(
        [OPSCOPE, "run", "-o", recording, script], stdout=subprocess.PIPE, env=ENVIRONMENT
    ) as process:
        process.stdout.readline()
        time.sleep(2)
        process.kill()

    info = strict_json(cli("ri", recording, "--json").stdout)
    assert (info["ops"], info["complete"]) == (25, False)
    assert "incomplete" in cli("ri", recording).stdout
    assert Reader(recording).query("SELECT count(*) AS n FROM events") == [{"n": 25}]
    assert cli("why", recording).returncode == 4


def cut(data):
    return data[: len(data) // 2]


def flipped(data):
    return data[:40] + bytes([data[40] ^ 1]) + data[41:]


@pytest.mark.parametrize("spoil", [cut, flipped, lambda data: b""])
@pytest.mark.parametrize("table", ["events", "sites", "stacks", "frames", "files", "flows", "operands", "harms"])
def test_a_damaged_segment_is_named_and_never_leads_to_a_wrong_answer(table, spoil, copy):
    segment = max(copy.glob(f"*/{table}/*.parquet"))
    segment.write_bytes(spoil(segment.read_bytes()))

    recording = opscope.open(copy)
    info, answer = recording.run_info(), recording.why()

    assert not info.complete
    assert any(segment.name in gap for gap in info.gaps)
    assert any(segment.name in gap for gap in answer.gaps)
    if table in ("events", "operands"):
        assert answer.origin.line == 15
    else:
        assert answer.verdict == "unknown" or answer.origin.line == 15


def test_a_deleted_segment_is_noticed(copy):
    shutil.rmtree(next(copy.glob("*/harms")))
    answer = opscope.open(copy).why()
    assert answer.verdict == "unknown"
    assert "harms are missing" in answer.summary


@pytest.mark.parametrize("text", ["", "[]", '{"rows": 3, "gaps": [1], "ending": "finished"}'])
def test_a_damaged_description_leaves_the_answer(text, copy):
    next(copy.glob("*/process.json")).write_text(text)
    recording = opscope.open(copy)
    assert (recording.why().origin.line, recording.run_info().complete) == (15, False)


def test_unknown_tables_and_columns_are_ignored(copy):
    segment = max(copy.glob("*/flows/*.parquet"))
    rows = pq.ParquetFile(segment).read()
    pq.write_table(rows.append_column("mood", pa.array(["calm"] * len(rows))), segment)
    shutil.copytree(segment.parent, segment.parent.with_name("moods"))

    recording = opscope.open(copy)
    assert (recording.why().origin.line, recording.run_info().gaps) == (15, [])


@pytest.mark.parametrize("command", ["why", "ri"])
def test_what_cannot_be_read_gets_one_line(command, copy, tmp_path):
    (tmp_path / "foreign").mkdir()
    manifest = copy / "opscope.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    causes = {"absent": "does not exist", "foreign": "not an opscope recording", "copy": "newer", manifest: "is a file"}

    for path, cause in causes.items():
        done = cli(command, tmp_path / path, "--json")
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert cause in done.stderr


def test_a_failing_disk_warns_once_and_training_goes_on(run):
    done = run("""
        import resource, time, torch
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        for _ in range(2):
            for _ in range(2000):
                total = torch.randn(4).sum()
            time.sleep(1)
        print("trained")
    """)
    assert (done.status, done.stdout) == (0, "trained\n")
    assert done.stderr.count("The program goes on") == 1
    assert any("File too large" in gap for gap in done.json("ri")["gaps"])


def test_the_budget_drops_old_healthy_steps_but_keeps_ancestors_and_trends(run):
    done = run(
        """
        import torch
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1501):
            if step == 3:
                parked = torch.zeros(4).log() + 1  # born
            target = parked if step == 1500 else torch.randn(4)
            optimizer.zero_grad()
            (model(torch.randn(4)) - target).square().mean().backward()
            optimizer.step()
        """,
        *("--max-disk", "400kB", "--max-state", "0", "--watch", "Linear/addmm:0"),
    )
    answer, reader = done.json("why"), Reader(done.recording)

    assert size_of(done.recording) < 420_000
    assert (answer["origin"]["line"], answer["origin"]["step"]) == (line_of(done.script, "born"), 3)
    assert any("--max-disk" in gap for gap in answer["gaps"])
    assert done.json("ri")["complete"]
    kept = {row["seq"] for row in reader.query("SELECT seq FROM events")}
    assert {site["seq"] for site in answer["path"]} <= kept
    steps = {row["step"] for row in reader.query("SELECT DISTINCT step FROM events")}
    assert {3, 1499, 1500} <= steps
    assert 100 not in steps
    assert reader.query("SELECT count(*) AS n FROM steps") == [{"n": 1501}]
    assert reader.query("SELECT count(*) > 0 AS found FROM trends WHERE 100 BETWEEN first_step AND last_step")[0][
        "found"
    ]

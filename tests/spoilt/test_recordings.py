"""A spoilt recording gets an answer, or one line and status 2, and is never taken for healthy."""

import json
import resource
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import cli, execute

import opscope
from opscope.recording.segments import TableFiles
from spoilt import spoilers, trial
from spoilt.spoilers import ODD, STORED, edit, edit_facts

PART = "attempt-0.rank-0"


@pytest.fixture
def folder(tmp_path):
    return spoilers.copy("torch", tmp_path / "rec")


@pytest.fixture
def healthy(folder):
    shutil.rmtree(folder / PART / "harms")
    edit_facts(folder, ending="finished", rows={})
    assert opscope.open(folder).why().verdict == "healthy"
    return folder


def first(folder, table):
    return min((folder / PART / table).iterdir())


def gaps(folder):
    return " ".join(opscope.open(folder).run_info().gaps)


def test_no_spoiling_gets_a_traceback_or_hides_harm_or_acts_on_a_terminal(tmp_path):
    seeds = len(trial.RECORDINGS + trial.FOREIGN)
    done = execute(sys.executable, "-m", "spoilt.trial", tmp_path, 0, seeds, cwd=Path(__file__).parents[1])

    assert (done.returncode, done.stdout, done.stderr.count("seed ")) == (0, "", seeds), done.stderr


@pytest.mark.parametrize("column", ["inputs", "shape"])
def test_an_unchecked_cell_of_a_long_run_raises_only_our_error(column, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("opscope.recording.soundness._MOST_VALUES_CHECKED", 0)
    origin = opscope.open(folder).why().origin
    edit(folder, "events", **{column: lambda _: [None]})
    recording, errors = opscope.open(folder), []
    for call in (
        recording.why,
        lambda: list(recording.tensors()),
        lambda: recording.op(origin),
        lambda: recording.diff(STORED / "torch"),
        lambda: recording.export(tmp_path / "dump"),
        lambda: recording.report(tmp_path / "page.html", values=False),
    ):
        try:
            call()
        except opscope.OpscopeError as error:
            errors.append(str(error))
    assert any(error.startswith(f"cannot make sense of {folder}") for error in errors), errors


def test_a_wrong_argument_is_not_blamed_on_the_recording(folder):
    with pytest.raises(opscope.OpscopeError, match=r"bad arguments to tensors: .*'steps'"):
        opscope.open(folder).tensors(steps=1)


def odd(text):
    return text and text + ODD


SAMPLES = {
    "null ids": lambda at: (edit(at, "sites", name=lambda _: None), edit(at, "frames", line=lambda _: None)),
    "a step that is text": lambda at: edit(at, "events", step=lambda _: "x"),
    "wrong facts": lambda at: edit_facts(at, command=[1], options={"watch": 3, "mode": []}, started=1e300),
    "odd words": lambda at: (
        edit(at, "sites", dtype=odd, phase=odd, kind=odd, attributes=lambda _: ODD),
        edit(at, "harms", kind=odd),
        edit(at, "files", owner=odd),
    ),
    "huge steps and seqs": lambda at: (
        edit(at, "events", step=lambda step: step * 10**14, seq=lambda seq: seq * 10**12),
        edit(at, "flows", parent=lambda parent: 1 if parent is None else parent),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_command_survives(name, folder, tmp_path):
    SAMPLES[name](folder)
    lines = [line for line in trial.LINES if "PAGE" not in line]  # pages are slow, and the seeded test draws them

    assert list(trial.problems(folder, STORED / "torch", trial.subject(STORED / "torch"), tmp_path, lines)) == []


@pytest.mark.parametrize(
    ("table", "changes", "flaw"),
    [
        ("events", {"step": lambda _: "x"}, "has VARCHAR in its step column, not BIGINT"),
        ("events", {"site": lambda _: -1}, "has an impossible site"),
        ("events", {"seq": lambda _: 0}, "has two rows with one seq"),
        ("events", {"inputs": lambda _: [None]}, "has a null among its inputs"),
        ("events", {"shape": lambda _: [2**60] * 20}, "has an absurd shape"),
        ("frames", {"line": lambda _: None}, "has a row with no line"),
        ("operands", {"shape": lambda _: [0]}, "has an impossible sample_at"),
        ("harms", {"stops": lambda _: None}, "has a row with no stops"),
    ],
)
def test_a_segment_that_breaks_the_schema_is_left_out_and_named(folder, table, changes, flaw):
    edit(folder, table, **changes)
    recording = opscope.open(folder)

    assert f"{first(folder, table).name} {flaw}, and was left out" in gaps(folder)
    assert (len(recording.table(table)), recording.run_info().complete) == (0, False)


def test_wider_types_and_unknown_columns_and_keys_are_no_damage(folder):
    def widen(rows):
        rows = rows.set_column(0, "id", rows["id"].cast(pa.int64())).drop_columns(["device"])
        return rows.append_column("rank", [["x"] * len(rows)])

    for segment in list((folder / PART / "sites").iterdir()):
        spoilers.change_rows(segment, widen)
    edit_facts(folder, later=[1], gaps=[{"text": "a note", "hides_harm": False, "later": 1}])

    assert (gaps(folder), opscope.open(folder).why().origin) == ("a note", opscope.open(STORED / "torch").why().origin)


@pytest.mark.parametrize("stand_in", spoilers.STAND_INS)
@pytest.mark.parametrize("as_url", [False, True])
def test_what_stands_in_for_a_file_is_never_read(healthy, stand_in, as_url):
    spoilers.replace(first(healthy, "steps"), stand_in)
    path = healthy.as_uri() if as_url else healthy
    recording = opscope.open(path)
    assert len(recording.table("steps")) == 1 and recording.why().verdict == "unknown"

    spoilers.replace(healthy / PART / "process.json", stand_in)
    assert "process.json is missing or damaged" in gaps(path)

    spoilers.replace(healthy / "opscope.json", stand_in)
    with pytest.raises(opscope.OpscopeError):
        opscope.open(path)


@pytest.mark.parametrize("stand_in", ["a named pipe", "a link to a device"])
def test_the_command_line_answers_under_a_cap_on_memory(folder, stand_in):
    spoilers.replace(first(folder, "steps"), stand_in)
    done = cli("why", folder, preexec_fn=trial.cap_memory)

    assert (done.returncode, done.stderr) == (3, "") and "it is not a regular file" in done.stdout


def test_a_query_is_held_to_the_cap_on_address_space(folder):
    query = "SELECT current_setting('memory_limit') AS most"
    done = cli("sql", folder, query, "--json", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**40,) * 2))
    (free,) = opscope.open(folder).sql(query)["most"].to_pylist()

    assert done.returncode == 0 and json.loads(done.stdout)[0]["most"] != free


@pytest.mark.parametrize("name", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_to_slurm_no_memory_means_all(name):
    assert cli("why", STORED / "torch", env={name: "0"}).returncode == 3


def test_a_small_file_that_unpacks_to_gigabytes_is_left_out(folder):
    def repeat_one_text(rows):
        text = pa.DictionaryArray.from_arrays([0] * len(rows), ["x" * 2**24])
        return rows.drop_columns(["attributes"]).append_column("attributes", text)

    spoilers.change_rows(max((folder / PART / "sites").iterdir()), repeat_one_text)
    rows = pa.table({"id": pa.array(range(10**6)), "frames": pa.repeat([0], 10**6)})
    file = folder / PART / "stacks" / f"{100:012}-{100 + len(rows):012}.0.parquet"
    pq.write_table(rows, file, compression="zstd", use_dictionary=False, column_encoding={"id": "DELTA_BINARY_PACKED"})
    spoilers.rewrite(file, file.read_bytes())

    assert gaps(folder).count("unpacks to an absurd size") == 2


def test_a_large_kept_value_of_zeros_is_no_bomb(folder):
    shutil.rmtree(folder / PART / "tensors")
    table = TableFiles(folder / PART, "tensors")
    row = {"seq": 0, "step": 0, "dtype": "float32", "shape": [2**23], "data": bytes(2**25)}
    table.append([pa.Table.from_pylist([row] * 3, table.schema)], 0)

    assert gaps(folder) == ""


HIDINGS = {
    "harms emptied": lambda at: (
        spoilers.change_rows(first(at, "harms"), lambda rows: rows.slice(0, 0)),
        edit_facts(at, ending="finished"),
    ),
    "harms gone and uncounted": lambda at: (shutil.rmtree(at / PART / "harms"), edit_facts(at, rows={})),
    "an unknown ending": lambda at: (shutil.rmtree(at / PART / "harms"), edit_facts(at, rows={}, ending="melted")),
    "no counts": lambda at: (
        shutil.rmtree(at / PART / "harms"),
        (at / PART / "process.json").write_text('{"ending": "finished"}'),
    ),
}


@pytest.mark.parametrize("name", HIDINGS)
def test_harm_that_was_taken_out_leaves_no_healthy_run(folder, name):
    HIDINGS[name](folder)
    assert opscope.open(folder).why().verdict == "unknown"


def test_a_process_that_met_harm_is_no_mere_launcher(healthy):
    shutil.copytree(STORED / "torch" / PART, healthy / "attempt-1.rank-0")
    file = healthy / "attempt-1.rank-0" / "process.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"only_launched": True}))

    assert opscope.open(healthy).why().verdict == "fault"


@pytest.mark.parametrize("name", ["attempt-00.rank-0", f"attempt-0.rank-{2**70}"])
def test_a_folder_that_no_process_made_is_refused(folder, name):
    (folder / name).mkdir()
    with pytest.raises(opscope.OpscopeError, match="no process would take"):
        opscope.open(folder)


def test_what_no_check_foresaw_is_still_one_line(folder):
    """The events of a long run are not checked cell by cell."""
    shutil.rmtree(folder / PART / "events")
    table, seqs = TableFiles(folder / PART, "events"), pa.array(range(200_000))
    given = {"seq": seqs, "site": pa.repeat(0, len(seqs)), "step": seqs, "time": pa.array(range(len(seqs)))}
    given["inputs"] = pa.repeat(pa.scalar([None], pa.list_(pa.int64())), len(seqs))
    given["min"] = pa.array([1 / (1 + seq) for seq in range(len(seqs))])
    rows = pa.table({name: given.get(name, pa.nulls(len(seqs))) for name in table.schema.names}, table.schema)
    table.append([rows], 0)
    name = opscope.open(folder).find(0).name

    done, prompt = cli("li", folder, name, "--step", 0), cli("inspect", folder, input=f"li {name} --step 0\nri\n")

    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "cannot make sense of" in done.stderr
    assert (prompt.returncode, prompt.stderr) == (0, done.stderr) and "Framework" in prompt.stdout

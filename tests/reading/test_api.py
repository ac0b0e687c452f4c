"""The reader API, on real recordings, and on built ones for what PyTorch does not write."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import opscope
from opscope.recording.layout import claim_part
from opscope.recording.writer import Writer
from reading.programs import Recorded


def test_a_selection_acts_as_a_list(detector):
    recording = opscope.open(detector.path)
    tensors = recording.tensors(step=1)
    whole = list(tensors)
    assert len(tensors) == len(whole) > 20
    assert (tensors[-1], tensors[3:9:2], tensors[8:2:-3], tensors[5:5]) == (whole[-1], whole[3:9:2], whole[8:2:-3], [])
    assert tensors.position(whole[7]) == 7 and list(reversed(tensors)) == whole[::-1]
    assert [event.seq for event in recording.events(4, 9)] == [4, 5, 6, 7, 8]
    assert recording.find(whole[7].seq) == whole[7]


def test_a_filter_sees_each_tensor_once_with_its_value(detector):
    seen = []
    chosen = opscope.open(detector.path).tensors(op="addmm", step=0, filter=lambda *given: seen.append(given) or True)
    assert len(list(chosen)) == 2
    assert [(info.name, value is None) for info, value in seen] == [("body/addmm:0", False), ("head/addmm:0", True)]


def test_values_stacks_source_and_tables(detector):
    recording = opscope.open(detector.path)
    origin = recording.why().origin
    np.testing.assert_array_equal(recording.value(recording.find(origin.name).inputs[0]), [[0.5, 1], [2, 0]])
    assert recording.value("head/addmm:0") is None
    frame = recording.stack(origin)[-1]
    assert frame.text[frame.start : frame.end] == "torch.log(ratio)"
    assert recording.source_lines(frame.host, frame.file) == detector.script.read_text().split("\n")[:-2]
    assert [point.health for point in recording.history(origin)] == ["finite"] * 3 + ["inf", "finite"]
    assert [(point.first_step, point.last_step) for point in recording.history(origin, points=2)] == [(0, 2), (3, 4)]
    assert isinstance(steps := recording.table("steps"), pa.Table) and steps["step"].to_pylist() == [0, 1, 2, 3, 4]
    with pytest.raises(opscope.OpscopeError, match="its hosts are"):
        recording.source_lines("elsewhere", frame.file)


def test_update_takes_in_what_is_new(tmp_path):
    import torch

    with opscope.record(tmp_path / "live"):
        recording = opscope.open(tmp_path / "live")
        assert not recording.tensors()
        torch.ones(2)
    assert recording.update()
    assert [tensor.op for tensor in recording.tensors()] == ["ones"] and recording.run_info().complete
    assert not recording.update()


def test_events_that_the_disk_budget_dropped(record):
    import torch

    def program():
        torch.ones(3)
        for step in range(1500):
            torch.rand(2).mul(0).add(step).neg()
            opscope.step()

    recording = record(program, max_disk="60KB")
    early, *_, late = recording.names()
    with pytest.raises(opscope.OpscopeError, match="no longer holds"):
        recording.find(early)
    history = recording.history(late)
    assert (history[0].first_step, history[0].max, history[-1].min) == (0, 0, -1499)
    assert any(line.ops == [early] for line in recording.source(__file__).lines)
    assert "--max-disk" in Recorded(None, recording.path).text("lt")


@pytest.mark.slow
@pytest.mark.parametrize("table", ["events", "sites", "stacks", "frames", "files", "tensors"])
def test_a_damaged_table_gives_an_answer_or_one_line(detector, table, tmp_path):
    damaged = Recorded(detector.script, shutil.copytree(detector.path, tmp_path / "copy"))
    for segment in damaged.path.glob(f"*/{table}/*.parquet"):
        segment.write_bytes(segment.read_bytes()[:40])
    assert "cut or corrupt" in damaged.text("lt")
    for line in ("pt body/addmm:0", "pf", "ni body/addmm -d -t", "lo body/addmm -r", "ps train.py", "ls", "lp"):
        try:
            assert damaged.text(line)
        except opscope.OpscopeError as error:
            assert "\n" not in str(error)


@pytest.fixture
def compiled(tmp_path):
    """Two ranks that each call a graph twice, in which `check` must run before `log`. Rank 1 gets a NaN at last."""
    for rank in (0, 1):
        facts = {"gaps": [], "steps": 2, "ops": 6, "ending": "finished"}
        part = claim_part(tmp_path / "job", rank, joins=True)
        writer = Writer(part, 10**9, lambda facts=facts: facts, lambda: (set(), set()), pytest.fail)
        writer.start()
        with writer.lock:
            writer.add("files", id=0, host=f"node{rank}", path="/job/model.py", owner="user", text=None)
            writer.add("frames", id=0, file=0, function="step", line=7)
            writer.add("stacks", id=0, frames=[0, 0], user_frame=0)
            writer.add("graphs", id=0, name="step")
            for at, (op, inputs, control) in enumerate([("x", [], []), ("check", [0], []), ("log", [0], [1])]):
                writer.add(
                    "sites", id=at, name=f"a[b]/{op}:0", op=op, slot=0, dtype="float32", phase="forward", stack=0
                )
                writer.add("nodes", graph=0, position=at, site=at, inputs=inputs, control_inputs=control, shape=[2])
            for step in (0, 1):
                writer.add("calls", seq=3 * step, graph=0, step=step, finite=[True, True, not (rank and step)])
        writer.close()
    return Recorded(None, tmp_path / "job")


def test_control_edges(compiled):
    def edges(line):
        return [(row["event"]["op"], row["control"]) for row in compiled.json(line)["branches"]]

    assert edges("li a[b]/log") == [("x", False)]
    assert edges("li a[b]/log -c") == [("x", False), ("check", True)]
    assert (edges("lo a[b]/check"), edges("lo a[b]/check -c --step 0")) == ([], [("log", True)])
    assert "(control) a[b]/check:0" in compiled.text("ni a[b]/log")
    recording = opscope.open(compiled.path)
    (node,) = recording.graph_nodes(recording.graphs()[1], 2)
    assert (node.op, node.inputs, node.control_inputs) == ("log", [0], [1])


def test_ranks_and_missing_counts(compiled):
    assert [(row["step"], row["rank"]) for row in compiled.json("lt -t log")] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [(row["rank"], row["nan"]) for row in compiled.json("lt -f has_inf_or_nan")] == [(1, None)]
    assert "not finite" in compiled.text("pt a[b]/log[0] --rank 1")
    (line,), (healthy,) = (compiled.json(f"ps model.py {rank}")["lines"] for rank in ("", "--rank 0"))
    assert (line["line"], len(line["ops"]), line["health"], healthy["health"]) == (7, 3, "nan", "finite")
    assert "could not be read" in compiled.text("ps model.py")

"""Exports, as TensorFlow's reader and its monitor of NaN and Inf read them."""

import pytest
from harness import line_of

import opscope
from formats import conftest
from formats.written import marked, users_frame


def test_a_torch_recording_has_its_ops_alerts_stacks_and_source(written):
    recording, theirs = written.open("torch_recording"), written.expected["torch_export"]
    firsts = [event for event in recording.events() if not event.slot]
    assert [(ran["op"], ran["inputs"] or []) for ran in theirs["executions"]] == [(e.op, e.inputs) for e in firsts]
    assert theirs["alerts"] == [[e.op, e.nan, e.pos_inf, e.neg_inf] for e in recording.tensors(filter="has_inf_or_nan")]
    assert theirs["alerts"][0] == ["log", 3, 0, 0]
    assert len(next(ran for ran in theirs["executions"] if ran["op"] == "max")["outputs"]) == 2
    line = line_of(conftest.__file__, "# torch origin")
    assert users_frame(next(ran for ran in theirs["executions"] if ran["op"] == "log")["stack"]) == (
        conftest.__file__,
        line,
    )
    (lines,) = [lines for _, path, lines in theirs["sources"] if path == conftest.__file__]
    assert lines[line - 1].endswith("# torch origin")


def test_compiled_calls_become_graphs_and_traces(written):
    theirs = written.expected["models"]["export"]
    logs = [trace for trace in theirs["traces"] if trace["op"] == "Log"]
    assert [trace["inputs"] for trace in logs] == [["TopKV2:0"]] * 3
    assert users_frame(logs[-1]["stack"]) == marked("exported", "models.py")
    assert [trace["vector"][0] for trace in logs] == [trace["id"] for trace in logs]
    assert theirs["alerts"][0][0] == "Log"
    assert sum(ran["op"].startswith("__inference_") for ran in theirs["executions"]) == 3


@pytest.mark.parametrize("name", ["torch", "tensorflow"])
def test_an_export_opens_again_with_the_same_origin(written, name):
    before, after = (written.open(f"{name}_{form}") for form in ("recording", "export"))
    first, second = ((each.file, each.line, each.step) for each in (before.why().origin, after.why().origin))
    assert first == second
    assert after.run_info().gaps == []


def test_a_dump_that_tensorboard_hangs_on_can_be_exported(written, tmp_path):
    written.open("FULL_TENSOR").export(tmp_path)
    again = opscope.open(tmp_path)
    assert (
        again.why().origin.name == "cond/Log:0" and "FULL_TENSOR" not in again.run_info().options["tensor_debug_mode"]
    )


def test_the_command_takes_steps_and_never_overwrites(written, tmp_path):
    prompt, line = written.prompt("torch_recording"), f"export --to tfdbg2 -o {tmp_path / 'out'} --steps 2:"
    done = prompt.json(line)
    events = [event for event in written.open("torch_recording").events() if event.step == 2 and not event.slot]
    assert (done["executions"], done["traces"], len(list((tmp_path / "out").iterdir()))) == (len(events), 0, 6)
    with pytest.raises(opscope.OpscopeError, match="out is not empty; export into a new folder"):
        prompt.text(line)

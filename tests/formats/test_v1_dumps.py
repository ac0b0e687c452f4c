"""tfdbg v1 dumps that TensorFlow wrote, against its own reader."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opscope
from formats.written import assert_same_value
from opscope.formats.tfdbg.v1_files import device_name, parse_name


@pytest.mark.parametrize("name", ["v1_session", "v1_uninitialised"])
def test_tensors_and_the_graph_agree_with_tensorflow(written, name):
    recording, theirs = written.open(name), written.expected[name]
    assert sorted(event.name for event in recording.tensors()) == sorted(theirs["tensors"])
    for event in recording.tensors():
        assert event.device == theirs["tensors"][event.name]["device"]
        assert_same_value(recording.value(event), theirs["tensors"][event.name]["value"])
    for node, wanted in theirs["nodes"].items():
        op = recording.op(node)
        assert op.op == wanted["op"]
        if not any(
            theirs["nodes"][each]["op"] == "_Recv" for each in (node, *wanted["inputs"]) if each in theirs["nodes"]
        ):
            inputs = [(row.event.node, row.control) for row in op.producers.branches]
            assert inputs == [(each.partition(":")[0], False) for each in wanted["inputs"]] + [
                (each, True) for each in wanted["controls"]
            ]
        assert {row.event.node for row in op.recipients.branches if not row.control} >= set(wanted["recipients"])


def test_an_uninitialised_variable_is_neither_finite_nor_harm(written):
    recording = written.open("v1_uninitialised")
    weight = recording.find("weight:0")
    assert (weight.finite, weight.shape, weight.kept, recording.why().verdict) == (None, [2], False, "healthy")
    assert weight.uninitialised and "uninitialised" in written.prompt("v1_uninitialised").text("pt weight:0")


@pytest.mark.parametrize("name", ["v1_session", "v1_summaries"])
def test_why_follows_a_fetch_across_devices_and_says_that_there_is_no_line(written, name):
    recording = written.open(name)
    answer = recording.why()
    assert (answer.verdict, answer.origin.name, answer.origin.file) == ("fault", "layer_1/log:0", None)
    assert "as the fetch loss" in answer.summary and "no stacks" in answer.gaps[0]
    scaled = recording.find("layer_1/scaled_2")
    assert (scaled.min, scaled.max, scaled.mean, scaled.shape, scaled.kept) == (-2, 1, -0.5, [2], name == "v1_session")


def test_counts_of_nan_alone_cannot_show_an_inf(written):
    answer = written.open("v1_nan_counts").why()
    assert answer.verdict == "unknown" and "DebugNanCount" in answer.summary


def test_each_run_of_a_wrapper_is_a_step_and_a_new_one_is_taken_in(written, tmp_path):
    first, second = sorted((written.folder / "v1_runs").iterdir())
    shutil.copytree(first, tmp_path / first.name)
    recording = opscope.open(tmp_path)
    assert (recording.why().verdict, recording.update()) == ("healthy", False)
    shutil.copytree(second, tmp_path / second.name)
    assert recording.update()
    answer = recording.why()
    assert (answer.origin.name, answer.origin.step, answer.iteration) == ("while/shrink:0", 1, 2)
    assert [recording.find("while/shrink", number=at).finite for at in range(4)] == [True, True, False, False]
    assert opscope.open(second).why().origin.step == 0


def test_a_cut_file_is_named_and_hides_the_origin(written, tmp_path):
    dump = written.copy("v1_session", tmp_path)
    for path in dump.glob("*/layer_1/log_0_*"):
        path.write_bytes(path.read_bytes()[:30])
    answer = opscope.open(dump).why()
    assert answer.verdict == "unknown" and any("3 of its files are cut" in gap for gap in answer.gaps)


def test_absurd_nesting_is_refused(written, tmp_path):
    dump = written.copy("v1_summaries", tmp_path)
    next(dump.glob("_tfdbg_device_*")).joinpath(*"a" * 120).mkdir(parents=True)
    with pytest.raises(opscope.OpscopeError, match="depth of name scopes is 101, past the limit of 100"):
        opscope.open(dump)


@given(
    st.builds("{}{}".format, st.lists(st.sampled_from("az019_./-")).map("".join), st.sampled_from("a0_")),
    st.integers(0, 99),
    st.integers(0, 2**52),
    st.integers(0, 3),
)
def test_a_file_name_gives_back_any_node_name(node, slot, time, repeat):
    name = f"{node}_{slot}_DebugIdentity_{time}" + f"-{repeat}" * bool(repeat)
    assert parse_name(name) == (time, repeat, node, slot, "DebugIdentity")


@given(
    st.lists(st.one_of(st.text(max_size=3), st.sampled_from(["0", "9" * 30, "²", "-1", "\udcff", "/"]))).map("_".join)
)
def test_any_other_name_is_passed_over_or_parsed_whole(name):
    parsed = parse_name(name)
    assert parsed is None or f"_{parsed.debug_op}_" in name
    assert isinstance(device_name(name).encode(), bytes)


def test_a_device_name_keeps_its_own_underscores():
    assert device_name("_tfdbg_device_,job_my_ps,task_0,device_XLA_CPU_10") == "/job:my_ps/task:0/device:XLA_CPU:10"

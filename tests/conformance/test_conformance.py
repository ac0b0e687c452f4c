"""Holds every adapter to the same behaviour, on the programs in programs.py."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from harness import line_of

PROGRAMS = Path(__file__).with_name("programs.py")
LOGS = np.log(np.arange(1, 25, dtype="float32").reshape(4, 2, 3) / 8)


def logs_in(recording, **scope):
    return [tensor for tensor in recording.tensors(op="(?i)log$", **scope) if tensor.phase == "forward"]


@pytest.mark.parametrize(
    ("program", "marker", "step", "phase", "mechanism"),
    [
        ("log_of_zero", "# log", 2, "forward", "domain"),
        ("singular_gradient", "# sqrt", 2, "backward", "singular_gradient"),
        ("masked_row", "# softmax", 1, "forward", "masked_softmax"),
        ("bad_data", "# entry", 2, "input", "bad_data"),
        ("decoy", "# exp", 2, "forward", "overflow"),
        ("choice", "# division", 0, "forward", "domain"),
        ("read_out", "# ratio", 0, "forward", "domain"),
    ],
)
def test_a_fault_is_named_at_its_line(ran, program, marker, step, phase, mechanism):
    for way in ran.ways:
        why = ran.open(way + program).why()
        assert why.verdict == "fault", (way, why.summary)
        assert (why.origin.file, why.origin.line) == (str(PROGRAMS), line_of(PROGRAMS, marker)), way
        assert (why.origin.step, why.origin.phase, why.mechanism_id) == (step, phase, mechanism), way


def test_an_overflow_is_caught_at_its_step_though_the_sum_of_the_elements_overflowed_earlier(ran):
    for way in ran.ways:
        origin = ran.open(f"{way}sum_overflows_first").why().origin
        assert (origin.line, origin.step) == (line_of(PROGRAMS, "# growth"), 3), way


@pytest.mark.parametrize("program", ["healthy", "mask", "lowest_mask", "missing_data", "allowed"])
def test_intended_values_raise_no_alarm(ran, program):
    for way in ran.ways:
        assert ran.open(way + program).why().verdict == "healthy", way
        assert way + program in ran.notes


def test_the_answer_underlines_the_expression_and_gives_the_elements(ran):
    why = ran.open("log_of_zero").why()
    (line,), (element,) = why.source[0].lines, why.elements
    assert line[why.source[0].start : why.source[0].end] == "xp.log(x)"
    assert (element.index, element.value, list(element.inputs.values())) == ([1, 2], -np.inf, [0.0])
    assert why.harm.kind == "loss"


def test_harm_stops_the_program_unless_it_is_only_read_or_told_to_go_on(ran):
    for way in ran.ways:
        assert f"{way}log_of_zero" not in ran.notes
        assert ran.notes[f"{way}read_out"] == {"went_on": "nan"}
        assert len(ran.notes[f"{way}keep_going"]["losses"]) == 4
        assert ran.open(f"{way}keep_going").why().origin.step == 2


def test_guard_mode_gives_the_bits_of_the_plain_run(ran):
    assert ran.notes["guard-healthy"] == ran.notes["plain"]


@pytest.mark.parametrize("program", ["healthy", "mask", "missing_data"])
def test_a_healthy_guarded_run_records_its_losses_and_no_op(ran, program):
    recording = ran.open(f"guard-{program}")
    losses = recording.sql("SELECT loss FROM steps ORDER BY step")["loss"].to_pylist()
    assert losses == pytest.approx(ran.notes[f"guard-{program}"]["losses"])
    # PyTorch replays the first step whose batch, which outlives it, has a NaN.
    replayed = {2} if (ran.framework, program) == ("torch", "missing_data") else set()
    assert (recording.run_info().steps, {tensor.step for tensor in recording.tensors()}) == (4, replayed)


def test_in_guard_mode_watches_and_statistics_are_of_the_step_that_failed(ran):
    recording = ran.open("guard-watch")
    *earlier, tensor = logs_in(recording)
    assert [own.step for own in earlier] in ([], [1])  # eager ops are kept from the step before, for the causes
    assert (tensor.step, tensor.neg_inf, tensor.mean) == (2, 1, pytest.approx(LOGS[2].ravel()[:5].mean(), rel=1e-5))
    np.testing.assert_allclose(recording.value(tensor).ravel(), [*LOGS[2].ravel()[:5], -np.inf], atol=1e-6)


def test_guard_mode_checks_only_the_steps_asked_for(ran):
    assert len(ran.notes["guard-fault_outside_window"]["losses"]) == 4
    assert ran.open("guard-fault_outside_window").why().verdict == "unknown"


@pytest.mark.parametrize("ran", ["tensorflow-eager", "jax-eager"], indirect=True)
def test_on_an_accelerator_only_the_inputs_of_a_healthy_step_come_to_the_host(ran):
    assert ran.notes["batched-looks"] <= 10
    assert ran.notes["looks"] > 150
    eager, batched = (ran.open(name).tensors() for name in ("looks", "batched-looks"))
    assert [(own.name, own.step, own.finite) for own in batched] == [(own.name, own.step, own.finite) for own in eager]
    assert {own.finite for own in batched if own.dtype == "float32"} == {True}


@pytest.mark.parametrize("program", ["healthy", "stats", "watch", "window", "callbacks"])
def test_results_are_those_of_the_plain_run(ran, program):
    tolerance = 0 if ran.mode == "eager" else 1e-6
    for key in ("losses", "weights"):
        assert ran.notes[program][key] == pytest.approx(ran.notes["plain"][key], rel=tolerance, abs=0)


def test_a_tensor_has_one_name_in_every_step_and_run(ran):
    first, second = (logs_in(ran.open(program)) for program in ("healthy", "stats"))
    assert [tensor.step for tensor in first] == [0, 1, 2, 3]
    assert len({tensor.name for tensor in first + second}) == 1
    assert {(tensor.dtype, tuple(tensor.shape), tensor.finite) for tensor in first} == {("float32", (2, 3), True)}


def test_the_run_is_described(ran):
    info = ran.open("healthy").run_info()
    assert (info.framework, info.steps, info.complete, info.gaps) == (ran.framework, 4, True, [])
    assert ran.framework in info.versions


def test_counts_are_exact_where_it_went_wrong(ran):
    (tensor,) = logs_in(ran.open("log_of_zero"), step=2)
    assert (tensor.finite, tensor.nan, tensor.pos_inf, tensor.neg_inf) == (False, 0, 0, 1)


def test_a_sum_that_overflows_does_not_mark_a_tensor_as_bad(ran):
    assert not [tensor.name for tensor in ran.open("lowest_mask").tensors() if tensor.finite is False]


def test_edges_lead_from_an_op_back_to_the_data_and_on_to_the_loss(ran):
    recording = ran.open("healthy")
    (log,) = logs_in(recording, step=1)
    before = [branch.event for branch in recording.tree(log, "inputs", depth=4).branches]
    after = [branch.event for branch in recording.tree(log, "outputs", depth=1).branches]
    assert ("input", line_of(PROGRAMS, "# entry")) in [(event.phase, event.line) for event in before]
    assert line_of(PROGRAMS, "logs * w * w") in [event.line for event in after]


def test_the_weights_of_one_step_lead_back_to_the_step_before(ran):
    recording = ran.open("healthy")
    line = line_of(PROGRAMS, "logs * w * w")
    product = next(tensor for tensor in recording.tensors(step=2, phase="forward") if tensor.line == line)
    assert 1 in [branch.event.step for branch in recording.tree(product, "inputs", depth=6).branches]


def test_gradient_ops_carry_the_forward_line(ran):
    lines = {tensor.line for tensor in ran.open("singular_gradient").tensors(step=1, phase="backward")}
    assert line_of(PROGRAMS, "# sqrt") in lines


def test_only_the_steps_asked_for_are_recorded(ran):
    recording = ran.open("window")
    assert [tensor.step for tensor in logs_in(recording)] == [1, 2]
    assert recording.why().verdict == "unknown"


def test_detailed_statistics_match_numpy(ran):
    (tensor,) = logs_in(ran.open("stats"), step=3)
    expected = LOGS[3].min(), LOGS[3].max(), LOGS[3].mean(), np.linalg.norm(LOGS[3])
    assert (tensor.min, tensor.max, tensor.mean, tensor.norm) == pytest.approx(expected, rel=1e-5)
    kept = ran.open("watch").value(*logs_in(ran.open("watch"), step=3))
    assert (tensor.zeros, tensor.fingerprint) == (0, zlib.crc32(kept.tobytes()))


def test_a_watched_value_goes_to_the_recording_and_the_callback(ran):
    _, steps, _, arrays = zip(*ran.notes["watched"], strict=True)
    assert steps == (0, 1, 2, 3)
    np.testing.assert_allclose(arrays, LOGS, atol=1e-6)
    np.testing.assert_array_equal(ran.open("watch").value(*logs_in(ran.open("watch"), step=1)), np.float32(arrays[1]))


def test_a_watch_can_ask_for_a_summary_alone(ran):
    _, _, lows, arrays = zip(*ran.notes["summarised"], strict=True)
    assert (lows, arrays) == (pytest.approx(LOGS.min(axis=(1, 2)).tolist(), abs=1e-6), (None,) * 4)
    (tensor,) = logs_in(ran.open("summary"), step=0)
    assert (tensor.kept, tensor.mean) == (False, pytest.approx(LOGS[0].mean(), rel=1e-5))


def test_a_deny_pattern_takes_away_from_an_allow_pattern(ran):
    assert {tensor.op.lower() for tensor in ran.open("denied").tensors() if tensor.kept} == {"log"}


def test_callbacks_hear_of_each_op_once_and_of_each_step(ran):
    logs = [[line, step] for op, line, step in ran.notes["ops"] if op == "log"]
    assert logs == [[line_of(PROGRAMS, "# log"), step] for step in range(4)]
    assert ran.notes["steps"] == [0, 1, 2, 3]

"""What is particular to JAX, on the programs in programs.py. The conformance suite has what all frameworks share."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import line_of, once

import opscope

PROGRAMS = Path(__file__).with_name("programs.py")
ROWS = np.arange(1, 13, dtype="float32").reshape(4, 3)
MARKERS = ("unused", "looped", "squared")


@pytest.fixture
def ran(tmp_path_factory):
    """Opens `GROUP/PROGRAM`."""

    def open_program(path):
        group, name = path.split("/")
        folder = once(tmp_path_factory, "jax", PROGRAMS, group)
        notes, recording = json.loads((folder / "notes.json").read_text()), opscope.open(folder / name)
        returned, plain = notes.get(name, "stopped"), notes.get(f"{name} plain")
        return SimpleNamespace(recording=recording, why=recording.why(), returned=returned, plain=plain)

    return open_program


def at(recording, marker, **scope):
    return [tensor for tensor in recording.tensors(**scope) if tensor.line == line_of(PROGRAMS, marker)]


@pytest.mark.parametrize(
    ("program", "marker", "step", "phase", "iteration", "harm"),
    [
        ("control/scan_gradient", "# root in scan", 0, "backward", 3, "state"),
        ("control/second_loop", "# log loss", 3, "forward", None, "loss"),
        ("control/long_loop", "# late division", 0, "forward", 7000, "read_out"),
        ("control/nested_loops", "# inner log", 0, "forward", 2, "read_out"),
        ("control/branches", "# taken division", 1, "forward", None, "read_out"),
        ("control/custom_rules", "# own backward", 0, "backward", 3, "state"),
        ("control/custom_derivative", "# own derivative", 0, "backward", None, "state"),
        ("control/gradient_of_jit", "# radius", 2, "backward", None, "state"),
        ("control/loop_of_steps", "# log loss", 9, "forward", 1, "loss"),
        ("control/epochs_of_steps", "# before the first batch", 240, "forward", 60, "loss"),
        ("control/library_primitive", "# after a library's primitive", 0, "forward", None, "read_out"),
        ("control/inlined", "# inlined log", 0, "forward", None, "read_out"),
        ("control/undefined_by_jax", "# undefined density", 0, "forward", None, "read_out"),
        ("control/too_few_samples", "# no degree of freedom", 1, "forward", None, "read_out"),
        ("control/median_of_nan", "# before the median", 0, "forward", None, "read_out"),
        ("optimised/nan_lost_by_max", "# hidden from max", 0, "forward", None, "choice"),
        ("control/masks_each_step", "# closed row", 4, "forward", None, "read_out"),
        ("calls/parked_in_state", "# parked root", 1, "backward", None, "state"),
        ("calls/overflowing_moment", "# second moment", 1, "optimizer", None, "state"),
        ("calls/statistics_in_state", "# empty batch", 3, "forward", None, "state"),
        ("calls/eager_optimizer", "# eager moment", 1, "optimizer", None, "state"),
        ("calls/eager_missing_labels", "# masked too late", 0, "backward", None, "state"),
        ("calls/donated_fault", "# log loss", 2, "forward", None, "loss"),
        ("calls/ahead_of_time", "# log loss", 2, "forward", None, "loss"),
        ("calls/compound_op", "# log loss", 2, "forward", None, "loss"),
        ("calls/compound_op_ahead_of_time", "# log loss", 2, "forward", None, "loss"),
        ("devices/automatic_fault", "# log loss", 1, "forward", None, "loss"),
        ("devices/explicit_fault", "# log loss", 1, "forward", None, "loss"),
        ("devices/replica_fault", "# log loss", 1, "forward", None, "loss"),
        ("devices/manual_fault", "# log on a device", 0, "forward", 1, "read_out"),
        ("effects/callbacks", "# after callbacks", 0, "forward", 0, "read_out"),
        ("effects/printed_inside", "# printed root", 0, "forward", None, "read_out"),
        ("effects/read_by_numpy", "# read in place", 0, "forward", None, "read_out"),
        ("effects/refused_by_jax", "# refused", 0, "forward", None, "error"),
        ("effects/refused_by_checkify", "# checked root", 0, "forward", None, "error"),
        ("effects/in_a_thread", "# log loss", 1, "forward", None, "loss"),
        ("effects/cached_before", "# cached log", 0, "forward", None, "read_out"),
        ("guard/masks_each_step", "# closed row", 4, "forward", None, "read_out"),
        ("guard/loop_of_steps", "# log loss", 9, "forward", 1, "loss"),
        ("guard/donated_fault", "# log loss", 2, "forward", None, "loss"),
        ("guard/printed_once", "# log loss", 2, "forward", None, "loss"),
        ("guard/callbacks", "# after callbacks", 0, "forward", 0, "read_out"),
        ("guard/refused_by_checkify", "# checked root", 0, "forward", None, "error"),
    ],
)
def test_a_fault_is_named_at_its_line(ran, program, marker, step, phase, iteration, harm):
    why = ran(program).why
    assert (why.verdict, why.origin.file, why.origin.line) == ("fault", str(PROGRAMS), line_of(PROGRAMS, marker))
    assert (why.origin.step, why.origin.phase, why.iteration, why.harm.kind) == (step, phase, iteration, harm)


@pytest.mark.parametrize(
    "program",
    [
        "control/finished_lanes",
        "control/rejected_proposals",
        "control/rejected_trajectories",
        "control/allowed_inside",
        "calls/skipped_by_hand",
    ],
)
def test_a_nan_that_the_program_deals_with_raises_no_alarm(ran, program):
    outcome = ran(program)
    assert (outcome.why.verdict, outcome.why.gaps) == ("healthy", [])
    assert outcome.returned != "stopped"


@pytest.mark.parametrize(
    "program",
    [
        "calls/donation",
        "calls/arguments_of_every_kind",
        "devices/sharded",
        "devices/replicas",
        "devices/manual",
        "effects/random_numbers",
        "effects/own_errors",
    ],
)
def test_results_types_shardings_and_errors_are_those_of_the_plain_run(ran, program):
    outcome = ran(program)
    assert outcome.returned == outcome.plain
    assert (outcome.why.verdict, outcome.why.gaps) == ("healthy", [])


def test_a_lane_that_has_finished_keeps_its_result(ran):
    assert ran("control/finished_lanes").returned == [[0.5, 1.0, 1.0], [0, 1, 3]]


def test_a_function_that_the_program_lets_go_of_is_freed_with_its_constants(ran):
    assert ran("effects/forgotten_function").returned is True


def test_an_error_is_described_by_its_message_and_not_by_its_note(ran):
    assert "(ValueError: the reason)" in ran("effects/noted_error").why.summary


def test_a_donated_array_is_deleted(ran):
    assert ran("calls/donation").returned[1] is True


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("calls/compiled_earlier", "compiled outside the recording"),
        ("devices/partly_manual", "inside shard_map"),
        ("calls/mutable_array", "mutable arrays"),
    ],
)
def test_what_cannot_be_entered_is_one_op_and_a_gap(ran, program, reason):
    outcome = ran(program)
    assert (outcome.why.verdict, outcome.why.origin) == ("unknown", None)
    assert reason in outcome.why.summary
    assert any("one op with checked outputs" in gap for gap in outcome.recording.run_info().gaps)
    assert outcome.returned != "stopped"


def test_a_read_from_a_mutable_array_is_not_blamed(ran):
    why = ran("calls/read_from_mutable_array").why
    assert (why.verdict, why.origin) == ("unknown", None)
    assert "mutable array" in why.summary


def test_an_update_that_optax_skips_once_is_a_discard(ran):
    why = ran("calls/discarded_update").why
    assert (why.verdict, "discarded a non-finite value once" in why.details[0]) == ("healthy", True)


def test_a_nan_that_only_fused_arithmetic_makes_is_named_or_left_open(ran):
    plain, looped = ran("optimised/fused"), ran("optimised/fused_in_a_loop")
    if not plain.returned:
        pytest.skip("this processor does not fuse a multiplication and an addition")
    assert (plain.why.origin.line, plain.why.mechanism_id) == (line_of(PROGRAMS, "# fused root"), "domain")
    assert "only when compiled" in plain.why.mechanism
    assert looped.why.verdict == ("unknown" if looped.returned else "healthy")


def test_guard_mode_repeats_no_side_effect(ran):
    assert ran("guard/printed_once").returned == "step\n" * 3
    assert ran("guard/callbacks").returned == ran("effects/callbacks").returned


def test_guard_mode_gives_the_command_that_traces_a_fault_which_did_not_recur(ran):
    looped = ran("optimised/guarded_fused_in_a_loop")
    if not looped.returned:
        pytest.skip("this processor does not fuse a multiplication and an addition")
    assert (looped.why.verdict, looped.why.remedy) == ("unknown", 'To trace it: opscope.record(steps=":1")')


@pytest.mark.parametrize("program", ["one_of_many_alike", "guarded_one_of_many_alike"])
def test_arrays_that_are_summed_together_are_told_apart(ran, program):
    why = ran(f"optimised/{program}").why
    assert (why.origin.line, why.origin.step) == (line_of(PROGRAMS, "# root of each"), 2)
    assert "weights[65]" in why.harm.text


def test_a_probe_hides_no_overflow(ran):
    assert ran("optimised/overflow_in_each_shape").returned == ["inf"] * 7


def test_a_replay_treats_the_smallest_numbers_as_the_compiler_does(ran):
    outcome = ran("optimised/lowest_numbers")
    if outcome.returned != "inf":
        pytest.skip("the compiler keeps subnormal numbers here")
    assert (outcome.why.origin.line, outcome.why.mechanism_id) == (line_of(PROGRAMS, "# flushed divisor"), "domain")


def test_an_overflow_that_no_result_shows_is_still_recorded(ran):
    outcome = ran("optimised/absorbed_overflow")
    assert (outcome.why.verdict, outcome.returned) == ("healthy", [1.0] * 4)
    assert [(tensor.op, tensor.pos_inf) for tensor in at(outcome.recording, "# absorbed product")] == [
        ("matmul", 16),
        ("add", 16),
    ]


def test_a_branch_that_was_not_taken_has_no_events(ran):
    recording = ran("control/branches").recording
    assert not at(recording, "# untaken log")
    assert [tensor.step for tensor in at(recording, "# taken division", op="div")] == [0, 1]


def test_a_gradient_goes_by_its_forward_op(ran):
    why = ran("control/scan_gradient").why
    assert (why.mechanism_id, why.path[0].forward_op) == ("singular_gradient", "sqrt")
    assert why.origin.name == f"cell@{why.origin.line}/sqrt/grad/div:0"


def test_state_is_named_by_its_path_and_traced_to_the_call_that_spoiled_it(ran):
    outcome = ran("calls/parked_in_state")
    assert "state.acc_grads['dense']['kernel']" in outcome.why.harm.text
    first, last = (outcome.recording.find(site.seq).call for site in (outcome.why.origin, outcome.why.harm.site))
    assert first < last


def test_a_loss_in_a_step_that_is_skipped_does_not_stop_the_program(ran):
    assert ran("calls/discarded_update").returned is True


def test_a_count_of_skipped_updates_does_not_have_every_later_step_replayed(ran):
    outcome = ran("calls/counted_skips")
    measured = {tensor.step for tensor in at(outcome.recording, "# counted root") if tensor.max is not None}
    assert (outcome.returned, outcome.why.verdict, measured) == (1, "healthy", {0})


def test_a_total_that_holds_a_nan_does_not_have_every_later_step_replayed(ran):
    outcome = ran("calls/running_total")
    measured = {tensor.step for tensor in at(outcome.recording, "# added root", op="sqrt") if tensor.max is not None}
    assert (outcome.why.origin.op, outcome.why.origin.step, measured) == ("sqrt", 0, {1})


def test_callbacks_and_prints_run_once_though_the_call_is_replayed(ran):
    assert ran("effects/callbacks").returned == [["io"] * 3 + ["pure"] * 3, "row 1.0\n" * 3, "-inf"]


def test_a_watch_gets_each_iteration_and_results_that_nothing_uses(ran):
    recording = ran("effects/watched").recording
    (unused,), looped, squared = (at(recording, f"# {marker}", op="exp|sin|square") for marker in MARKERS)
    np.testing.assert_allclose(recording.value(unused), np.exp(ROWS[0]), rtol=1e-6)
    assert [tensor.iteration for tensor in looped] == [tensor.iteration for tensor in squared] == [0, 1, 2, 3]
    np.testing.assert_allclose([recording.value(tensor) for tensor in looped], np.sin(ROWS), atol=1e-6)
    np.testing.assert_allclose(recording.value(squared[2]), (np.sin(ROWS).sum(0) + 1) ** 8, rtol=1e-4)


def test_detailed_statistics_cover_loops_and_results_that_nothing_uses(ran):
    recording = ran("effects/detailed").recording
    means = [tensor.mean for marker in MARKERS for tensor in at(recording, f"# {marker}", op="exp|sin|square")]
    expected = np.exp(ROWS[0]), np.sin(ROWS[0]), (np.sin(ROWS).sum(0) + 1) ** 2
    assert recording.run_info().gaps == []
    assert means == pytest.approx([values.mean() for values in expected], rel=1e-5)


def test_a_watch_inside_shard_map_has_a_row_for_each_device(ran):
    recording = ran("devices/manual").recording
    first, second, _ = map(recording.value, at(recording, "# log on a device", op="log"))
    np.testing.assert_allclose(second - first, np.log(ROWS[:, 1] / ROWS[:, 0]), atol=1e-5)


def test_arguments_are_named_by_their_path_and_ops_by_their_scope_and_function(ran):
    recording = ran("effects/named").recording
    assert recording.value("apply/params['enc']['w']:0").tolist() == [2, 2, 2]
    whole, part = (recording.find(f"encoder.attention/{name}:0") for name in ("softmax", "softmax/exp"))
    assert (whole.op, part.op, whole.module) == ("softmax", "softmax", "encoder.attention")
    assert [feed.feed for feed in recording.feeds()] == ["params['enc']['w']", "x"]

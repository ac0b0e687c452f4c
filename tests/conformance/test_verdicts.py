"""Holds every adapter to the same verdicts, on the programs in verdicts.py."""

import math
import re
from pathlib import Path

import pytest
from harness import line_of

PROGRAMS = Path(__file__).with_name("verdicts.py")
EAGER = pytest.mark.parametrize("ran", ["torch-eager", "tensorflow-eager", "jax-eager"], indirect=True)


def assert_fault(ran, program, marker, step, harm, ways=None):
    for way in ways or ran.ways:
        why = ran.why(way + program)
        assert why.verdict == "fault", (way, why.summary)
        assert (why.origin.file, why.origin.line) == (str(PROGRAMS), line_of(PROGRAMS, marker)), (way, why.summary)
        assert (why.origin.step, why.harm.kind) == (step, harm), (way, why.summary)


def assert_healthy(ran, program):
    for way in ran.ways:
        why = ran.why(way + program)
        assert why.verdict == "healthy", (way, why.summary)


@pytest.mark.parametrize(
    ("program", "marker", "step", "harm"),
    [
        ("untested_loss", "# log", 2, "loss"),
        ("untested_gradient", "# sqrt", 2, "state"),
        ("finite_gradient", "# offset", 2, "loss"),
        ("no_update", "# log", 1, "loss"),
        ("only_warned", "# log", 1, "loss"),
        ("eight_skips", "# sqrt", 3, "stall"),
        ("eight_zeroed", "# log", 2, "stall"),
        ("used", "# statistic", 2, "state"),
        ("saved", "# statistic", 2, "state"),
        ("left", "# statistic", 2, "state"),
        ("ends_on_a_tensor", "# ending", 0, "error"),
        ("not_scaled", "# half", 0, "stall"),
        ("computed_mask", "# computed mask", 0, "loss"),
        ("two_sources", "# second source", 1, "loss"),
    ],
)
def test_harm_is_a_fault_at_its_origin(ran, program, marker, step, harm):
    assert_fault(ran, program, marker, step, harm)


@EAGER
@pytest.mark.parametrize(
    ("program", "marker", "step", "harm"),
    [
        ("indices_used", "# keys", 0, "choice"),
        ("commented_data", "# commented", 2, "loss"),
        ("through_a_number", "# left as a number", 0, "loss"),
    ],
)
def test_harm_in_eager_code_is_a_fault_at_its_origin(ran, program, marker, step, harm):
    assert_fault(ran, program, marker, step, harm)


@pytest.mark.parametrize(
    "program",
    [
        "seven_skips",
        "trains_again",
        "repaired",
        "reset",
        "ends_for_another_reason",
        "overflow_does_not",
        "scaled_by_hand",
    ],
)
def test_the_other_side_of_a_rule_is_healthy(ran, program):
    assert_healthy(ran, program)


@EAGER
@pytest.mark.parametrize("program", ["initial_state", "infinite_start", "stored_mask", "indices_unused", "read_mask"])
def test_starts_masks_and_unused_indices_are_healthy(ran, program):
    assert_healthy(ran, program)


@pytest.mark.parametrize(
    ("program", "marker", "count"),
    [
        ("skipped_batches", "# batch test", 2),
        ("skipped_updates", "# number test", 2),
        ("skipped_inside", "# update test", 3),
        ("cleaned", "# cleaning", 9),
        ("refused_proposal", "# proposal test", 1),
        ("filtered_metric", "# metric test", 1),
    ],
)
def test_a_discard_is_healthy_with_its_count_and_line(ran, program, marker, count):
    assert_healthy(ran, program)
    for way in ran.ways:
        assert ran.notes[way + program]["went_on"], way
        details = " ".join(ran.why(way + program).details)
        found = re.findall(r"discarded a non-finite value (once|\d+ times), at verdicts.py:(\d+)", details)
        assert found == [(f"{count} times" if count > 1 else "once", str(line_of(PROGRAMS, marker)))], (way, details)


def test_a_metric_that_is_not_filtered_is_a_fault(ran):
    for way in ran.ways:
        why = ran.why(f"{way}metric")
        assert (why.origin.line, why.harm.kind) == (line_of(PROGRAMS, "# ratio"), "read_out"), way


@pytest.mark.parametrize("program", ["untested_loss", "untested_gradient", "used", "saved"])
def test_a_stop_comes_by_the_next_step_and_leaves_finite_state(ran, program):
    for way in ran.ways:
        note = ran.notes[way + program]
        is_late = way == "batched-" or (ran.framework, way) == ("torch", "guard-")  # they look when a step ends
        assert not note["went_on"] and 3 <= note["steps"] <= 4 + is_late, (way, note)
        assert all(map(math.isfinite, note["values"])), (way, note)


@pytest.mark.parametrize("ran", ["tensorflow-graph", "tensorflow-xla", "jax-jit"], indirect=True)
@pytest.mark.parametrize("program", ["untested_loss", "finite_gradient"])
def test_a_bad_loss_stops_a_compiled_update_before_it_returns(ran, program):
    for way in ran.ways:
        assert ran.notes[way + program]["steps"] == 3, way


TAKEN_FOR_A_SAMPLER = pytest.mark.xfail(strict=True, reason="it trains a plain tensor with torch.autograd.grad")


@pytest.mark.parametrize(
    "ran", [pytest.param("torch-eager", marks=TAKEN_FOR_A_SAMPLER), "tensorflow-eager", "jax-eager"], indirect=True
)
def test_a_run_of_skips_is_stopped_after_a_hundred(ran):
    assert_fault(ran, "hundred_skips", "# log", 1, "stall")
    for way in ran.ways:
        assert ran.notes[f"{way}hundred_skips"] == {"went_on": False, "steps": 102}, way


def test_an_overflow_that_changes_a_result_is_reported_in_trace_mode(ran):
    traced = [way for way in ran.ways if way != "guard-"]
    for program in ["overflow_matters", *(["half_overflow"] if ran.mode == "eager" else [])]:
        assert_fault(ran, program, "# squares", 0, "overflow", traced)
        assert all(ran.notes[way + program]["went_on"] for way in ran.ways)


@EAGER
def test_a_nan_that_met_no_check_is_worth_a_look(ran):
    why = ran.why("only_compared")
    assert why.verdict == "healthy"
    assert any(f"verdicts.py:{line_of(PROGRAMS, '# compared')}" in detail for detail in why.details)

"""The shared rules, on runs that are built by hand."""

import math
import random

import numpy as np
import pytest
from harness import line_of

import opscope
from opscope.recording.vocabulary import Kind


def loss_of(xp, *, is_bad):
    return xp.pointwise(Kind.SQRT, np.sqrt, xp.data(-1 if is_bad else 1))  # root


def born_at(answer):
    return answer.verdict, answer.origin and answer.origin.line


def line(name):
    return line_of(__file__, f"  # {name}")


def training(bad_steps, steps, reached):
    def program(xp):
        for step in range(steps):
            loss = loss_of(xp, is_bad=step in bad_steps)
            xp.backward(loss)
            if xp.isnan(loss):  # skip
                opscope.step()
                continue
            opscope.step()
        reached.append(True)

    return program


def test_a_loss_that_nothing_tests_stops_the_program_at_the_end_of_its_step(built):
    steps = []

    def program(xp):
        for step in range(5):
            xp.backward(loss_of(xp, is_bad=step == 2))
            steps.append(step)
            opscope.step()

    assert (born_at(built(program)), steps) == (("fault", line("root")), [0, 1, 2])


def test_a_rare_skip_is_healthy_and_counted_at_its_line(built):
    answer = built(training({1, 4, 9}, 10, []))
    assert answer.verdict == "healthy"
    assert f"3 times, at test_rules.py:{line('skip')}" in answer.details[0]


@pytest.mark.parametrize(
    ("bad_steps", "steps", "verdict", "is_stopped"),
    [
        (range(3, 10), 10, "healthy", False),
        (range(3, 11), 11, "fault", False),
        (range(3, 102), 103, "healthy", False),
        (range(3, 103), 110, "fault", True),
    ],
)
def test_skips_in_a_row_are_a_fault_from_8_at_the_end_and_from_100_anywhere(
    bad_steps, steps, verdict, is_stopped, built
):
    answer = built(training(bad_steps, steps, reached := []))
    assert (answer.verdict, not reached) == (verdict, is_stopped)
    assert verdict == "healthy" or (answer.origin.step, answer.harm.kind) == (3, "stall")


def test_an_infinite_loss_that_is_compared_with_a_limit_was_tested(built):
    def program(xp):
        for step in range(3):
            energy = xp.pointwise(Kind.RECIPROCAL, np.reciprocal, xp.data(step))
            xp.backward(energy)
            xp.pointwise(Kind.OTHER, np.greater, energy, xp.data(1000))
            opscope.step()

    assert built(program).verdict == "healthy"


@pytest.mark.parametrize(
    ("then", "verdict"), [("repair", "healthy"), ("use", "fault"), ("save", "fault"), ("", "fault")]
)
def test_state_may_be_repaired_but_not_used_saved_or_left(then, verdict, built):
    def program(xp):
        opscope.step()
        xp.assign("w", weight := loss_of(xp, is_bad=True))
        if then == "use":
            xp.pointwise(Kind.MUL, np.multiply, weight, weight)
        if then == "save":
            xp.harm.saving()
        if then:
            xp.assign("w", xp.data(1))

    assert built(program).verdict == verdict


@pytest.mark.parametrize(("numerator", "verdict"), [(60_000, "fault"), (1, "healthy")])
def test_an_overflow_that_vanishes_is_a_fault_if_it_changes_the_result(numerator, verdict, built):
    def program(xp):
        square = xp.pointwise(Kind.MUL, np.square, xp.data([300, 1], "float16"))  # square
        xp.pointwise(Kind.DIV, np.divide, xp.data([numerator, 1], "float16"), square)

    assert born_at(built(program)) == (verdict, line("square") if verdict == "fault" else None)


def test_of_two_infinities_in_one_element_the_positive_one_is_blamed(built):
    def program(xp):
        mask = xp.pointwise(Kind.LOG, np.log, xp.data([0, 1]))
        scores = xp.pointwise(Kind.RECIPROCAL, np.reciprocal, xp.data([0, 1]))  # positive
        xp.backward(xp.op(Kind.SUM, np.sum, xp.pointwise(Kind.ADD, np.add, mask, scores)))

    assert born_at(built(program)) == ("fault", line("positive"))


def test_a_number_is_harm_when_read_unless_the_code_goes_on_to_filter_it(built):
    def kept(xp):
        return [float(xp.read(loss_of(xp, is_bad=True)))]

    def filtered(xp):
        scores = [float(xp.read(loss_of(xp, is_bad=True)))]
        return [score for score in scores if not math.isnan(score)]

    assert (built(kept).verdict, built(filtered).verdict) == ("fault", "healthy")


@pytest.mark.parametrize("seed", range(6))
def test_whatever_moves_mix_two_sources_the_element_that_does_harm_has_its_own_origin(seed, built):
    chance, expected = random.Random(seed), []

    def program(xp):
        first = xp.pointwise(Kind.SQRT, np.sqrt, xp.data([-1, 1, -1]))  # first
        second = xp.pointwise(Kind.LOG, np.log, xp.data([1, -1, -1]))  # second
        value, lines = first, np.array([line("first"), 0, line("first")])
        for _ in range(4):
            order = chance.sample(range(len(lines) + 3), len(lines) + 3)

            def shuffled(left, right, order=order):
                return np.concatenate([left, right])[order]

            value = xp.op(Kind.MOVE, shuffled, value, second, copies=True)
            lines = shuffled(lines, [0, line("second"), line("second")])
        at = chance.choice(np.flatnonzero(lines))
        expected.append(lines[at])
        xp.backward(xp.op(Kind.MOVE, lambda array: array[at], value, copies=True))

    assert born_at(built(program)) == ("fault", expected[0])

"""`diff` names the planted line in a refactored copy of a program, in every framework, eager and compiled."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import line_of, once

import opscope

PROGRAMS = Path(__file__).with_name("programs")
MODES = ["torch-eager", "tensorflow-eager", "tensorflow-compiled", "jax-eager", "jax-compiled"]
TOLERANCES = [None, 1e-3]


@pytest.fixture(scope="module", params=MODES)
def ran(request, tmp_path_factory):
    framework, mode = request.param.split("-")
    folder = once(tmp_path_factory, framework, PROGRAMS / "record_pairs.py", framework, mode)
    before, after = (PROGRAMS / f"{framework}_{name}.py" for name in ("before", "after"))
    return SimpleNamespace(folder=folder, before=before, after=after, recording=opscope.open(folder / "before"))


def test_two_identical_runs_are_the_same(ran):
    answer = ran.recording.diff(ran.folder / "again")
    assert (answer.verdict, answer.first, answer.gaps, answer.settings) == ("same", None, [], [])
    assert answer.counts.compared > 20
    assert answer.counts.differing == answer.counts.unmatched_a == answer.counts.unmatched_b == 0


def test_a_refactoring_alone_changes_nothing(ran):
    answer = ran.recording.diff(ran.folder / "after")
    assert (answer.verdict, answer.gaps) == ("same", [])
    assert answer.counts.unmatched_b > 0


@pytest.mark.parametrize(("bug", "cause"), [("epsilon", "attribute"), ("axis", "attribute"), ("reshape", "op")])
def test_a_planted_change_is_named_at_both_lines(ran, bug, cause):
    planted = opscope.open(ran.folder / bug)
    for rtol in TOLERANCES:
        first = ran.recording.diff(planted, rtol=rtol).first
        assert (first.a.file, first.a.line) == (str(ran.before), line_of(ran.before, f"# {bug}"))
        assert (first.b.file, first.b.line) == (str(ran.after), line_of(ran.after, f"# {bug}"))
        assert (first.cause, first.a.step) == (cause, 0)
        assert bug != "epsilon" or "is 1e-05 in A and 0.3 in B" in first.explanation


def test_a_missing_eval_is_an_op_that_only_one_run_has(ran):
    planted = opscope.open(ran.folder / "eval")
    for rtol in TOLERANCES:
        first = ran.recording.diff(planted, rtol=rtol).first
        assert (first.cause, first.a, first.b.line) == ("extra_op", None, line_of(ran.after, "# eval"))
        assert first.source_a
    swapped = planted.diff(ran.recording).first
    assert (swapped.a, swapped.b) == (first.b, None)

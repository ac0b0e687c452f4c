"""Whole programs with one silent bug each, and healthy ones that look alike. The answers are model-labelled."""

import json
import zlib
from pathlib import Path

import pytest

from checks.manual import EXAMPLES, example
from opscope.analysis.findings import CHECKS

PROGRAMS = Path(__file__).parent / "programs"
EXPECTED = json.loads((PROGRAMS / "expected.json").read_text())


def cases():
    """CI has time for each kind in TensorFlow or JAX, and a few healthy programs. The manual covers PyTorch."""
    due = {}
    for name, case in EXPECTED.items():
        turn = zlib.crc32((case["kind"] or name).encode())
        if case["kind"] and case["framework"] == ("tensorflow", "jax")[turn % 2]:
            due.setdefault(case["kind"], name)
        elif not case["kind"] and not turn % 12:
            due[name] = name
    for name, case in EXPECTED.items():
        yield pytest.param(name, case, id=name, marks=[] if name in due.values() else [pytest.mark.thorough])


@pytest.mark.parametrize(("name", "case"), list(cases()))
def test_a_program_gets_its_finding_and_no_other(name, case, check):
    done, answer = check(PROGRAMS / name, framework=case["framework"])

    assert [own["id"] for own in answer["findings"]] == [case["kind"]] * bool(case["kind"]), done.stderr
    assert "cannot make sense" not in done.stderr
    assert all(own["line"] in case["lines"] for own in answer["findings"]), done.stderr
    assert (answer["verdict"], done.status) == (
        "healthy",
        3 * any(own["certainty"] == "certain" for own in answer["findings"]),
    )


@pytest.mark.no_framework
def test_each_kind_has_an_example_in_the_manual_and_a_program_in_each_framework():
    kinds = {own.id for own in CHECKS}
    assert set(EXAMPLES) == kinds
    for framework in ("torch", "tensorflow", "jax"):
        assert {case["kind"] for case in EXPECTED.values() if case["framework"] == framework} == kinds | {None}


@pytest.mark.torch
@pytest.mark.parametrize("kind", EXAMPLES)
def test_the_manuals_wrong_example_is_found_and_its_right_one_is_quiet(kind, check):
    wrong, right = (check(example(kind, is_right=is_right))[1] for is_right in (False, True))

    assert [own["id"] for own in wrong["findings"]] == [kind]
    assert (right["findings"], [own["id"] for own in right["checks"] if not own["looked"]]) == ([], [])

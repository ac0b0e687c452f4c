"""A release that lacks a private name loses one feature, or is not recorded at all. It always goes on working."""

import json
from pathlib import Path

import pytest
from harness import line_of, once

PROGRAM = Path(__file__).with_name("lacking.py")


@pytest.fixture(params=["some", pytest.param("all", marks=pytest.mark.thorough)])
def found(request, tmp_path_factory):
    return json.loads((once(tmp_path_factory, "tensorflow", PROGRAM, request.param) / "outcomes.json").read_text())


def lacking(found, gap):
    return {name: runs for name, runs in found["names"].items() if runs["healthy"]["gaps"] == [gap]}


def test_every_missing_name_is_noticed_and_changes_no_result(found):
    assert {*lacking(found, "missing_feature"), *lacking(found, "not_hooked")} == set(found["names"])
    assert {runs["healthy"]["result"] for runs in found["names"].values()} == {found["plain"]} == {found["after"]}


def test_without_the_name_of_one_feature_the_rest_is_recorded(found):
    optional = lacking(found, "missing_feature")
    for name, runs in optional.items():
        assert runs["healthy"]["verdict"] == "healthy", name
        assert (runs["faulty"]["verdict"], runs["faulty"]["line"]) == ("fault", line_of(PROGRAM, "# the origin")), name
    for word in ("keras", "session", "dataset", "saved_model", "distribute", "checkpoint", "parallel_for"):
        assert {name for name in found["names"] if word in name} <= set(optional) != set(), word


def test_without_an_essential_name_no_run_is_called_healthy(found):
    essential = lacking(found, "not_hooked").values()
    assert {run["verdict"] for runs in essential for run in runs.values()} == {"unknown"}


def test_a_session_that_cannot_be_hooked_hides_harm_only_if_one_runs(found):
    session = found["session"]
    assert (session["verdict"], session["gaps"], session["result"]) == (
        "unknown",
        ["missing_feature", "unrecorded_run"],
        6,
    )

"""A healthy program exports the code, and gets the signals, that it would without opscope. See guest.py."""

import json
from pathlib import Path

import pytest
from harness import once


@pytest.fixture
def outcomes(tmp_path_factory):
    folder = once(tmp_path_factory, "jax", Path(__file__).with_name("guest.py"))
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_nothing_of_ours_is_exported_or_pickled(outcomes, mode):
    assert outcomes[mode] == outcomes["plain"]
    assert outcomes[mode]["marks"] == []


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_what_a_signal_handler_raises_reaches_the_program_and_nothing_runs_twice(outcomes, mode):
    reached = ["summarize", "_marks_of", "whole", "_compute", "_reader"]
    assert outcomes[f"{mode}-signals"] == {"reached": reached, "calls": 1}


def test_memory_that_the_program_has_unmapped_is_not_read(outcomes):
    assert (outcomes["held"], outcomes["late"]) == ("nan", "nan")

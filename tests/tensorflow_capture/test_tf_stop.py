"""After a stop, the programs in stopped.py find the state that they had before the failing update."""

import json
from pathlib import Path

import pytest
from harness import once

EAGER = ["adam", "statistics", "by_hand", "large", "last_step", "fused_overflow", "mirrored_eager", "loaded"]
COMPILED = ["function", "xla", "fit", "mirrored"]


@pytest.fixture
def outcomes(tmp_path_factory):
    folder = once(tmp_path_factory, "tensorflow", Path(__file__).with_name("stopped.py"))
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", EAGER + COMPILED)
def test_a_stop_puts_back_the_state_from_before_the_failing_update(outcomes, name):
    for way in ["guard", "late"] if name in EAGER else ["trace", "guard"]:
        found = outcomes[f"{way}-{name}"]
        assert found["values"] == pytest.approx(outcomes[name]["values"], rel=1e-5, nan_ok=True), way
        assert (found["stops"], found["spoilt"]) == (1, []), way
        assert found["restored"], way


def test_what_a_session_has_spoilt_is_named(outcomes):
    assert (outcomes["trace-session"]["restored"], outcomes["trace-session"]["spoilt"]) == ([], ["the variable w"])

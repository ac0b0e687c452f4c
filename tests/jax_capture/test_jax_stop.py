"""After a stop, the programs in stopped.py find the state that they had before the failing update."""

import json
from pathlib import Path

import pytest
from harness import once

EAGER = ["adam", "momentum", "by_hand", "last_step", "nnx_eager"]
COMPILED = ["donated", "in_parts", "nnx", "fit", "first_batch", "short_execution"]


@pytest.fixture
def outcomes(tmp_path_factory):
    folder = once(tmp_path_factory, "jax", Path(__file__).with_name("stopped.py"), "jax")
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("name", EAGER + COMPILED)
def test_a_stop_leaves_the_state_from_before_the_failing_update(outcomes, name):
    if "nnx" in name and name not in outcomes:
        pytest.skip("flax.nnx does not import on this release of JAX")
    for way in ["guard", "late"] if name in EAGER else ["trace", "guard"]:
        found = outcomes[f"{way}-{name}"]
        assert found["values"] == pytest.approx(outcomes[name]["values"], rel=1e-5), way
        assert (found["stops"], found["spoilt"]) == (1, []), way


def test_a_parameter_that_cannot_be_put_back_is_named(outcomes):
    assert outcomes["trace-lost"]["spoilt"] == ["the parameter ['w']"]

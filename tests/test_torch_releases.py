"""What a release of PyTorch costs by losing a private name. Each test deletes real names, in a process of its own."""

import json
from pathlib import Path

import pytest
import torch
from harness import fork, line_of

from opscope.capture.torch.transfers import TRANSFERS

PROGRAM = Path(__file__).with_name("without_names.py")
BORN = line_of(PROGRAM, "# born")
KERNELS = "library._scoped_library"
thorough = pytest.mark.thorough
pytestmark = pytest.mark.slow


@pytest.fixture
def without(tmp_path_factory):
    def outcome(*arguments):
        status, stdout, stderr = fork("torch", [PROGRAM, *arguments], tmp_path_factory.mktemp("release"))
        assert status == 0, stderr
        return json.loads(stdout)

    return outcome


def is_left_alone(outcome):
    return list(outcome["gaps"])[:1] == ["not_hooked"] and outcome["is_same"] and not outcome["is_patched"]


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("trace", "_C._current_autograd_node"),
        ("guard", "_C._functorch.is_functorch_wrapped_tensor"),
        ("guard", "nn.Module._apply"),
    ],
)
def test_without_an_essential_name_nothing_is_hooked_and_the_program_runs(without, mode, name):
    outcome = without(mode, "healthy", name)
    assert is_left_alone(outcome), outcome
    assert (outcome["verdict"], f"torch.{name}" in outcome["gaps"]["not_hooked"]) == ("unknown", True)


@pytest.mark.parametrize("mode", ["trace", "guard"])
def test_the_names_of_features_that_a_program_does_not_use_cost_it_nothing(without, mode):
    names = [
        KERNELS,
        "_C._create_graph_by_tracing",
        "_C._dynamo.eval_frame.set_eval_frame",
        "_C._nn.flatten_dense_tensors",
        "_C._storage_Use_Count",
        "_C.Future.then",
        "_dynamo.eval_frame._callback_from_stance",
        "_tensor_str._str",
        "nn.modules.module._global_forward_hooks",
        "serialization._check_save_filelike",
        *["nn.Module._apply", "_C._functorch.peek_interpreter_stack"] * (mode == "trace"),
    ]
    outcome = without(mode, "healthy", *names)
    assert (outcome["verdict"], outcome["gaps"], outcome["is_same"]) == ("healthy", {}, True)


@pytest.mark.parametrize(
    ("mode", "program", "name", "verdict"),
    [
        ("trace", "saves", "serialization._check_save_filelike", "unknown"),
        ("guard", "faulty", KERNELS, "fault"),
        ("guard", "compiled", "_dynamo.output_graph.OutputGraph.call_user_compiler", "fault"),
        pytest.param("guard", "compiled", "_C._dynamo.eval_frame.set_eval_frame", "fault", marks=thorough),
        pytest.param("guard", "compiled", "_dynamo.eval_frame._callback_from_stance", "fault", marks=thorough),
        pytest.param("trace", "compiled", "_dynamo.eval_frame._callback_from_stance", "fault", marks=thorough),
        pytest.param("trace", "prints", "_tensor_str._str", "healthy", marks=thorough),
        pytest.param("trace", "decomposes", KERNELS, "healthy", marks=thorough),
    ],
)
def test_a_feature_that_has_lost_its_name_is_a_gap_for_a_program_that_uses_it(without, mode, program, name, verdict):
    outcome = without(mode, program, name)
    assert (outcome["verdict"], outcome["line"]) == (verdict, BORN if verdict == "fault" else None)
    assert name.rpartition(".")[2] in outcome["gaps"]["missing_feature"]
    assert outcome["is_same"] or verdict == "fault"


def test_a_jit_trace_is_right_without_the_names_of_its_tracers(without):
    outcome = without("trace", "traces", "_C._create_graph_by_tracing")
    assert (outcome["verdict"], outcome["gaps"], outcome["is_same"]) == ("healthy", {}, True)


def test_each_collective_of_this_release_is_known_by_the_names_of_its_arguments():
    """Some, such as a gather into one tensor, run on no back end that a test can start."""
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("c10d::")]
    moving = [schema for schema in schemas if not schema.name.endswith(("barrier", "barrier_", "check_for_nan"))]
    assert (len(moving) > 15, {schema.name for schema in moving} - TRANSFERS.keys()) == (True, set())
    for schema in moving:
        transfer = TRANSFERS[schema.name]
        named = {transfer.input, transfer.output, transfer.sender, transfer.receiver} - {None}
        assert named <= {argument.name for argument in schema.arguments}, schema


@thorough
def test_no_missing_name_gives_a_wrong_answer(without):
    outcomes = {name: without("guard", "faulty", name) for name in without()}
    left_alone = {name for name, outcome in outcomes.items() if is_left_alone(outcome)}
    found = {name for name, outcome in outcomes.items() if outcome["line"] == BORN}
    assert {name: outcomes[name] for name in outcomes.keys() - left_alone - found} == {}
    assert min(len(left_alone), len(found)) >= 10

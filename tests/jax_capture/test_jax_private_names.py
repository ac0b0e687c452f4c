"""What each private name costs on a release that lacks it. See lacking.py."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import fork, line_of

import opscope
from opscope.recording.reader import Reader

PROGRAM = Path(__file__).with_name("lacking.py")
ESSENTIAL = [
    "pjit:_pjit_call_impl_python",
    "array:ArrayImpl",
    "interpreters.partial_eval:has_effects",
    "source_info_util:Traceback.get_traceback",
    "source_info_util:_source_info_context",
]
FEATURES = {
    "array:ArrayImpl._replace_with": "the undoing of an update",
    "array:ArrayImpl._value": "what is printed or read into Python",
    "core:trace_ctx": "losses and steps",
    "dispatch:_batched_device_put_impl": "`device_put`",
    "dispatch:check_special": "the value on which `jax_debug_nans` raises",
    "interpreters.ad:primitive_linearizations": "the factors of a derivative",
    "interpreters.partial_eval:DynamicJaxprTrace": "losses and steps",
    "interpreters.partial_eval:custom_staging_rules": "the lines of an inlined function",
}
# Other releases have a public name in their place.
OF_SOME_RELEASES = {
    "api:_vjp": "losses and steps",
    "interpreters.ad:fancy_transposes": "the lines of a custom backward rule",
}
OF_JOBS = ["distributed:global_state"]
FOR_SPEED = [
    "lib:_jax.pjit",
    "core:trace_state_clean",
    "interpreters.pxla:JitGlobalCppCacheKeys",
    "interpreters.pxla:cc_shard_arg",
    "lib:_jax.PjitFunctionCache",
    "pjit:_cpp_pjit_cache_explicit_attributes",
    "pjit:_cpp_pjit_cache_fun_only",
    "pjit:_get_fastpath_data",
    "pjit:_infer_input_type",
    "pjit:_run_python_pjit",
    "stages:DeviceAssignmentMismatchError",
    "tree_util:dispatch_registry",
]


def one_in_ci(names):
    return [pytest.param(name, marks=[pytest.mark.thorough] if at else []) for at, name in enumerate(names)]


def without(name, folder):
    status, stdout, stderr = fork("jax", [PROGRAM, name], folder, {"OPSCOPE_DEBUG": "0"})
    assert status == 0, stderr
    found = SimpleNamespace(**json.loads(stdout), why=opscope.open(folder / "recording").why())
    found.gaps = [(gap["id"], gap["text"]) for gap in Reader(folder / "recording").parts[0].facts["gaps"]]
    assert found.doubled == [2, 2]
    return found


def assert_only_loses(feature, name, found):
    ((gap, text),) = found.gaps
    assert (gap, text.partition(" cannot be recorded")[0]) == ("missing_feature", feature)
    assert f"has no jax._src.{name.replace(':', '.')}" in text


def assert_names_the_fault(found):
    assert (found.why.origin.line, found.why.origin.step) == (line_of(PROGRAM, "# singular"), 1)


@pytest.mark.parametrize("name", one_in_ci(ESSENTIAL))
def test_without_an_essential_name_jax_is_left_as_it_was(name, tmp_path):
    found = without(name, tmp_path)
    assert (found.is_patched, found.w, found.why.verdict) == (False, "[nan, nan]", "unknown")
    assert found.gaps[0][0] == "not_hooked"
    assert f"has no jax._src.{name.replace(':', '.')}" in found.gaps[0][1]


@pytest.mark.parametrize("name", one_in_ci(FEATURES))
def test_the_name_of_a_feature_costs_a_gap(name, tmp_path):
    found = without(name, tmp_path)
    assert_only_loses(FEATURES[name], name, found)
    assert_names_the_fault(found)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OF_SOME_RELEASES)
def test_a_name_of_some_releases_costs_a_gap_at_most(name, tmp_path):
    found = without(name, tmp_path)
    if found.gaps:
        assert_only_loses(OF_SOME_RELEASES[name], name, found)
    assert_names_the_fault(found)


@pytest.mark.parametrize("name", one_in_ci(FOR_SPEED))
def test_a_name_that_only_saves_time_costs_nothing_else(name, tmp_path):
    found = without(name, tmp_path)
    assert (found.is_patched, found.gaps, found.w) == (True, [], "[0.5, 0.5]")
    assert_names_the_fault(found)
    assert sorted(found.names) == sorted([*ESSENTIAL, *FEATURES, *OF_SOME_RELEASES, *OF_JOBS, *FOR_SPEED])

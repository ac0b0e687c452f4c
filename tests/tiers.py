"""A pytest plugin that marks each test by framework and as slow, and selects those that can run here."""

import math
import os
import sys
import tempfile
import zlib
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import harness
import needs
import pytest

# Patterns of test ids below tests/, for what cannot be derived.
MARKED = {
    "slow": [
        "checks/test_command.py::*",
        "checks/test_programs.py::*",
        "checks/test_spellings.py::*",
        "conformance/*",
        "diff/test_refactors.py::*",
        "distributed/test_remote.py::*",
        "distributed/test_ranks.py::test_torchrun*",
        "jax_capture/*",
        "launch/*",
        "repro/test_repro_scripts.py::*",
        "report/test_overview.py::test_a_page_stays_small*",
        "report/test_overview.py::test_a_job_with_a_killed_rank*",
        "report/test_shell.py::test_a_long_read*",
        "secrecy/test_masking.py::test_odd_text*",
        "spoilt/test_recordings.py::*",
        "tensorflow_capture/test_tf_missing_names.py::*",
        "tensorflow_capture/test_tf_strategies.py::*",
        "test_cases.py::*",
        "test_docs.py::test_the_examples_run*",
        "test_format_1.py::test_every_row*",
        "test_format_1.py::test_values_edges*",
        "test_real_programs.py::*",
        "test_runner.py::test_a_recording_is_never_overwritten*",
        "test_runner.py::test_bad_usage*",
        "test_runner.py::test_it_ends_as_under_python*",
        "test_runner.py::test_the_program_sees*",
    ],
    "thorough": [
        "accelerator/test_devices.py::test_a_back_end_whose_module*",
        "causes/test_clock.py::test_a_trainers_own_step*",
        "conformance/*tensorflow-xla*",
        "conformance/test_verdicts.py::*tensorflow-eager*",
        "conformance/test_verdicts.py::*jax-eager*",
        *(f"report/test_browser.py::*{words}*firefox*" for words in ("kind_of", "limits", "story", "library", "grows")),
        *(f"report/test_browser.py::*{words}*firefox*" for words in ("notebook", "two_runs", "phone")),
        "distributed/test_ranks.py::test_a_pipeline_schedule*",
        "launch/test_command.py::test_a_job_that_outlives*",
        "step_figures/*jax-*",
        "step_figures/*tensorflow-*",
        "tensorflow_capture/test_tf_features.py::test_compiled_calls_stay_within*",
        "test_install.py::*oldest_tensorflow*",
        "test_stop.py::test_a_rank_that_was_blocked*",
        "test_torch_guard.py::test_any_program_gets_the_answer_of_trace_mode",
    ],
    "torch": ["distributed/test_ranks.py::test_torchrun*", "test_docs.py::test_the_examples_run*"],
}
# Of these tests, CI has time for one set of parameters in so many. The others are thorough.
SAMPLED = {
    2: [
        "accelerator/test_ported_cases.py::*",
        "accelerator/test_trials.py::*",
        "causes/test_host_data.py::test_the_line_before*",
        "causes/test_programs.py::*",
        "causes/test_rules.py::test_the_causes_are*",
        "checks/test_programs.py::test_a_program_gets*",
        "conformance/test_conformance.py::test_a_fault_is_named*",
        "diff/test_refactors.py::test_two_identical*",
        "spoilt/test_recordings.py::*",
        "tensorflow_capture/test_tf_features.py::*",
        "tensorflow_capture/test_tf_stop.py::*",
        "tensorflow_capture/test_tf_watches.py::*",
        "test_real_programs.py::*",
        "test_rollback.py::*",
        "test_torch_features.py::test_results_are_unchanged",
        "test_torch_guard.py::test_the_answer_is_that*",
    ],
    3: [
        "causes/test_indices.py::*",
        "causes/test_rows.py::test_the_example_is_named*",
        "conformance/test_verdicts.py::test_harm_is_a_fault*",
        "jax_capture/test_jax_capture.py::test_a_fault_is_named*",
        "jax_capture/test_jax_stop.py::*",
        "test_torch_backlog.py::test_a_case_has*",
        "test_torch_features.py::test_the_python_tap_keeps*",
        "test_torch_guard.py::test_a_replay_can_do_without*",
    ],
}
SLOW_FIXTURES = {"browser", "stories", "written"}
# It leaves a note as well, since a test may expect a process to fail, or swallow the error.
STAND_IN = """
with open({notes!r}, "a") as notes:
    print({name!r}, file=notes)
raise ImportError("the quick tier may not import {name}")
"""
NOTES = pytest.StashKey[Path]()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only what needs no framework and is not slow")
    parser.addoption("--thorough", action="store_true", help="also run what CI has no time for")
    parser.addoption("--installed", action="store_true", help="leave out what needs a package that is not installed")


def pytest_configure(config):
    if config.option.installed:  # XLA aborts on a flag that it does not know, and only this one is in every release
        harness.QUICK_COMPILING["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if config.option.quick:
        _keep_frameworks_out(config)


def _keep_frameworks_out(config):
    """Puts a stand-in before each framework, for this process and those that it starts."""
    folder, patch = tempfile.TemporaryDirectory(prefix="no-frameworks-"), pytest.MonkeyPatch()
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
    notes = config.stash[NOTES] = Path(folder.name, "notes")
    notes.touch()
    for name in needs.FRAMEWORKS:
        Path(folder.name, f"{name}.py").write_text(STAND_IN.format(name=name, notes=str(notes)))
    patch.setattr(sys, "path", [folder.name, *sys.path])
    patch.setenv("PYTHONPATH", folder.name, prepend=os.pathsep)
    patch.setitem(harness.ENVIRONMENT, "PYTHONPATH", os.environ["PYTHONPATH"])


def pytest_ignore_collect(collection_path, config):
    if not collection_path.is_relative_to(needs.TESTS):
        return None
    is_test, absent = collection_path.match("test_*.py"), _absent_frameworks(config)
    if absent & needs.of_folder(collection_path) or (is_test and absent & needs.of_module(collection_path)):
        return True
    return True if is_test and config.option.installed and needs.missing_for(collection_path) else None


def pytest_itemcollected(item):
    name = _name_of(item)
    marks = {mark for mark, patterns in MARKED.items() if any(fnmatch(name, pattern) for pattern in patterns)}
    if item.get_closest_marker("network") or SLOW_FIXTURES.intersection(item.fixturenames):
        marks.add("slow")
    for mark in marks:
        item.add_marker(mark)
    if not item.get_closest_marker("no_framework"):
        for mark in needs.of_test(item):
            item.add_marker(mark)
    if item.get_closest_marker("torch") and needs.is_installed("torch") and os.environ.get(harness.TAP) != "python":
        item.fixturenames = ["native_tap", *item.fixturenames]
    parameters = item.callspec.params.values() if item.config.option.installed and hasattr(item, "callspec") else ()
    for program in (value for value in parameters if isinstance(value, Path) and value.suffix == ".py"):
        if missing := needs.missing_for(program):
            item.add_marker(pytest.mark.skip(reason=f"needs {' and '.join(missing)}"))


def pytest_collection_modifyitems(config, items):
    _mark_unsampled(items)
    marks = [] if config.option.thorough else ["thorough"]
    marks += [*_absent_frameworks(config), *(["slow"] if config.option.quick else [])]
    left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _mark_unsampled(items):
    """By a hash, since a stride could meet the same mode or framework each time. Every test keeps one."""
    by_test = defaultdict(list)
    for item in (own for own in items if not own.get_closest_marker("thorough")):
        by_test[_name_of(item).partition("[")[0]].append(item)
    for test, alike in by_test.items():
        every = max((n for n, patterns in SAMPLED.items() if any(fnmatch(test, own) for own in patterns)), default=1)
        for item in sorted(alike, key=lambda own: zlib.crc32(own.name.encode()))[math.ceil(len(alike) / every) :]:
            item.add_marker("thorough")


def _name_of(item):
    return f"{item.path.relative_to(needs.TESTS).as_posix()}::{item.name}"


def _absent_frameworks(config):
    if config.option.quick:
        return set(needs.FRAMEWORKS)
    return {name for name in needs.FRAMEWORKS if config.option.installed and not needs.is_installed(name)}


@pytest.fixture(autouse=True)
def frameworks_stay_out(pytestconfig):
    yield
    if (notes := pytestconfig.stash.get(NOTES, None)) and (names := sorted(set(notes.read_text().split()))):
        notes.write_text("")
        pytest.fail(f"a quick test tried to import {names[0]}; give it @pytest.mark.{names[0]}", pytrace=False)

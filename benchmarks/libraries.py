"""Runs real libraries' tests plainly and in both modes, and compares each test's outcome, peak memory and open files.

Exits with 1 if an outcome differs. A failure of opscope's own is raised, and so counts as a difference.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
from commands import OPSCOPE

PROGRAMS = Path(__file__).absolute().with_name("workloads") / "library_programs.py"
EINOPS = ["--pyargs", "einops.tests.test_layers", "einops.tests.test_examples", "einops.tests.test_einsum"]
OPTAX = ["_src.update_test", "transforms._conditionality_test", "transforms._constraining_test"]
# What pytest is given, and the variables that it needs.
SUITES = {
    "einops": (EINOPS, {"EINOPS_TEST_BACKENDS": "torch"}),
    "optax": (["--pyargs", *(f"optax.{name}" for name in OPTAX)], {}),
    "programs-torch": ([PROGRAMS, "-k", "test_torch"], {}),
    "programs-tensorflow": ([PROGRAMS, "-k", "test_tensorflow"], {"KERAS_BACKEND": "tensorflow"}),
    "programs-jax": ([PROGRAMS, "-k", "test_jax"], {"KERAS_BACKEND": "jax"}),
}
QUIET = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
POLL_SECONDS = 0.02


class Run(NamedTuple):
    outcomes: dict[str, str]
    megabytes: float
    files: int


def run(suite, mode):
    arguments, variables = SUITES[suite]
    # Some tests make NaNs on purpose.
    launcher = [sys.executable] if mode == "plain" else [*OPSCOPE, "run", "--keep-going", "--mode", mode]
    command = [*launcher, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", "--junitxml=out.xml", *arguments]
    environment = os.environ | QUIET | variables | {"OPSCOPE_DEBUG": "1", "PYTHONHASHSEED": "0"}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        watched, files = psutil.Process(child.pid), 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                files = max(files, watched.num_fds())
            time.sleep(POLL_SECONDS)
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        if child.returncode < 0 or not Path(folder, "out.xml").exists():
            log.seek(0)
            outcomes = {"the process": f"ended with {child.returncode}: {log.read()[-2000:]}"}
        else:
            outcomes = dict(map(outcome_of, ElementTree.parse(Path(folder, "out.xml")).iter("testcase")))
    return Run(outcomes, ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, files)


def outcome_of(case):
    """The test's name, and how it ended, with any result that it recorded."""
    endings = [f"{item.tag}: {item.get('message')[:300]}" for item in case if item.get("message")]
    results = [item.get("value") for item in case.iter("property")]
    return f"{case.get('classname')}.{case.get('name')}", " ".join([*(endings or ["passed"]), *results])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all of: {', '.join(SUITES)}")
    differences = []
    print("| Suite | Mode | Passed | Differ | Peak MB | Open files |\n|---|---|---|---|---|---|")
    for suite in parser.parse_args().suites or SUITES:
        plain = run(suite, "plain")
        print(f"| `{suite}` | plain | {passed(plain)} | | {plain.megabytes:.0f} | {plain.files} |", flush=True)
        for mode in ("trace", "guard"):
            ours = run(suite, mode)
            pairs = {
                name: (plain.outcomes.get(name), ours.outcomes.get(name)) for name in plain.outcomes | ours.outcomes
            }
            found = [f"{suite}, {name}\n  plain: {a}\n  {mode}: {b}" for name, (a, b) in pairs.items() if a != b]
            memory, files = ratio(ours.megabytes, plain.megabytes), ratio(ours.files, plain.files)
            print(f"| | {mode} | {passed(ours)} | {len(found)} | {memory} | {files} |", flush=True)
            differences += found
    print("", *differences, sep="\n")
    sys.exit(bool(differences))


def passed(done):
    return f"{sum(outcome.startswith('passed') for outcome in done.outcomes.values())} of {len(done.outcomes)}"


def ratio(ours, plain):
    return f"{ours:.0f} ({ours / plain:.2f}x)"


if __name__ == "__main__":
    main()

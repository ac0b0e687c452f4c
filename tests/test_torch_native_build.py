"""The native tap is built once, and without it the Python tap gives the same answer.

The fixture `native_tap` makes the real build. Here the compiler is a script that hands out what that made.
"""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from harness import ENVIRONMENT, OPSCOPE, TAP, execute, line_of, run_preloaded, write_script

import opscope
from opscope.runner import doctor
from opscope.runner.answer import python_running

pytestmark = pytest.mark.torch
TRIAL = Path(doctor.__file__).with_name("trials") / "torch_trial.py"
COPIES = 'for last; do [ "$previous" = -o ] && cp "$LIBRARY" "$last"; previous=$last; done; true'


class Machine:
    """One with an empty cache."""

    def __init__(self, folder, library):
        self.folder, self.cache, self._calls = folder, folder / "the cäche" / "opscope", folder / "calls"
        self.script = write_script(folder, TRIAL.read_text())
        self.variables = {"XDG_CACHE_HOME": str(self.cache.parent), "LIBRARY": library, TAP: ""}
        self._calls.touch()

    def install_compiler(self, does):
        compiler = write_script(self.folder, f'#!/bin/sh\necho $$ >> "{self._calls}"\n{does}\n', "compiler")
        compiler.chmod(0o755)
        self.variables["CXX"] = str(compiler)

    def compilers_started(self):
        return list(map(int, self._calls.read_text().split()))

    def cached(self):
        return sorted(path.suffix for path in self.cache.iterdir())

    def run(self, name="recording", **variables):
        """The tap that was used, and what was said of it."""
        run = run_preloaded(self.script, self.folder / name, arguments=["cpu"], env=self.variables | variables)
        recording = opscope.open(run.recording)
        assert (run.status, recording.why().origin.line) == (3, line_of(TRIAL, "# the fault")), run.stderr
        (facts,) = run.recording.rglob("process.json")
        return doctor.read_json(facts)["tap"], [line for line in run.stderr.splitlines() if " tap" in line]


@pytest.fixture
def machine(tmp_path, native_tap):
    return Machine(tmp_path, native_tap)


def test_ranks_that_start_together_build_it_once(machine):
    machine.install_compiler(COPIES)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(machine.run, "second")
        taps, said = zip(machine.run("first"), other.result(), strict=True)

    assert (taps, len(machine.compilers_started())) == (("native", "native"), 2)  # one for C, and one for C++
    (building, built) = max(said, key=len)
    assert ("takes about a minute" in building, built.startswith("opscope: built the native tap in")) == (True, True)
    assert (machine.run(), machine.cached()) == (("native", []), [".lock", ".so"])


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"PATH": "", "CXX": ""}, "there is no C++ compiler"),
        ({"CXX": "absent++ -v"}, "the compiler absent++ was not found"),
        ({"XDG_CACHE_HOME": "/dev/null"}, "Not a directory"),
        ({TAP: "fast"}, "OPSCOPE_TAP is neither native nor python"),
    ],
)
def test_the_python_tap_takes_over_with_one_line(machine, variables, reason):
    tap, (line,) = machine.run(**variables)

    assert (tap, line.startswith("opscope: using the Python tap"), reason in line) == ("python", True, True)


def test_the_python_tap_can_be_asked_for(machine):
    assert (machine.run(**{TAP: " Python\r"}), machine.cache.exists()) == (("python", []), False)


def test_a_failed_build_is_not_tried_again_until_the_doctor_does(machine):
    machine.install_compiler("echo 'no such header'; exit 1")
    (_, (_, failure)), second = machine.run("first"), machine.run("second")
    (log,) = machine.cache.glob("*.log")
    assert (second, len(machine.compilers_started())) == (("python", [failure]), 1)
    assert (str(log) in failure, "no such header" in log.read_text()) == (True, True)

    machine.install_compiler(COPIES)
    done = execute(sys.executable, *python_running("opscope.runner.torch_tap"), env=machine.variables)

    assert f"Using the native tap for PyTorch, at {machine.cache}" in done.stdout
    assert (machine.run(), machine.cached()) == (("native", []), [".lock", ".so"])


def test_a_library_that_cannot_be_loaded_is_not_kept(machine):
    machine.install_compiler(COPIES)

    assert (machine.run(LIBRARY=sys.executable)[0], machine.cached()) == ("python", [".lock", ".log"])


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.thorough)])
def test_a_killed_build_leaves_nothing(machine, ending):
    machine.install_compiler("touch part.o; exec sleep 600")
    command = [OPSCOPE, "run", "-o", machine.folder / "recording", machine.script, "cpu"]
    with subprocess.Popen(command, env=ENVIRONMENT | machine.variables, stderr=subprocess.DEVNULL) as program:
        wait_until(lambda: list(machine.cache.glob("*/part.o")))
        program.send_signal(ending)

    wait_until(lambda: machine.cached() == [".lock"] and not any(map(is_running, machine.compilers_started())))
    assert program.returncode == -ending


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(has_happened):
    for _ in range(1200):
        if has_happened():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")

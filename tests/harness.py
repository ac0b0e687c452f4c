"""Runs the real command line in real processes."""

import fcntl
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import threading
from dataclasses import dataclass
from pathlib import Path

import needs

CASES = Path(__file__).parent / "cases"
OPSCOPE = str(Path(sys.executable).with_name("opscope"))
TAP = "OPSCOPE_TAP"
# One thread each, since the tests already run side by side.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3", "OPSCOPE_DEBUG": "1"}
PRELOADED = {
    "nothing": "",
    "torch": "torch torch._dynamo opscope.capture.torch.guard.adapter",
    "simdevice": "torch torch._dynamo simdevice opscope.capture.torch.guard.adapter",
    "trainers": "transformers.trainer transformers.models.t5.modeling_t5 lightning opscope.capture.torch.guard.adapter",
    "tensorflow": "tensorflow keras opscope.capture.tensorflow.adapter",
    "jax": "jax optax flax.linen flax.nnx opscope.capture.jax.adapter",
}
# XLA still rewrites and fuses, but LLVM does not polish the result, which is most of what a tiny program costs.
_XLA_FLAGS = "backend_optimization_level=0 cpu_parallel_codegen_split_count=1"
QUICK_COMPILING = {"XLA_FLAGS": " ".join(f"--xla_{flag}" for flag in _XLA_FLAGS.split())}


def execute(*command, env=None, **options):
    words = [str(word) for word in command]
    return subprocess.run(
        words, capture_output=True, text=True, timeout=600, env=ENVIRONMENT | _with_tap(env), **options
    )


def _with_tap(env):
    """The fixture `tap` changes it from test to test."""
    return {TAP: os.environ.get(TAP, "")} | (env or {})


def cli(*arguments, **options):
    return execute(OPSCOPE, *arguments, **options)


def strict_json(text):
    def refuse(name):
        raise ValueError(f"bare {name} is not JSON")

    return json.loads(text, parse_constant=refuse)


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def line_of(path, marker):
    """The number of the one line of a file that contains `marker`."""
    (number,) = [at for at, line in enumerate(Path(path).read_text("utf-8").split("\n"), 1) if marker in line]
    return number


@dataclass
class Run:
    script: Path
    recording: Path
    status: int
    stdout: str
    stderr: str

    def json(self, command, *arguments):
        return strict_json(fork(_reader(), ["opscope", command, self.recording, *arguments, "--json"], ".")[1])


def run_script(script, recording, *options, arguments=(), **process_options):
    done = cli("run", "-o", recording, *options, script, *arguments, **process_options)
    return Run(Path(script), Path(recording), done.returncode, done.stdout, done.stderr)


def run_preloaded(script, recording, *options, framework="torch", arguments=(), env=None, input="", verb="run"):
    """Like `run_script`, in a process forked from one that has imported the framework."""
    command = ["opscope", verb, "-o", recording, *options, script, *arguments]
    return Run(Path(script), Path(recording), *fork(framework, command, Path(recording).parent, env, input))


def fork(framework, command, directory, env=None, input=""):
    """Runs opscope or a script in a forked process, and returns its status, stdout and stderr."""
    server = _fork_server(framework, threading.get_ident())
    with tempfile.TemporaryDirectory() as folder:
        stdin, *logs = streams = [Path(folder, name) for name in ("stdin", "stdout", "stderr")]
        stdin.write_text(input)
        request = {"command": command, "directory": directory, "streams": streams, "environment": _with_tap(env)}
        print(json.dumps(request, default=str), file=server.stdin, flush=True)
        return int(server.stdout.readline()), *(log.read_text() for log in logs)


def once(tmp_path_factory, framework, script, *arguments):
    """The folder that a script ran in. It runs once, however many of pytest's workers ask."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "-".join([script.stem, *arguments])
    folder.mkdir(exist_ok=True)
    with open(folder / "outcome", "a+") as outcome:
        fcntl.flock(outcome, fcntl.LOCK_EX)
        if not outcome.seek(0, os.SEEK_END):
            json.dump(fork(framework, [script, *arguments], folder), outcome)
        outcome.seek(0)
        status, _, stderr = json.load(outcome)
    assert status == 0, stderr
    return folder


def _reader():
    """Any server can read a recording, and PyTorch's is most often running already."""
    return "torch" if needs.is_installed("torch") else "nothing"


@functools.cache
def _fork_server(framework, thread):
    modules = filter(needs.is_installed, PRELOADED[framework].split())
    command = [sys.executable, Path(__file__).with_name("fork_server.py"), *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, text=True, env=ENVIRONMENT | QUICK_COMPILING, **pipes)

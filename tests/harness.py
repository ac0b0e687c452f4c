"""Runs the real command line in real processes."""

import json
import multiprocessing
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

CASES = Path(__file__).parent / "cases"
OPSCOPE = str(Path(sys.executable).with_name("opscope"))
# One thread each, since the tests already run side by side.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def execute(*command, env=None, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=600, env=ENVIRONMENT | (env or {}), **options)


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
        return strict_json(cli(command, self.recording, *arguments, "--json").stdout)


def run_script(script, recording, *options, arguments=(), **process_options):
    done = cli("run", "-o", recording, *options, script, *arguments, **process_options)
    return Run(Path(script), Path(recording), done.returncode, done.stdout, done.stderr)


def run_preloaded(script, recording):
    """Like `run_script`, in a process forked from one that has imported PyTorch, which saves seconds each time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    logs = [Path(recording).with_name(name) for name in ("stdout", "stderr")]
    process = context.Process(target=_run_in_this_process, args=(script, recording, logs))
    process.start()
    process.join()
    return Run(Path(script), Path(recording), process.exitcode, *(log.read_text() for log in logs))


def _run_in_this_process(script, recording, logs):
    import torch

    from opscope.cli import main

    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    os.chdir(recording.parent)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["opscope", "run", "-o", str(recording), str(script)]
    sys.exit(main())

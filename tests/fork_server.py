"""Imports a framework once, and then forks for each program that a test wants to run, which saves seconds each time."""

import contextlib
import gc
import importlib
import io
import json
import os
import runpy
import sys

from opscope.runner import answer, verdict
from opscope.views import answer as answering

OWN_MODULES = "cli runner.run runner.command runner.child recording.store analysis.api views.terminal views.commands"


def serve(modules):
    gc.disable()
    for module in [*modules, *(f"opscope.{name}" for name in OWN_MODULES.split())]:
        with contextlib.suppress(ImportError):  # a program that needs it will say so
            importlib.import_module(module)
    gc.freeze()  # or each child's collector would copy every page
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def ask_why_here(folder, attempt, *, for_terminal, session=None):
    """The same command, without a new interpreter. A job's answer has to survive signals, so it keeps its own."""
    if attempt is not None or (session and session.writer.failure):
        return answer.ask_why(folder, attempt, for_terminal=for_terminal, session=session)
    sys.argv, text = ["why", str(folder)], io.TextIOWrapper(io.BytesIO(), "utf-8")
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
        status = answering.main()
    text.seek(0)
    return answer.Answer(status, text.read())


def become(command, directory, streams, environment):
    os.chdir(directory)
    os.environ.update(environment)
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT if descriptor else os.O_RDONLY), descriptor)
    sys.argv, verdict.ask_why = command, ask_why_here
    if command[0] == "opscope":
        runpy.run_module("opscope", run_name="__main__")
    else:
        sys.path[0] = os.path.dirname(command[0])
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    request = serve(sys.argv[1:])
    try:
        become(**request)
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            # Tearing a framework down takes longer than most of these programs.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ending.code or 0)
        raise
    sys.stdout.flush()
    os._exit(0)

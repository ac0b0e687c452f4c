"""Imports a framework once, and then forks for each program that a test wants to run, which saves seconds each time."""

import importlib
import json
import os
import runpy
import sys


def serve(modules):
    for module in modules:
        importlib.import_module(module)
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def become(command, directory, logs, environment):
    os.chdir(directory)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = command
    if command[0] == "opscope":
        runpy.run_module("opscope", run_name="__main__")
    else:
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

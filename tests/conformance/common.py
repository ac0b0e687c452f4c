"""What the files of programs share. Each is run as `FILE FRAMEWORK MODE`."""

import importlib
import sys

import opscope
from opscope.capture.session import Session

xp, MODE = importlib.import_module(f"{sys.argv[1]}_dialect"), sys.argv[2]
NOTES = {}


def record(name, program, options):
    """Notes what the program returns, unless it is stopped or exits."""
    with opscope.record(name, **options):
        failure = None
        try:
            NOTES[name] = program()
        except SystemExit as stop:
            failure = stop
        Session.active.close(failure)  # or leaving the block would start a process to print the answer

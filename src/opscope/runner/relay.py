"""Runs a command in the place of this process, so that each signal reaches it once."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from opscope.recording.errors import file_errors

_RELAYED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGQUIT")
_SENDER_SECONDS = 0.05  # a scheduler signals a job's processes one by one
# A signal does not say whom else it was sent to. This bystander, which blocks them, tells whether it has had one too.
_WITNESS = """
import signal, sys
for number in map(int, sys.stdin):
    print(int(number in signal.sigpending() and signal.sigwait([number]) > 0), flush=True)
"""


@contextmanager
def relaying(command: list[str], environment: dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """A terminal and a scheduler signal the command themselves. Only what comes to this process alone is passed on."""
    with ExitStack() as undo:
        if os.name == "nt":
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: None))
        numbers = [getattr(signal, name) for name in _RELAYED] if os.name == "posix" else []
        witness = undo.enter_context(_start_witness(numbers)) if numbers else None
        with file_errors("run", command[0]):
            process = subprocess.Popen(command, env=environment, close_fds=False)

        def pass_on(number: int, _frame: object) -> None:
            with _blocked(numbers), suppress(ProcessLookupError):
                time.sleep(_SENDER_SECONDS)
                if not (witness and _has_had(witness, number) and os.getpgid(process.pid) == os.getpgrp()):
                    process.send_signal(number)

        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield process


def _start_witness(numbers: list[int]) -> "subprocess.Popen[bytes]":
    with _blocked(numbers):  # which it inherits
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def _has_had(witness: "subprocess.Popen[bytes]", number: int) -> bool:
    assert witness.stdin and witness.stdout
    with suppress(OSError):
        witness.stdin.write(b"%d\n" % number)
    return witness.stdout.readline() == b"1\n"


@contextmanager
def _blocked(numbers: list[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

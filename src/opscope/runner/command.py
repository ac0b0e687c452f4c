"""`opscope run -- COMMAND`: any command, whose Python processes join the recording through the start-up hook."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from opscope.capture.claim import claim_folder
from opscope.capture.membership import membership
from opscope.capture.options import Options
from opscope.capture.session import Session, warn
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.layout import parts_in
from opscope.runner.answer import ask_why
from opscope.runner.job import await_ranks, descriptions, met_harm
from opscope.runner.launch import Launch, is_supervised, supervising, take_refusals, with_launch
from opscope.runner.verdict import print_verdict

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGQUIT")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


def run_command(command: list[str], asked: str | None, options: Options) -> NoReturn:
    if (program := shutil.which(command[0])) is None:
        problem = "cannot be executed" if os.path.exists(command[0]) else "was not found"
        raise OpscopeError(f"the command {command[0]} {problem}")
    scripts = [word for word in command if word.endswith(".py") and os.path.isfile(word)]
    # On each host of a job, the same command may be recording into one folder.
    label, is_rank = Path([*scripts, program][0]).stem, bool(membership(os.environ))
    folder = claim_folder(asked, label, scripts, is_rank=is_rank, is_shared=is_supervised)
    earlier = {part for part, facts in descriptions(folder).items() if facts.get("ending")}
    with supervising(folder) as mark:
        status = _wait_for(command, with_launch(os.environ, Launch(folder, options, True, mark).packed()))
        _note_refusals(folder, options, command)
    _await_other_hosts(folder)
    status = _answer(folder, earlier) or status
    if status < 0:  # as a shell script must see, to stop at Ctrl-C
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    with file_errors("run", command[0]):
        process = subprocess.Popen(command, env=environment, close_fds=False)

    def pass_on(number: int, _frame: object) -> None:
        if not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _has_keyboard()):  # which has told it too
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _has_keyboard() -> bool:
    if os.name == "nt":
        return True
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _note_refusals(folder: Path, options: Options, command: list[str]) -> None:
    """In a part of this process's own, since those processes could write none."""
    if refusals := take_refusals(folder):
        session = Session(folder, options, command, sys._getframe(), is_launcher=True)
        with file_errors("record into", folder):
            session.take_part(None)
        for refusal in refusals:
            session.not_hooked(refusal)
        session.close(None)


def _await_other_hosts(folder: Path) -> None:
    """Their ranks of the latest job end at about the time that this host's do."""
    for attempt, _, part in parts_in(folder)[-1:]:
        peers = descriptions(folder, [attempt])
        if "world_size" in peers.get(part, {}) and any(facts.get("ending") for facts in peers.values()):
            await_ranks(folder, attempt, len(peers))


def _answer(folder: Path, earlier: set[Path]) -> int | None:
    """For the processes of this command, where the recording also holds those of an earlier one."""
    described = descriptions(folder)
    own = [(attempt, described.get(part, {})) for attempt, _, part in parts_in(folder) if part not in earlier]
    if not own:
        ask_why(folder, None, for_terminal=False)  # for the copy that it leaves
        warn("cannot tell: no Python process under the command ran a PyTorch, TensorFlow or JAX model.")
        return None
    harmed = [attempt for attempt, facts in own if met_harm(facts)]
    attempt = [*harmed, own[-1][0]][0] if earlier else None
    return print_verdict(folder, attempt, [facts for _, facts in own], None)

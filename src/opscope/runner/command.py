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
from opscope.runner.relay import relaying
from opscope.runner.strays import Strays
from opscope.runner.verdict import print_verdict

_LOOK_SECONDS = 0.5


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
        environment, strays = with_launch(os.environ, Launch(folder, options, True, mark).packed()), Strays()
        with relaying(command, environment) as process:
            while (status := _wait(process)) is None:
                strays.look()
        _note_unhooked(folder, options, command, [*take_refusals(folder), *strays.texts])
    _await_other_hosts(folder)
    status = _answer(folder, earlier) or status
    if status < 0:  # as a shell script must see, to stop at Ctrl-C
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _wait(process: "subprocess.Popen[bytes]") -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return process.wait(_LOOK_SECONDS)
    return None


def _note_unhooked(folder: Path, options: Options, command: list[str], refusals: list[str]) -> None:
    """In a part of this process's own, since those processes could write none."""
    if refusals:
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
        warn("cannot tell, because no process under the command was seen to run a PyTorch, TensorFlow or JAX model.")
        return None
    harmed = [attempt for attempt, facts in own if met_harm(facts)]
    attempt = [*harmed, own[-1][0]][0] if earlier else None
    return print_verdict(folder, attempt, [facts for _, facts in own], None)

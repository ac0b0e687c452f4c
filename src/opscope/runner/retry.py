"""`opscope retry`: today's program, in this process, for as long as it takes to run the saved step."""

import json
import multiprocessing
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict
from os import _exit
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from opscope.capture.adapters import attach_on_import
from opscope.capture.claim import claim_folder
from opscope.capture.options import Options
from opscope.capture.retry.trial import Trial
from opscope.capture.session import Session, warn
from opscope.capture.sources import known_sources
from opscope.capture.stop import FAULT, UNKNOWN
from opscope.recording.errors import OpscopeError, file_errors, surprises
from opscope.recording.facts import read_facts
from opscope.recording.layout import ANSWER_JSON, PROCESS, parts_in, read_json
from opscope.recording.parts import find_recording
from opscope.recording.printable import printable
from opscope.recording.saved_step import DESCRIPTION, FOLDER, GROUPS, Findings, read_description, tensor_file
from opscope.recording.vocabulary import GapId
from opscope.runner.answer import start_opscope
from opscope.runner.run import report
from opscope.runner.script import Program
from opscope.runner.shield import Shield


class _Refusal(Exception):
    """Why the step cannot be retried at all."""


class _Recorded(NamedTuple):
    part: Path
    attempt: int
    rank: int
    facts: dict[str, Any]
    saved: dict[str, Any]


def retry(path: str, asked: str | None, words: list[str]) -> int:
    """Returns only if it refuses."""
    if "://" in path:
        raise OpscopeError(f"retry reads a local folder, so copy {path} into one")
    recording = find_recording(Path(path)).absolute()
    try:
        recorded = _recorded(recording)
    except _Refusal as refusal:
        warn(f"cannot retry the step, because {refusal}.")
        return UNKNOWN
    program = _program(words) if words else _recorded_program(recorded.facts, recording)
    directory = os.getcwd() if words else _directory(program, recorded.facts)
    home = os.getcwd()
    os.chdir(directory)
    program.check()
    sources = [*known_sources([os.path.abspath(program.target)], None), str(recorded.part / PROCESS)]
    os.chdir(home)
    folder = claim_folder(asked, "retry", sources, is_rank=False, is_shared=lambda _: False)
    os.chdir(directory)
    warn(f"retrying step {recorded.saved['step']} with {shlex.join(program.command)}")
    _run(program, recording, recorded, folder, str(folder).removeprefix(os.path.join(home, "")))


def _recorded(recording: Path) -> _Recorded:
    """The process in which the value was born."""
    parts = [(attempt, rank, part, read_facts(part / PROCESS) or {}) for attempt, rank, part in parts_in(recording)]
    answer = read_json(recording / ANSWER_JSON) or {}
    origin = answer["origin"] if isinstance(answer.get("origin"), dict) else {}
    harmed = [own for own in parts if own[3].get("rows", {}).get("harms") or own[3].get("alarms")]
    if not harmed:
        raise OpscopeError(f"{recording} holds no fault, so there is no step to retry")
    guilty = [own for own in parts if own[:2] == (origin.get("attempt"), origin.get("rank"))] or harmed
    if guilty[1:]:
        raise _Refusal("several processes met harm, and the recording does not say in which it was born")
    attempt, rank, part, facts = guilty[0]
    if (saved := read_description(part)) is None:
        if (part / FOLDER / DESCRIPTION).exists():
            raise OpscopeError(f"{part / FOLDER / DESCRIPTION} is damaged")
        reasons = [
            gap["text"].partition("because ")[2] for gap in facts.get("gaps", ()) if gap["id"] == GapId.STEP_NOT_SAVED
        ]
        raise _Refusal(next(filter(None, reasons), None) or _why_unsaved(facts))
    with surprises(part / FOLDER):
        if saved["left_out"]:
            reason = f"--max-state left out {' and '.join(saved['left_out'])}"
        elif saved["is_spawned"]:
            reason = "it ran in a process that multiprocessing started, which cannot be started alone"
        else:
            reason = next(iter(saved["lacks"]), "")
        int(saved["step"]), dict(saved["files"]), list(saved["doubts"])
    if reason:
        raise _Refusal(reason)
    if missing := [path for group in GROUPS if not (path := tensor_file(part, group)).is_file()]:
        raise OpscopeError(f"{missing[0]} is missing")
    return _Recorded(part, attempt, rank, facts, saved)


def _why_unsaved(facts: dict[str, Any]) -> str:
    if facts.get("ending") != "stopped":
        return "a step is saved only when opscope stops the run"
    if facts.get("framework") != "torch":
        return (
            "none was saved: that takes Keras's `fit` on one device, or a jitted JAX function that holds the gradient"
        )
    return "none was saved: the harm came before any call of a module, or the run had --max-state 0 or an older opscope"


def _program(words: list[str]) -> Program:
    if words == ["-m"]:
        raise OpscopeError("-m needs a MODULE")
    is_module = words[0] == "-m"
    return Program(words[is_module], words[is_module + 1 :], is_module)


def _recorded_program(facts: dict[str, Any], recording: Path) -> Program:
    """A recording may be anybody's, so it can name only code of the user's own."""
    ask = "so give the command: opscope retry REC SCRIPT [ARGS...]"
    if facts.get("command_masked"):
        raise OpscopeError(f"a credential was masked in the recorded command, {ask}")
    program = _program(facts.get("command") or [""])
    base = Path(
        _directory(program, facts), program.target.replace(".", os.sep) if program.is_module else program.target
    )
    script = Path(os.path.realpath(base if base.exists() or not program.is_module else f"{base}.py"))
    is_foreign = script.is_relative_to(os.path.realpath(recording)) or script.is_relative_to(sys.base_prefix + "/lib")
    if not program.target or not script.exists() or is_foreign or "site-packages" in script.parts:
        raise OpscopeError(f"the recorded command's {program.target!r} is no script of yours here, {ask}")
    return program


def _directory(program: Program, facts: dict[str, Any]) -> str:
    """The present one if it has the script, as a copy of the project would."""
    is_here = not os.path.isabs(program.target) and os.path.exists(program.target)
    recorded = facts.get("directory") or ""
    return recorded if os.path.isdir(recorded) and not is_here else os.getcwd()


def _run(program: Program, recording: Path, recorded: _Recorded, folder: Path, shown: str) -> NoReturn:
    session = Session(folder, Options.parse(max_state=0), program.command, sys._getframe(), is_launcher=True)
    with file_errors("record into", folder):
        session.take_part(None)
    scratch, shielding, pid = Path(tempfile.mkdtemp(prefix="opscope-retry-")), ExitStack(), os.getpid()

    def end(failure: BaseException | None = None) -> NoReturn:
        """With no unwinding, since a `finally` block or an exit handler may save or upload the model."""
        sys.settrace(None)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if os.getpid() != pid:
            _exit(0)
        session.close(failure)
        for worker in multiprocessing.active_children():
            worker.terminate()
        status = _answer(recording, folder, shown, trial.conclude())
        shutil.rmtree(scratch, ignore_errors=True)
        _exit(status)

    findings = Findings(recorded.attempt, recorded.rank)
    findings.has_new_settings = program.arguments != _program(recorded.facts.get("command") or [""]).arguments
    trial = Trial(session, recorded.part, recorded.saved, findings, end)
    trial.is_rank = "world_size" in recorded.facts
    if trial.is_rank:
        _be_the_only_rank()
    Shield(scratch, folder).install(shielding)
    attach_on_import(session, shielding)
    try:
        code, main = program.load()
        exec(code, vars(main))
    except BaseException as error:
        report(error)
        end(error)
    end()


def _be_the_only_rank() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


def _answer(recording: Path, folder: Path, shown: str, findings: Findings) -> int:
    request = json.dumps({"recorded": str(recording), "retried": str(folder), "findings": asdict(findings)})
    with start_opscope([], "opscope.views.retry", stdin=subprocess.PIPE, stdout=2) as answer:
        answer.communicate(request.encode())
    os.write(2, f"opscope: recorded in {printable(shlex.quote(shown))}\n".encode())
    return answer.returncode if answer.returncode in (0, 2, FAULT) else UNKNOWN

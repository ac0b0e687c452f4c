"""The command line. It imports nothing heavy until a command needs it."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from opscope.recording.errors import OpscopeError
from opscope.recording.printable import printable
from opscope.recording.version import __version__
from opscope.views.command_table import (
    BY_NAME,
    COMMANDS,
    FILTERS_HELP,
    RECORDING_HELP,
    Parser,
    Request,
    unknown_command,
)

_EXIT_STATUS = (
    "Exit status: 0 nothing wrong, 3 a fault, a certain finding or a divergence was found, 4 cannot tell, "
    "2 bad usage or unreadable input."
)


def _parser(*, whole: bool = False) -> Parser:
    """Only the `whole` parser has the arguments of the commands that the command table parses."""
    about = "Names the line behind a NaN, a model that does not learn, or two runs that differ."
    parser = Parser(prog="opscope", description=about, epilog=_EXIT_STATUS)
    parser.add_argument("--version", action="version", version=f"opscope {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="run a script, record it, and stop it when a NaN or Inf does harm",
        usage=_usage("run"),
        description="Run a script as Python would, record it, and stop it when a NaN or Inf does harm. "
        "After --, run any command, such as a launcher, and record each Python process under it that runs a model.",
        epilog="Exit status: 3 for a fault, 4 for harm that it cannot explain or a framework that it cannot hook, "
        "else the program's own.",
        prog="opscope run",
    )
    _add_run_arguments(run)

    check = commands.add_parser(
        "check",
        help="run a script as run does, and also look for bugs that make no NaN",
        usage=_usage("check"),
        description="Run a script as opscope run does, and also look for the bugs that make no NaN: "
        "a cut gradient, a weight that is never updated, a loss that broadcasts, and nine more kinds.",
        epilog="Exit status: 3 for a fault or a certain finding, else as for run.",
        prog="opscope check",
    )
    check.add_argument("--stop-after", type=int, metavar="N", help="end the program after N steps")
    _add_run_arguments(check, can_guard=False)

    text = "run today's code on the step that failed, and say whether it still does harm"
    statuses = "Exit status: 0 it does no harm now, 3 it still does, 4 it could not be restored exactly."
    usage = "opscope retry REC [-o DIR] [SCRIPT ARGS...]"
    retry = commands.add_parser("retry", help=text, description=text, epilog=statuses, usage=usage)
    retry.add_argument("recording", metavar="REC", help="a recording, or a folder of them (the newest is taken)")
    retry.add_argument("-o", metavar="DIR", dest="folder", help="where to record the retried step")

    text = "say whether each installed framework and device can be recorded"
    commands.add_parser("doctor", help=text, description=text, epilog="Exit status: 0 if all can, else 4.")

    text = "look around in a full-screen UI; with no terminal, read commands from stdin"
    inspect = commands.add_parser("inspect", help=text, description=text)
    inspect.add_argument("recording", metavar="REC", help=RECORDING_HELP)
    inspect.add_argument("--filters", action="append", metavar="FILE", help=FILTERS_HELP)
    inspect.add_argument("--paused", help=argparse.SUPPRESS)

    text = "print the script with which a shell completes commands, options and paths"
    example = 'For example, in ~/.bashrc: eval "$(opscope completion bash)"'
    completion = commands.add_parser("completion", help=text, description=text, epilog=example)
    completion.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell that will read it")

    for command in COMMANDS:
        if not command.prompt_only:
            parents = [command.parser(one_shot=True)] if whole else []
            commands.add_parser(
                command.name, aliases=command.aliases, help=command.summary, parents=parents, add_help=False
            )
    return parser


def _usage(name: str) -> str:
    programs = "SCRIPT", "-m MODULE", "-- COMMAND"
    return "\n       ".join(f"opscope {name} [OPTIONS] {what} [ARGS...]" for what in programs)


def _add_run_arguments(run: argparse.ArgumentParser, *, can_guard: bool = True) -> None:
    """`check` parses `--mode` only to say why it cannot guard."""
    modes = "trace (default): record every op; guard: run at nearly full speed, and trace only the step that fails"
    run.add_argument("-o", metavar="DIR", dest="folder", help="where to record (default: a new folder in opscope-runs)")
    run.add_argument(
        "--mode", default="trace", choices=("trace", "guard"), help=modes if can_guard else argparse.SUPPRESS
    )
    run.add_argument(
        "--detail",
        default="health",
        choices=("health", "stats"),
        help="health (default): NaN and Inf counts, min and max; stats: also mean, norm, zeros and a fingerprint",
    )
    run.add_argument("--watch", action="append", metavar="REGEX", help="keep the values of tensors whose name matches")
    run.add_argument("--steps", metavar="A:B", help="record only steps A to B-1 (either may be left out)")
    run.add_argument("--keep-going", action="store_true", help="do not stop the program at the first fault")
    run.add_argument("--max-disk", default="2GB", metavar="SIZE", help="for each process (default: 2GB)")
    run.add_argument(
        "--max-state", default="8GB", metavar="SIZE", help="for the step that a stop saves (default: 8GB; 0 for none)"
    )
    run.add_argument(
        "--break",
        dest="breaks",
        action="append",
        metavar="FILTER",
        help="pause at a prompt when FILTER first passes: fault, has_inf_or_nan, step=N, or one that you registered",
    )
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("program", nargs="?", metavar="SCRIPT", help="the script, or with -m the module")


def _split_at_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The words of `run` up to its SCRIPT or MODULE, and the rest, which belong to the program untouched."""
    takes_value = (
        "-o",
        "--mode",
        "--detail",
        "--watch",
        "--steps",
        "--max-disk",
        "--max-state",
        "--break",
        "--stop-after",
    )
    at = 1
    while at < len(words) and words[at].startswith("-"):
        if words[at] in ("-m", "--"):
            return words[: at + 2], words[at + 2 :]
        at += 2 if words[at] in takes_value else 1
    return words[: at + 1], words[at + 1 :]


def _run(words: list[str], launchers_flags: list[str]) -> NoReturn:
    own_words, program_arguments = _split_at_program(words)
    follows_dashes = own_words[-2:-1] == ["--"]
    arguments = _parser().parse_args([word for word in own_words if own_words[-1:] != ["--"] or word != "--"])

    from opscope.capture.options import Options
    from opscope.runner.command import run_command
    from opscope.runner.run import run
    from opscope.runner.script import Program

    if arguments.program is None:
        raise OpscopeError(f"{words[0]} needs a SCRIPT, -m MODULE or -- COMMAND (see opscope {words[0]} --help)")
    names = ("mode", "detail", "watch", "steps", "keep_going", "max_disk", "max_state", "breaks")
    checking = {"checks": True, "stop_after": arguments.stop_after} if words[0] == "check" else {}
    options = Options.parse(**{name: getattr(arguments, name) for name in names} | checking)
    program = Program(arguments.program, [*launchers_flags, *program_arguments], arguments.is_module)
    if follows_dashes and not program.is_for_python:
        run_command([arguments.program, *program.arguments], arguments.folder, options)
    run(program, arguments.folder, options)


def _retry(words: list[str]) -> int:
    """The words after REC and the options belong to the program."""
    at, has_recording = 1, False
    while at < len(words) and words[at] not in ("-m", "--") and (words[at].startswith("-") or not has_recording):
        has_recording |= not words[at].startswith("-")
        at += 2 if words[at] == "-o" else 1
    arguments = _parser().parse_args(words[:at])

    from opscope.runner.retry import retry

    return retry(arguments.recording, arguments.folder, words[at + (words[at : at + 1] == ["--"]) :])


def _doctor() -> int:
    from opscope.runner.doctor import examine

    return examine()


def _inspect(arguments: argparse.Namespace) -> int:
    from opscope.recording.filters import load_filters
    from opscope.views.terminal import inspect

    for path in arguments.filters or ():
        load_filters(path)
    return inspect(arguments.recording, arguments.paused)


def _complete(shell: str) -> int:
    from opscope.views.completion import completion_script

    print(completion_script(_parser(whole=True), shell))
    return 0


def _read(name: str, words: list[str]) -> int:
    command = BY_NAME[name]
    if command.prompt_only:
        raise OpscopeError(f"{name} works only at the prompt of opscope inspect or opscope run --break")
    words, redirect = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    request = Request(command, command.parse(words, one_shot=True), redirect)
    if command.name == "locate" and request.options["code"] == "-":
        request.options["code"] = sys.stdin.buffer.read().decode(errors="replace")

    from opscope.views.terminal import run_once

    return run_once(request)


def _quietly(action: Callable[[], int]) -> int:
    """Ends without a traceback when the user interrupts, or stops reading."""
    _leave_ascii_locale()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        return action()
    except BrokenPipeError:  # as with `| head`; Python would complain again when it closes stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130


def _leave_ascii_locale() -> None:
    """In one, Python can neither decode a name among the arguments nor print it. Start again in its UTF-8 mode."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def _dispatch(words: list[str]) -> int:
    match words:
        case ["run" | "check", *_]:
            _run(words, [])
        case [flag, "run" | "check", *_] if flag.startswith(("--local_rank=", "--local-rank=")):
            _run(words[1:], [flag])  # which deepspeed and torch.distributed.launch put first, for the script
        case ["retry", *_]:
            return _retry(words)
        case ["doctor", *_]:
            _parser().parse_args(words)
            return _quietly(_doctor)
        case ["help" | "h"]:
            return _dispatch(["--help"])
        case ["help" | "h", topic] if topic == "run" or topic not in BY_NAME or not BY_NAME[topic].prompt_only:
            return _dispatch([topic, "--help"])
        case [name, *rest] if name in BY_NAME:
            return _quietly(lambda: _read(name, rest))
        case ["completion", *_]:
            return _quietly(lambda: _complete(_parser().parse_args(words).shell))
        case [name, *_] if name != "inspect" and not name.startswith("-"):
            raise unknown_command(name, ["check", "inspect", "completion", "doctor", "retry"])
    arguments = _parser().parse_args(words)
    return _quietly(lambda: _inspect(arguments))


def main() -> int:
    try:
        return _dispatch(sys.argv[1:])
    except OpscopeError as error:
        print(f"opscope: {printable(str(error))}", file=sys.stderr)
        return 2

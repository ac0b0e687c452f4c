"""The command line. It imports nothing heavy until a command needs it."""

import argparse
import os
import sys
from typing import Any, NoReturn

from opscope.recording.errors import OpscopeError
from opscope.recording.printable import printable
from opscope.recording.version import __version__

_EXIT_STATUS = "Exit status: 0 nothing wrong, 3 a fault was found, 4 cannot tell, 2 bad usage or unreadable input."


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OpscopeError(f"{message} (see {self.prog} --help)")


def _parser() -> Parser:
    parser = Parser(
        prog="opscope", description="Names the line where a NaN was born, and says why.", epilog=_EXIT_STATUS
    )
    parser.add_argument("--version", action="version", version=f"opscope {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    run = commands.add_parser(
        "run",
        help="run a script, record it, and stop it when a NaN or Inf does harm",
        usage="opscope run [OPTIONS] SCRIPT [ARGS...]\n       opscope run [OPTIONS] -m MODULE [ARGS...]",
        description="Run a script as Python would, record it, and stop it when a NaN or Inf does harm.",
        epilog="Exit status: 3 for a fault, 4 for harm that it cannot explain, else the script's own.",
        prog="opscope run",
    )
    run.set_defaults(command="run")
    run.add_argument("-o", metavar="DIR", dest="folder", help="where to record (default: a new folder in opscope-runs)")
    run.add_argument("--mode", default="trace", metavar="trace", help="record every op")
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
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("program", nargs="?", help=argparse.SUPPRESS)

    for names, text in (
        (("why",), "where the fault was born, how, and its path to the symptom"),
        (("ri", "run_info"), "what ran, and how much of it was recorded"),
    ):
        command = commands.add_parser(names[0], aliases=names[1:], help=text, description=text, epilog=_EXIT_STATUS)
        command.set_defaults(command=names[0])
        command.add_argument("recording", metavar="REC", help="a recording, or a folder of them (the newest is taken)")
        command.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def _split_at_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The words of `run` up to its SCRIPT or MODULE, and the rest, which belong to the program untouched."""
    takes_value = ("-o", "--mode", "--detail", "--watch", "--steps", "--max-disk")
    at = 1
    while at < len(words) and words[at].startswith("-"):
        if words[at] in ("-m", "--"):
            return words[: at + 2], words[at + 2 :]
        at += 2 if words[at] in takes_value else 1
    return words[: at + 1], words[at + 1 :]


def _run(arguments: argparse.Namespace, program_arguments: list[str]) -> NoReturn:
    from opscope.capture.options import Options
    from opscope.runner.run import run
    from opscope.runner.script import Program

    if arguments.program is None:
        raise OpscopeError("run needs a SCRIPT, or -m MODULE (see opscope run --help)")
    names = ("mode", "detail", "watch", "steps", "keep_going", "max_disk")
    options = Options.parse(**{name: getattr(arguments, name) for name in names})
    run(Program(arguments.program, program_arguments, arguments.is_module), arguments.folder, options)


def _read(arguments: argparse.Namespace) -> int:
    from opscope.views.commands import run_command

    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        status = run_command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; Python would complain again when it closes stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    return status


def main() -> int:
    words = sys.argv[1:]
    words, program_arguments = _split_at_program(words) if words[:1] == ["run"] else (words, [])
    try:
        arguments = _parser().parse_args(words)
        return _run(arguments, program_arguments) if arguments.command == "run" else _read(arguments)
    except OpscopeError as error:
        print(f"opscope: {printable(str(error))}", file=sys.stderr)
        return 2

"""The commands and their arguments, for the command line and the prompt alike. It imports nothing heavy."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import suggestion
from opscope.recording.vocabulary import Phase
from opscope.views import argument_types as types


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise OpscopeError(f"{message} (see {self.prog} --help)")


class Argument(NamedTuple):
    names: list[str]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Command:
    """A `live` command needs a paused program. The last argument of a `verbatim` one is code, and needs no quotes."""

    name: str
    aliases: list[str]
    summary: str
    arguments: list[Argument] = field(default_factory=list)
    example: str | None = None
    reads: bool = True
    prompt_only: bool = False
    live: bool = False
    verbatim: bool = False

    def parser(self, *, one_shot: bool = False) -> Parser:
        prog = f"opscope {self.name}" if one_shot else self.name
        parser = Parser(prog=prog, description=f"{self.summary[0].upper()}{self.summary[1:]}.", add_help=one_shot)
        if one_shot and self.reads:
            parser.add_argument("recording", metavar="REC", help=RECORDING_HELP)
        for names, settings in self.arguments:
            parser.add_argument(*names, **settings)
        if self.example:
            parser.epilog = f"Example: {prog}{' REC' if one_shot and self.reads else ''} {self.example}"
        return parser

    def parse(self, words: Sequence[str], *, one_shot: bool = False) -> dict[str, Any]:
        parser = self.parser(one_shot=one_shot)
        # Only the intermixed parser finds an optional name after a flag, and only the plain one honours "--".
        return vars(parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words))


class Request(NamedTuple):
    """A command with its parsed arguments, and the file that also gets its output."""

    command: Command
    options: dict[str, Any]
    redirect: str | None = None


def _option(names: str, metavar: str, text: str, **settings: Any) -> Argument:
    return Argument(names.split(), {"metavar": metavar, "help": text, **settings})


def _flag(names: str, text: str, **settings: Any) -> Argument:
    return Argument(names.split(), {"action": "store_true", "help": text, **settings})


def _choice(names: str, choices: Iterable[str], text: str, default: str | None = None) -> Argument:
    return Argument(names.split(), {"choices": list(map(str, choices)), "default": default, "help": text})


RECORDING_HELP = "a recording, a folder of them (the newest is taken), a tfdbg dump, a SavedModel or a graph file"
FILTERS_HELP = "first run this Python file, which calls opscope.add_tensor_filter"

_JSON = _flag("--json", "print one JSON document, complete unless you give a limit")
_RANK = _option("--rank", "N", "only this process of a job", type=types.natural)
_SCOPE = [
    _option("--step", "N", "only this step", type=types.natural),
    _RANK,
    _choice("--phase", Phase, "only this phase"),
    _option("--module", "RE", "only modules that match"),
]
_STEP = _option("--step", "N", "default: the fault's step, else the last that has the name", type=types.natural)
_NUMBER = _option(
    "-n --number", "I", "which run, from 0, if the name ran more than once in the step", type=types.natural
)
_ATTEMPT = _option("--attempt", "N", "which start of a restarted job", type=types.natural)
_AT = [_STEP, _RANK, _ATTEMPT]
_LIMIT = [
    _option("--limit", "N", "show at most N rows; 0 shows all", type=types.natural),
    _flag("--all", "the same as --limit 0"),
]
_NAME = _option("-n --node_name_filter", "RE", "only names that match", dest="name")
_OP = _option("-t --op_type_filter", "RE", "only op types that match", dest="op")
_DEVICE = _option("-d --device_name_filter", "RE", "only devices that match", dest="device")
_REVERSE = _flag("-r --reverse", "reverse the order")
_UNIT = _choice("--time_unit", types.TIME_UNITS, "the unit of times (default: whichever suits)")
_NODE = _option("name", "NODE", "the name of an op, or of one of its tensors")
_VALUES = [
    _option("-r --ranges", "RANGES", "mark elements within [a,b] or [[a,b],[c,d]]", type=types.ranges, default=()),
    _flag("-a --all", "print every element"),
    _flag("-s --numeric_summary", "add counts, statistics and a histogram"),
    _option("-w --write_path", "FILE", "save the values as .npy"),
]
_TREE = [
    _NODE,
    _flag("-c --control", "include control edges"),
    _flag("-r --recursive", "go on through each in turn"),
    _option("-d --depth", "N", "how deep to go (default with -r: 20)", type=types.positive),
    _flag("-t --op_type", "show op types"),
    *(_NUMBER, *_AT, *_LIMIT, _JSON),
]
_LT = [
    _option("-f --tensor_filter", "NAME", "only tensors that pass: has_inf_or_nan, or a filter of yours"),
    _option("--filters", "FILE", FILTERS_HELP, action="append"),
    _option("-fenn --filter_exclude_node_names", "RE", "leave out names that match", dest="exclude"),
    *(_NAME, _OP),
    _choice("-s --sort_by", ("timestamp", "dump_size", "op_type", "tensor_name"), "the order", "timestamp"),
    *(_REVERSE, *_SCOPE, *_LIMIT, _JSON),
]
_NI = [
    _NODE,
    _flag("-a --attributes", "show its attributes"),
    _flag("-d --dumps", "show its kept values, and its range over steps"),
    _flag("-t --traceback", "show the stack at which it was created"),
    *(_NUMBER, *_AT, *_LIMIT, _JSON),
]
_PS = [
    _option("path", "PATH", "a recorded source file; its name or the end of its path will do"),
    _flag("-t --tensors", "list tensors instead of ops"),
    _option("-m --max_elements_per_line", "N", "entries for each line (default: 10)", type=types.natural),
    _option("-b --line_begin --init_line", "N", "begin at this line", type=types.natural, default=1),
    _choice("--cost_type", ("exec_time", "op_time"), "show each line's time; both are the time measured in its ops"),
    *(_UNIT, _NAME, _option("--op_type_filter", "RE", "only op types that match", dest="op"), _DEVICE),
    *(*_SCOPE, *_LIMIT, _JSON),
]
_LP = [
    *(_NAME, _OP, _DEVICE),
    _option("-f --file_path_filter", "RE", "only ops from files that match"),
    _option("--min_lineno", "N", "only ops from this line on", type=types.natural),
    _option("--max_lineno", "N", "only ops before this line", type=types.natural),
    _option("-e --execution_time", "TIME", "only total times such as >100us or [1ms,2s]", type=types.time_range),
    _option("-o --op_time", "TIME", "the same as -e", type=types.time_range),
    _choice(
        "-s --sort_by", ("node", "op_type", "start_time", "op_time", "exec_time", "line"), "the order", "start_time"
    ),
    *(_REVERSE, _UNIT, *_SCOPE, *_LIMIT, _JSON),
]
_TENSOR = _option("name", "TENSOR[SLICE]", "a tensor's name, with a NumPy slice if you like")
_FEED = _option("name", "INPUT[SLICE]", "an input's name; without one, the inputs are listed", nargs="?")
_EXPRESSION = _option("code", "EXPR", "Python with np, and tensors in backticks")
_PATHS = _option("-p --path_filter", "RE", "only paths that match")
_QUERY = _option("code", "QUERY", "one DuckDB query; SHOW TABLES lists the tables")
_TEXT = _option("code", "TEXT", "a node's name, NODE@FUNCTION, or an error message; - reads standard input")
_EXPORT = [
    Argument(["--to"], {"choices": ["tfdbg2"], "required": True, "help": "the format"}),
    _option("-o", "DIR", "a new or empty folder", dest="folder", required=True),
    _option("--steps", "A:B", "only steps A to B-1 (either may be left out)", type=types.steps),
    *(*_AT[1:], _JSON),
]
_REPRO = [_option("-o", "DIR", "the folder for repro.py and its data", dest="folder", required=True), _JSON]
_NO_VALUES = _flag("--no-values", "leave tensor values, ranges and losses out of the page; source code stays")
_REPORT = [
    _option("-o", "FILE", "the page to write", dest="output", required=True),
    _NO_VALUES,
    _option("--rank", "N", "whose source and charts to show (default: the origin's)", type=types.natural),
    _JSON,
]
_DIFF = [
    _option("other", "REC_B", "the run to compare with; leave it out to compare two ranks of one run", nargs="?"),
    _option("--rtol", "X", "accept this relative error, and report where the error jumps", type=float),
    _option("--atol", "X", "accept this absolute error as well", type=float),
    _option("--steps", "A:B", "only steps A to B-1 (either may be left out)", type=types.steps),
    _option("--rank", "N", "only this process of each job", type=types.natural),
    _option("--rank-a", "N", "only this process of the first", type=types.natural),
    _option("--rank-b", "N", "only this process of the second", type=types.natural),
    _option("-o", "FILE", "also write the answer as an HTML page", dest="output"),
    *(_NO_VALUES, _JSON),
]
_SETTING = _option("words", "show | set NAME VALUE", "graph_recursion_depth (20) or mouse_mode (true)", nargs="*")
_TOPIC = _option("topic", "COMMAND", "the command to explain", nargs="?")
_RUN = [
    _option("-t --times", "N", "go on N times before pausing", type=types.positive, default=1),
    _option("-f --till_filter_pass", "FILTER", "go on until this passes: fault, step=N, or a tensor filter"),
]

COMMANDS = [
    Command("why", [], "where the fault was born, how, and its path to the symptom", [_ATTEMPT, _JSON]),
    Command("lt", ["list_tensors"], "list tensors", _LT, "-f has_inf_or_nan --phase forward"),
    Command(
        "pt", ["print_tensor"], "print a tensor", [_TENSOR, *_VALUES, _NUMBER, *_AT, _JSON], "'fc/addmm:0[-1, :4]' -s"
    ),
    Command(
        "pf", ["print_feed"], "print an input of a step", [_FEED, *_VALUES, _NUMBER, _STEP, _RANK, _JSON], "input0"
    ),
    Command(
        "ev",
        ["eval"],
        "evaluate a NumPy expression over kept tensors",
        [_EXPRESSION, *_VALUES[1:], _STEP, _RANK, _JSON],
        "'np.abs(`fc/addmm:0`).max(axis=1)'",
        verbatim=True,
    ),
    Command("ni", ["node_info"], "show an op: its inputs, outputs, attributes and traceback", _NI, "fc/addmm -a -d -t"),
    Command("li", ["list_inputs"], "show what an op was computed from", _TREE, "fc/addmm -r -d 3"),
    Command("lo", ["list_outputs"], "show what was computed from an op", _TREE, "fc/addmm -r -d 3"),
    Command("ps", ["print_source"], "print a source file, with the ops made on each line", _PS, "train.py -b 80"),
    Command("ls", ["list_source"], "list the source files", [_PATHS, _NAME, *_SCOPE, *_LIMIT, _JSON]),
    Command("ri", ["run_info"], "what ran, and how much of it was recorded", [_JSON]),
    Command("lp", ["list_profile"], "list the time spent in each op", _LP, "-s op_time -r"),
    Command("sql", [], "query the recording's tables", [_QUERY, *_LIMIT, _JSON], "'FROM steps'", verbatim=True),
    Command(
        "locate",
        [],
        "find the source line of a node, or of those in an error",
        [_TEXT, _JSON],
        "dense/MatMul",
        verbatim=True,
    ),
    Command("diff", [], "find the first op at which two runs part", _DIFF, "REC_B --rtol 0.05"),
    Command("report", [], "write one self-contained HTML page", _REPORT, "-o report.html"),
    Command("repro", [], "write a script that runs the failing op alone", _REPRO, "-o bug"),
    Command("export", [], "write one process as a dump for TensorBoard", _EXPORT, "--to tfdbg2 -o dump"),
    Command("config", ["cfg"], "show or change settings", [_SETTING, _JSON], "set mouse_mode false", reads=False),
    Command("help", ["h"], "list the commands, or explain one", [_TOPIC], reads=False),
    Command("version", ["ver"], "show the version of opscope", [_JSON], reads=False),
    Command("run", ["r"], "let the paused program go on", _RUN, "-f step=100", prompt_only=True, live=True),
    Command("pdb", [], "enter the paused program's frame in pdb", prompt_only=True, live=True),
    Command("exit", ["quit"], "leave, and end the program if one is paused", prompt_only=True),
]
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}


def unknown_command(word: str, others: Iterable[str] = ()) -> OpscopeError:
    return OpscopeError(f"no command is named {word!r}; {suggestion(word, [*BY_NAME, *others], 'help lists them')}")


def command_named(word: str) -> Command:
    if word not in BY_NAME:
        raise unknown_command(word)
    return BY_NAME[word]


def request(command: str, /, **options: Any) -> Request:
    """A request made by code. Its values are never parsed, so they may be any text from a recording."""
    chosen = BY_NAME[command]
    required = ["" for names, settings in chosen.arguments if names[0][0] != "-" and "nargs" not in settings]
    return Request(chosen, chosen.parse(required) | options)

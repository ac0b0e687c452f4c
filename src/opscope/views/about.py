"""The commands that need no recording: `help`, `version` and `config`."""

import json
from collections.abc import Iterator

from rich.text import Text

from opscope.recording.errors import OpscopeError
from opscope.recording.version import FORMAT_VERSION, __version__
from opscope.views.command_table import COMMANDS, Request, command_named
from opscope.views.links import linked
from opscope.views.page import Page
from opscope.views.settings import change_setting, settings
from opscope.views.text import plain, table


def about(request: Request) -> Page:
    if request.command.name == "version":
        return Page({"opscope": __version__, "format": FORMAT_VERSION}, [Text(f"opscope {__version__}")])
    if request.command.name == "config":
        return _config(request.options["words"])
    topic = request.options["topic"]
    return Page(None, _overview() if topic is None else _explanation(topic))


def _config(words: list[str]) -> Page:
    match words:
        case ["set", name, value]:
            change_setting(name, value)
        case [] | ["show"]:
            pass
        case _:
            raise OpscopeError("write config show, or config set NAME VALUE")
    current = settings()
    return Page(current, table(("", ""), [(name, json.dumps(value)) for name, value in current.items()]))


def _overview() -> Iterator[Text]:
    rows = [
        (linked(Text(each.name, "bold"), "help", topic=each.name), Text(", ".join(each.aliases), "dim"), each.summary)
        for each in COMMANDS
    ]
    yield from table(("", "", ""), rows)
    yield Text()
    yield Text("help COMMAND explains one. A trailing > FILE also writes the output there.")
    yield Text("Regexes match from the start of a name.")


def _explanation(topic: str) -> Iterator[Text]:
    command = command_named(topic)
    for line in command.parser().format_help().splitlines():
        yield plain(Text.from_ansi(line).plain)  # argparse colours its help from Python 3.14 on
    if command.aliases:
        yield Text(f"Also named: {', '.join(command.aliases)}")

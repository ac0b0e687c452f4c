"""The debug info of a recording, and the source lines of the nodes that a name or an error message mentions."""

import re
from dataclasses import dataclass

from opscope.analysis.inspection.index import NODE, Index, Process
from opscope.formats.debug_info import (
    DebugInfo,
    SourceFrame,
    Stack,
    defining_frame,
    function_stem,
    split_key,
    useful_frames,
)
from opscope.formats.models import Model
from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import suggestion

_NAME = r"[\w.][\w./>-]*"
# The ways in which TensorFlow's errors have named a node, and the tag for the function that the next one is in.
_MENTION = re.compile(
    rf"\{{\{{function_node (?P<function>[^ {{}}]+)\}}\}}|\{{\{{node ({_NAME})\}}\}}|\b[Nn]ode:? '({_NAME})'"
    rf"|\bnode ({_NAME}) \(?defined at|\[\[[Nn]ode:? ({_NAME})|\[\[({_NAME})\]\]"
)
# The runtime inlines calls, branches and loop bodies under these scopes, and numbers the copies that it makes.
_INLINED = re.compile(
    r"(?:(?:Stateful)?PartitionedCall(?:_\d+)?|(?:then|else|body|cond|branch\d*)/_\d+|^import(?:_\d+)?)/"
)
_COPY = re.compile(r"/_\d+$")


@dataclass(frozen=True)
class Location:
    """Where a node was created. `function` is the graph function that holds it, and is empty for the top graph.

    `file` and `line` are None where that is not known, and `function` too if there is no such node.
    """

    node: str
    function: str | None
    file: str | None
    line: int | None
    text: str | None
    stack: list[SourceFrame]


def debug_info(index: Index) -> DebugInfo:
    if isinstance(model := index.reader.source, Model):
        return model.debug_info
    return DebugInfo({key: stack for key, stack in _stacks(index).items() if stack})


def locate(index: Index, text: str) -> list[Location]:
    stacks = _stacks(index)
    by_node: dict[str, dict[str, Stack]] = {}
    for key, stack in stacks.items():
        node, function = split_key(key)
        by_node.setdefault(node, {})[function] = stack
    if not (mentions := _mentions(text)):
        name = text.strip()
        if not name or re.search(r"\s", name):
            raise OpscopeError(
                "the text names no node; give a node's name, or an error with a tag such as {{node NAME}}"
            )
        is_key = "@" in name and name not in by_node and _without_slot(name) not in by_node
        mentions = [split_key(name) if is_key else (name, None)]
    found = [place for name, holder in mentions for place in _places(by_node, _without_slot(name), holder)]
    if all(place.function is None for place in found):
        node, holder = mentions[0]
        where = "" if holder is None or node not in by_node else f" in the function {holder!r}"
        names = [f"{node}@{own}" for own in by_node[node]] if node in by_node else by_node
        raise OpscopeError(f"no node is named {node!r}{where}; {suggestion(node, names, 'sql lists them, from sites')}")
    return list({(place.node, place.function): place for place in found}.values())


def _mentions(text: str) -> list[tuple[str, str | None]]:
    """Each node once, with its function if any mention gives that."""
    found: dict[str, list[str]] = {}
    function, tagged_at = None, 0
    for match in _MENTION.finditer(text):
        if match["function"]:
            function, tagged_at = match["function"], match.end()
        else:
            is_tagged = function and not text[tagged_at : match.start()].strip()
            found.setdefault(next(filter(None, match.groups())), []).extend(
                [function] if function and is_tagged else []
            )
    return [(node, function or None) for node, functions in found.items() for function in functions or [""]]


def _without_slot(name: str) -> str:
    return re.sub(r":\d+$", "", name.removeprefix("^"))


def _places(by_node: dict[str, dict[str, Stack]], node: str, function: str | None) -> list[Location]:
    own = _COPY.sub("", node)
    inner_names = [own[match.end() :] for match in _INLINED.finditer(own)]
    name = next((name for name in (node, own, *inner_names) if name in by_node), None)
    holders = by_node.get(name or "", {})
    if function is not None and function in holders:
        holders = {function: holders[function]}
    elif function is not None and name in (node, own):
        # Loading renumbers functions, and a dump knows them by the name in between.
        stems = (function_stem(function), function_stem(function_stem(function)))
        holders = {key: stack for key, stack in holders.items() if key in stems or function_stem(key) in stems}
    return [_location(name or node, key, stack) for key, stack in holders.items()] or [
        Location(node, None, None, None, None, [])
    ]


def _location(node: str, function: str, stack: Stack) -> Location:
    if (at := defining_frame([frame.file for frame in stack])) is None:
        return Location(node, function, None, None, None, list(stack))
    return Location(node, function, stack[at].file, stack[at].line, stack[at].text or None, list(stack))


def _stacks(index: Index) -> dict[str, Stack]:
    """Every node, with no frames where it has no stack."""
    stacks: dict[str, Stack] = {}
    for process in index.processes():
        rows = index.reader.query(f"""
            SELECT DISTINCT s.id, s.node || '@' || coalesce(g.name, '') AS key, s.stack
            FROM (SELECT id, {NODE} AS node, stack FROM sites WHERE {process.own}) s
            LEFT JOIN (FROM nodes WHERE {process.own}) n ON n.site = s.id
            LEFT JOIN (FROM graphs WHERE {process.own}) g ON g.id = n.graph
            WHERE n.site IS NOT NULL OR s.id NOT IN (
                SELECT id FROM sites WHERE {process.own} AND forward_site IS NOT NULL AND {process.part.is_foreign})
            ORDER BY s.id""")
        frames = _useful_stacks(process)
        for row in rows:
            stacks.setdefault(row["key"], frames.get(row["stack"], ()))
    return stacks | index.reader.source.stacks if isinstance(index.reader.source, Model) else stacks


def _useful_stacks(process: Process) -> dict[int, Stack]:
    files = {row["id"]: (row["path"], (row["text"] or "").split("\n")) for row in process.select("files")}
    frames = {}
    for row in process.select("frames"):
        if row["file"] in files:
            (path, lines), line = files[row["file"]], row["line"] or 0
            text = lines[line - 1].strip() if 0 < line <= len(lines) else ""
            frames[row["id"]] = SourceFrame(path, line, row["function"] or "", text)
    stacks = {}
    for row in process.select("stacks"):
        keys = [key for key in row["frames"] if key in frames]
        centre = row["library_frame"] if row["user_frame"] is None else row["user_frame"]
        at = len(keys) - 1 - keys[::-1].index(centre) if centre in keys else None
        stacks[row["id"]] = () if at is None else tuple(frames[key] for key in useful_frames(keys, at))
    return stacks

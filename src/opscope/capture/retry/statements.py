"""What each statement of the user's reads and writes, going by its syntax."""

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple

from opscope.capture.retry.trees import Path
from opscope.capture.syntax import last_name, parse

Loop = ast.For | ast.While
# What is given to one of these, in a statement of its own, only goes into a log.
_REPORTING = {"print", "log", "log_dict", "info", "debug", "warning", "write", "add_scalar", "set_postfix"}


class Read(NamedTuple):
    path: Path  # such as self.counts["steps"]
    method: str = ""  # that is called on it, for its result


class Statement(NamedTuple):
    """Of a compound one, only the head."""

    lines: range
    reads: list[Read]
    writes: list[Path]
    updates: list[Path]  # as by +=
    is_plain: bool  # it calls nothing


@functools.lru_cache(maxsize=64)
def statements_in(source: str) -> dict[int, Statement]:
    """By each of their lines."""
    found = {}
    for node in ast.walk(parse(source).root):
        if isinstance(node, ast.stmt):
            statement = _described(node)
            found.update({line: statement for line in statement.lines if line not in found})
    return found


def loop_around(source: str, lines: list[int]) -> Loop | None:
    """The innermost that holds them all."""
    loops = (node for node in ast.walk(parse(source).root) if isinstance(node, Loop))
    around = (own for own in loops if all(own.lineno <= line <= (own.end_lineno or 0) for line in lines))
    return max(around, key=lambda loop: loop.lineno, default=None)


def targets_of(loop: Loop) -> set[str]:
    nodes = ast.walk(loop.target) if isinstance(loop, ast.For) else ()
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _described(node: ast.stmt) -> Statement:
    parts = [own for own in ast.iter_child_nodes(node) if isinstance(own, ast.expr | ast.withitem)]
    within = [inner for own in parts for inner in ast.walk(own)]
    last = max((getattr(own, "end_lineno", 0) for own in within), default=0) if hasattr(node, "body") else 0
    lines = range(node.lineno, max(last, node.lineno if hasattr(node, "body") else node.end_lineno or 0) + 1)
    stored = [path for own in within if isinstance(getattr(own, "ctx", None), ast.Store) and (path := _path(own))]
    read: list[ast.AST] = []
    for part in parts:
        call = part.context_expr if isinstance(part, ast.withitem) else part if isinstance(node, ast.Expr) else None
        if isinstance(call, ast.Call):  # whose result is not used
            read += [] if last_name(call) in _REPORTING else [*call.args, *call.keywords]
            read += [call.func] if _path(call.func) is None or isinstance(call.func, ast.Name) else []
        else:
            read.append(part)
    reads, is_update = [own for part in read for own in _reads(part)], isinstance(node, ast.AugAssign)
    is_plain = not any(isinstance(own, ast.Call) for own in within)
    return Statement(lines, reads, [] if is_update else stored, stored if is_update else [], is_plain)


def _reads(node: ast.AST) -> Iterator[Read]:
    children = list(ast.iter_child_nodes(node))
    if path := _path(node):
        yield from [] if isinstance(getattr(node, "ctx", None), ast.Store) else [Read(path)]
        return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and (path := _path(node.func.value)):
        yield Read(path, node.func.attr)
        children.remove(node.func)
    for inner in children:
        yield from _reads(inner)


def _path(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(id=name):
            return (name,)
        case (
            ast.Attribute(value=holder, attr=key)
            | ast.Subscript(value=holder, slice=ast.Constant(value=str() | int() as key))
            | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[holder, ast.Constant(value=str() as key), *_])
        ):
            return (*path, key) if (path := _path(holder)) else None
    return None

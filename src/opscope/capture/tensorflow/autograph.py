"""Maps a position in code that AutoGraph generated back to the user's own expression.

AutoGraph's source map gives one original line for each generated statement. That is too coarse for a statement of
several lines, and has no columns. So the generated expression is stripped of AutoGraph's calls and looked for in the
original statement.
"""

import ast
import functools
import linecache
import sys
from types import CodeType
from typing import Any

from opscope.capture.stacks import Frame, Position, Stacks
from opscope.capture.tensorflow import private


class Untranslator:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._origins: dict[str, dict[int, Any]] = {}

    def __call__(self, code: CodeType, position: Position, module_globals: dict[str, Any]) -> Frame | None:
        if private.AUTOGRAPH_FILE not in code.co_filename or position[0] is None:
            return None
        if not self._origins.get(code.co_filename):
            self._origins[code.co_filename] = private.autograph_origins(code, sys._getframe())
        origins = self._origins[code.co_filename]
        # A generated line with no origin, such as the exit of a `with`, belongs to the statement before it.
        if (line := max((line for line in origins if line <= position[0]), default=None)) is None:
            return None
        origin = origins[line]
        filename, line = origin.loc.filename, origin.loc.lineno
        found = _original_position(code.co_filename, position, filename, line)
        return self._stacks.frame_named(filename, origin.function_name or "<lambda>", found or (line, line, None, None))


def _original_position(generated_file: str, position: Position, original_file: str, line: int) -> Position | None:
    generated, original = _parsed(generated_file), _parsed(original_file)
    if generated is None or original is None:
        return None
    node = next((node for node in _on_line(generated, position[0] or 0) if _position(node) == position), None)
    statements = [node for node in _on_line(original, line) if isinstance(node, ast.stmt)]
    if node is None or not statements:
        return None
    wanted = _plain_text(node)
    # `x += f(y)` is generated as two statements, and a loop or a branch as a call, which have no shadow.
    candidates = [node for node in ast.walk(statements[-1]) if isinstance(node, ast.expr | ast.AugAssign)]
    alike = [candidate for candidate in candidates if _plain_text(candidate) == wanted]
    return _position(min(alike, key=_position)) if alike else None


@functools.lru_cache(maxsize=64)
def _parsed(filename: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError):
        return None


def _on_line(node: ast.AST, line: int) -> list[ast.AST]:
    """The nodes that span a line, from the outermost in."""
    found = []
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno"):
            found += _on_line(child, line)
        elif child.lineno <= line <= child.end_lineno:  # type: ignore[attr-defined]
            found += [child, *_on_line(child, line)]
    return found


def _position(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _plain_text(node: Any) -> Any:
    """What an expression and its generated form have in common: operators, names, and the functions called."""
    if isinstance(node, list):
        return [_plain_text(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Call):
        helper = ast.unparse(node.func)
        if helper in ("ag__.ld", "ag__.autograph_artifact"):
            return _plain_text(node.args[0])
        if helper == "ag__.converted_call":
            positional = node.args[1].elts if isinstance(node.args[1], ast.Tuple) else []
            return "call", _plain_text(node.args[0]), _plain_text(positional)
        is_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
        return "call", _plain_text(node.func), _plain_text([] if is_starred else node.args)
    if isinstance(node, ast.Lambda | ast.IfExp | ast.BoolOp):
        return "rewritten"
    return type(node).__name__, [_plain_text(value) for name, value in ast.iter_fields(node) if name != "ctx"]

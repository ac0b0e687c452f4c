"""The syntax tree of the program's source, for what the ops alone do not show."""

import ast
import functools
import warnings
from collections.abc import Iterator

from opscope.capture.stacks import Frame

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Tree:
    def __init__(self, root: ast.Module) -> None:
        self.root = root
        self._parents = {child: node for node in ast.walk(root) for child in ast.iter_child_nodes(node)}

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """What holds the node, from the innermost out."""
        while (parent := self._parents.get(node)) is not None:
            yield (node := parent)

    def scope_of(self, node: ast.AST) -> ast.AST:
        return next((outer for outer in self.around(node) if isinstance(outer, Function)), self.root)

    def expressions_at(self, frame: Frame) -> list[ast.AST]:
        """The one that the frame is evaluating. A frame that a graph has kept has only a line, so several."""
        line, end_line, col, end_col = frame.position
        nodes = [node for node in self._parents if isinstance(node, ast.expr | ast.stmt)]
        ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_col)]
        # Python begins a method's call at the method's own line.
        exact = [node for node in ending if (node.lineno, node.col_offset) == (line, col)]
        found = exact[-1:] or [node for node in ending if isinstance(node, ast.Call)][:1]
        if found and not isinstance(found[0], ast.stmt):
            return [found[0]]
        heads = (node for node in nodes if isinstance(node, ast.expr) and isinstance(self._parents[node], ast.stmt))
        return [node for node in heads if node.lineno <= (line or 0) <= (node.end_lineno or 0)]


@functools.lru_cache(maxsize=32)
def parse(source: str) -> Tree:
    """Empty if it is not Python, as a notebook cell with magics is not."""
    try:
        with warnings.catch_warnings(action="ignore"):  # which the program has had
            return Tree(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return Tree(ast.Module([], []))


@functools.lru_cache(maxsize=1024)
def expressions_of(frame: Frame) -> tuple[Tree, list[ast.AST]]:
    tree = parse("".join(frame.file.lines))
    return tree, tree.expressions_at(frame)


def last_name(node: ast.AST) -> str:
    """`isnan` of `torch.isnan`, or of a call of it."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""

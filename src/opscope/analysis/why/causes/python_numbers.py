"""No op shows where a Python number comes from, so that is read from the source: the line that assigns its name."""

import ast
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

from opscope.analysis.why.causes.leads import Clues, Finding
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.reader import Row

_MOST_LINES, _DEPTH = 2, 3
_ON_NUMBERS = ("min", "max", "abs", "float", "int", "len", "round", "pow")

_Scope = ast.Module | ast.FunctionDef
_Assignment = tuple[ast.stmt | ast.expr, ast.expr | None, _Scope]


def python_number(own: Tensor, value: float, text: str | None = None) -> Clues:
    """`text` is about the op that was given it."""
    catalog = own.upstream.catalog
    stack = catalog.row("stacks", own.site["stack"])
    clues: Clues = [Finding(own, text)] if text else []
    if stack["user_frame"] is None or catalog.inner_frames(own.site["id"])[1:]:
        return clues
    frame = catalog.row("frames", stack["user_frame"])
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        source = _Source(ast.parse("\n".join(catalog.lines(frame["file"]))))
        if operand := source.number_in(frame):
            found = [own for own in source.assignments(operand) if _may_give(own[1], value)]
            which = "It is set here." if len(found) == 1 else "This is one of the lines that set it."
            for node, _, scope in found if len(found) <= _MOST_LINES else ():
                said = f"{ast.unparse(operand)} is a Python number, and was {number(value)}. {which}"
                clues.append(Finding(own, said, line=(node.lineno, getattr(scope, "name", "<module>"))))
    return clues


def _may_give(expression: ast.expr | None, value: float) -> bool:
    with suppress(ValueError, TypeError):
        return expression is None or abs(ast.literal_eval(expression) - value) <= 1e-6 * abs(value)  # type: ignore[no-any-return]
    return True


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._scopes: dict[ast.AST, _Scope] = {}
        for scope in ast.walk(tree):  # the outer ones first
            if isinstance(scope, ast.Module | ast.FunctionDef):
                self._scopes |= {node: scope for node in ast.walk(scope) if node is not scope}

    def number_in(self, frame: Row) -> ast.expr | None:
        """The name of the number in the expression that the frame is at."""
        position = frame["line"], frame["end_line"], frame["col"], frame["end_col"]
        for node in self._scopes:
            if isinstance(node, ast.BinOp | ast.Call) and position == (
                node.lineno,
                node.end_lineno,
                node.col_offset,
                node.end_col_offset,
            ):
                operands = (
                    [node.left, node.right]
                    if isinstance(node, ast.BinOp)
                    else [*node.args, *(own.value for own in node.keywords)]
                )
                numbers = [own for own in operands if self._is_number(own, _DEPTH)]
                if not numbers and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
                    numbers = [node.right]
                names = [own for each in numbers for own in _names_in(each)]
                return names[0] if len(names) == 1 else None
        return None

    def assignments(self, name: ast.expr, depth: int = _DEPTH) -> Iterator[_Assignment]:
        """An argument of a function is set where the function is called."""
        scope = self._scopes[name]
        if isinstance(name, ast.Attribute):
            yield from self._assigning(lambda target: isinstance(target, ast.Attribute) and target.attr == name.attr)
            return
        assert isinstance(name, ast.Name)
        everywhere = list(self._assigning(lambda target: isinstance(target, ast.Name) and target.id == name.id))
        if local := [own for own in everywhere if own[2] is scope]:
            yield from local
        elif isinstance(scope, ast.FunctionDef) and name.id in (names := [own.arg for own in scope.args.args]):
            for given in self._arguments(scope, names, name.id) if depth else ():
                is_name = isinstance(given, ast.Name | ast.Attribute)
                yield from self.assignments(given, depth - 1) if is_name else [(given, given, self._scopes[given])]
        else:
            yield from (own for own in everywhere if own[2] is self._tree)

    def _assigning(self, is_wanted: Callable[[ast.expr], bool]) -> Iterator[_Assignment]:
        for node, scope in self._scopes.items():
            if (isinstance(node, ast.Assign) and any(map(is_wanted, node.targets))) or (
                isinstance(node, ast.AnnAssign) and is_wanted(node.target)
            ):
                yield node, node.value, scope
            elif isinstance(node, ast.AugAssign | ast.For) and is_wanted(node.target):
                yield node, None, scope

    def _arguments(self, function: ast.FunctionDef, names: list[str], name: str) -> Iterator[ast.expr]:
        position = names.index(name) - (names[0] == "self")
        for call in (node for node in self._scopes if isinstance(node, ast.Call)):
            is_it = getattr(call.func, "id", getattr(call.func, "attr", None)) == function.name
            yield from call.args[position : position + 1] if is_it else ()
            yield from (own.value for own in call.keywords if own.arg == name)

    def _is_number(self, node: ast.expr | None, depth: int) -> bool:
        """Whether it is plain arithmetic, as far as the names in it can be followed."""
        match node:
            case ast.Constant(value=int() | float()) | None:
                return True
            case ast.BinOp() | ast.UnaryOp():
                return all(
                    self._is_number(own, depth) for own in ast.iter_child_nodes(node) if isinstance(own, ast.expr)
                )
            case ast.Call(func=ast.Name(id=name)):
                return name in _ON_NUMBERS
            case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                return name == "item" or getattr(owner, "id", None) == "math"
            case ast.Name() | ast.Attribute() if depth:
                found = list(self.assignments(node))
                is_counter = (isinstance(own, ast.For) and "range(" in ast.unparse(own.iter) for own, *_ in found)
                return any(is_counter) or any(value and self._is_number(value, depth - 1) for _, value, _ in found)
        return False


def _names_in(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Name | ast.Attribute):
        return [node]
    parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
    return [name for part in parts if isinstance(part, ast.expr) for name in _names_in(part)]

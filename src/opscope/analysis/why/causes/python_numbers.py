"""No op shows where a Python number comes from, so that is read from the source: the line that assigns its name."""

import ast
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress

from opscope.analysis.why.causes.leads import Clues, Finding
from opscope.analysis.why.upstream import Tensor
from opscope.analysis.wording import number
from opscope.recording.reader import Row
from opscope.recording.vocabulary import Kind

_MOST_LINES, _DEPTH = 2, 3
_KINDS: dict[type, str] = {
    ast.Add: Kind.ADD,
    ast.Sub: Kind.SUB,
    ast.Mult: Kind.MUL,
    ast.Div: Kind.DIV,
    ast.Pow: Kind.POW,
}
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
        if operand := source.number_in(frame, own.kind):
            found = [own for own in source.assignments(operand) if _may_give(own[1], value)]
            which = "It is set here." if len(found) == 1 else "This is one of the lines that set it."
            for node, _, scope in found if len(found) <= _MOST_LINES else ():
                said = f"{ast.unparse(operand)} is a Python number, and was {number(value)}. {which}"
                clues.append(Finding(own, said, line=(node.lineno, getattr(scope, "name", "<module>"))))
            for function, returned in source.returns_of(found[0][1]) if len(found) == 1 else ():
                clues.append(Finding(own, f"{function} computes it here.", line=(returned.lineno, function)))
    return clues


def _may_give(expression: ast.expr | None, value: float) -> bool:
    with suppress(ValueError, TypeError):
        return expression is None or abs(ast.literal_eval(expression) - value) <= 1e-6 * abs(value)
    return True


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._scopes: dict[ast.AST, _Scope] = {}
        for scope in ast.walk(tree):  # the outer ones first
            if isinstance(scope, ast.Module | ast.FunctionDef):
                self._scopes |= {node: scope for node in ast.walk(scope) if node is not scope}

    def number_in(self, frame: Row, kind: str) -> ast.expr | None:
        """The name of the number in the expression that the frame is at."""
        found = [node for node in self._scopes if isinstance(node, ast.BinOp | ast.Call) and _is_at(node, frame, kind)]
        if len(found) != 1:
            return None
        if isinstance(node := found[0], ast.BinOp):
            operands, divisors = [node.left, node.right], [node.right] * isinstance(node.op, ast.Div)
        else:
            operands, divisors = [*node.args, *(own.value for own in node.keywords)], []
        numbers = [own for own in operands if self._is_number(own, _DEPTH)] or divisors
        if isinstance(node, ast.Call):  # which may have settings too, such as `dim=-1`
            numbers = [own for own in numbers if isinstance(own, ast.Name | ast.Attribute)]
        return numbers[0] if len(numbers) == 1 and isinstance(numbers[0], ast.Name | ast.Attribute) else None

    def assignments(self, name: ast.expr, depth: int = _DEPTH) -> Iterator[_Assignment]:
        """Where it is given a value, looking through arguments and through names that only stand for other names."""
        for node, value, scope in self._direct_assignments(name):
            further = (
                list(self.assignments(value, depth - 1))
                if depth and isinstance(value, ast.Name | ast.Attribute)
                else []
            )
            yield from further or [(node, value, scope)]

    def returns_of(self, call: ast.expr | None) -> list[tuple[str, ast.Return]]:
        """Of the one function in the file that has the name which is called, if each is plain arithmetic."""
        name = getattr(call.func, "id", getattr(call.func, "attr", None)) if isinstance(call, ast.Call) else None
        functions = [own for own in self._scopes if isinstance(own, ast.FunctionDef) and own.name == name]
        nodes = list(ast.walk(functions[0])) if len(functions) == 1 else []
        calls = [own for own in nodes if isinstance(own, ast.Call)]
        is_plain = bool(calls) and all(map(_gives_number, calls))
        returns = [own for own in nodes if isinstance(own, ast.Return)]
        return [(str(name), own) for own in returns] if is_plain and len(returns) == 1 else []

    def _direct_assignments(self, name: ast.expr) -> list[_Assignment]:
        scope = self._scopes[name]
        if isinstance(name, ast.Attribute):
            return list(self._assigning(lambda target: isinstance(target, ast.Attribute) and target.attr == name.attr))
        assert isinstance(name, ast.Name)
        everywhere = list(self._assigning(lambda target: isinstance(target, ast.Name) and target.id == name.id))
        if local := [own for own in everywhere if own[2] is scope]:
            return local
        if isinstance(scope, ast.FunctionDef) and name.id in (names := [own.arg for own in scope.args.args]):
            default = dict(zip(names[::-1], scope.args.defaults[::-1], strict=False)).get(name.id)
            given = list(self._arguments(scope, names, name.id)) or list(filter(None, [default]))
            return [(own, own, self._scopes[own]) for own in given]
        outer = self._scopes.get(scope)
        return [own for own in everywhere if own[2] is outer] or [own for own in everywhere if own[2] is self._tree]

    def _assigning(self, is_wanted: Callable[[ast.expr], bool]) -> Iterator[_Assignment]:
        for node, scope in self._scopes.items():
            if isinstance(node, ast.Assign | ast.AnnAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                pairs = (pair for own in targets for pair in _pairs(own, node.value))
                yield from ((node, value, scope) for target, value in pairs if is_wanted(target))
            elif isinstance(node, ast.AugAssign | ast.For) and is_wanted(node.target):
                yield node, None, scope

    def _arguments(self, function: ast.FunctionDef, names: list[str], name: str) -> Iterator[ast.expr]:
        owners = (own for own in self._scopes if isinstance(own, ast.ClassDef) and function in own.body)
        called = next((own.name for own in owners if function.name == "__init__"), function.name)
        position = names.index(name) - (names[0] == "self")
        for call in (node for node in self._scopes if isinstance(node, ast.Call)):
            is_it = getattr(call.func, "id", getattr(call.func, "attr", None)) == called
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
            case ast.Call():
                return _gives_number(node) or bool(self.returns_of(node))
            case ast.Name() | ast.Attribute() if depth:
                found = list(self.assignments(node))
                is_counter = (isinstance(own, ast.For) and "range(" in ast.unparse(own.iter) for own, *_ in found)
                return any(is_counter) or any(value and self._is_number(value, depth - 1) for _, value, _ in found)
        return False


def _gives_number(call: ast.Call) -> bool:
    if isinstance(call.func, ast.Attribute):
        return call.func.attr == "item" or getattr(call.func.value, "id", None) == "math"
    return getattr(call.func, "id", None) in _ON_NUMBERS


def _is_at(node: ast.BinOp | ast.Call, frame: Row, kind: str) -> bool:
    """A frame from a graph may have no columns, and then the operator has to tell."""
    if frame["col"] is None:
        return node.lineno == frame["line"] and isinstance(node, ast.BinOp) and _KINDS.get(type(node.op)) == kind
    position = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
    return position == (frame["line"], frame["end_line"], frame["col"], frame["end_col"])


def _pairs(target: ast.expr, value: ast.expr | None) -> list[tuple[ast.expr, ast.expr | None]]:
    if not isinstance(target, ast.Tuple):
        return [(target, value)]
    if isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts):
        return list(zip(target.elts, value.elts, strict=True))
    return [(own, value) for own in target.elts]

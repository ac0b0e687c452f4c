"""What the program's code does about a non-finite value, read from its syntax.

No op shows which way a branch leads, or that a number was tested after it had left the framework. So the value is
followed through the names that it is bound to, into the functions of the same file, and out to the callers.
"""

import ast
import functools
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from opscope.capture.rules.literals import value_of
from opscope.capture.stacks import CALLERS, Frame, Stack
from opscope.capture.syntax import Function, Tree, expressions_of, last_name

_TRUE_IF_BAD = ("isnan", "isinf", "isposinf", "isneginf", "is_nan", "is_inf", "isna", "isnull")
_TRUE_IF_GOOD = ("isfinite", "is_finite", "notna", "notnull")
_FILTERS = re.compile(r"nan[a-z]+|nan_to_num_?|dropna|fillna|masked_invalid")
_COLLECTS = ("append", "appendleft", "extend", "add", "update", "insert", "setdefault")
_DRAWS = ("uniform", "rand", "random")
_EXITS = ("exit", "_exit", "quit")
_REPORTS = ("print", "pprint", "warn", "warning", "info", "debug", "error", "critical", "log", "write")
_LOOPS = ast.For | ast.AsyncFor | ast.While
_MOST_CALLERS = _MOST_CALLEES = 3


class Reaction(Enum):
    MASKS = auto()  # it computes with the answer, or hands it to code that cannot be read
    SKIPS = auto()  # it takes another branch, and goes on
    FILTERS = auto()  # it keeps the value out of a total or a list, and does nothing else about it
    LEAVES = auto()  # it leaves its loop, or the program
    REPORTS = auto()  # it only says so


class CodeTest(NamedTuple):
    reaction: Reaction
    path: str
    line: int


def at(stack: Stack) -> CodeTest | None:
    """Given where a mask ran."""
    return next((CodeTest(Reaction.MASKS, own.file.path, own.position[0] or 0) for own in _callers(stack)), None)


@functools.lru_cache(maxsize=1024)
def of_test(stack: Stack) -> CodeTest | None:
    """Given where an op such as `isnan` ran. None if that is a detail of some other function of the framework's."""
    frames = _callers(stack)
    if not frames:
        return None
    tree, expressions = expressions_of(frames[0])
    tests = [node for outer in expressions for node in ast.walk(outer) if _finds_bad(node, tree) is not None]
    if frames[0].position[2] is not None:
        tests = [node for node in tests if node in expressions]
    if expressions and not tests:
        return None
    reaction = _reaction(tree, tests[0], frames[1:]) if tests else Reaction.MASKS
    return CodeTest(reaction, frames[0].file.path, frames[0].position[0] or 0)


@functools.lru_cache(maxsize=1024)
def of_answer(stack: Stack) -> Reaction:
    """Given where the answer of a test was read out."""
    frames = _callers(stack)
    tree, expressions = expressions_of(frames[0]) if frames else (None, [])
    return _reaction(tree, expressions[0], frames[1:]) if tree and expressions else Reaction.MASKS


@functools.lru_cache(maxsize=1024)
def of_read_out(stack: Stack) -> CodeTest | None:
    """Given where a value became a Python number or a NumPy array. The test that it goes on to meet, if any."""
    frames = _callers(stack)
    for depth, frame in enumerate(frames[:_MOST_CALLERS]):
        tree, expressions = expressions_of(frame)
        if not expressions:
            break
        value = _Value(tree, tree.scope_of(expressions[0]), expressions)
        for test in value.tests(_MOST_CALLEES):
            if _finds_bad(test, tree) is not None:
                reaction = _reaction(tree, test, frames[depth + 1 :], value.calls)
            else:
                reaction = Reaction.FILTERS if isinstance(test, ast.Call) else Reaction.SKIPS
            return CodeTest(Reaction.SKIPS if reaction is Reaction.MASKS else reaction, frame.file.path, test.lineno)
        if not value.is_returned:
            break
    return None


class _Value:
    """The names that hold a value within one function, or something computed from it."""

    def __init__(self, tree: Tree, scope: ast.AST, sources: list[ast.AST], names: frozenset[str] = frozenset()) -> None:
        self.calls: list[ast.Call] = []  # by which `tests` has entered other functions
        self._tree, self._sources, self._names = tree, sources, set(names)
        self._nodes = list(ast.walk(scope))
        while new := {name for node in self._nodes for name in self._bound_by(node)} - self._names:
            self._names |= new
            if any("." in name for name in new):  # an attribute is seen by the other methods too
                self._nodes = list(ast.walk(next(filter(_is_class, tree.around(scope)), scope)))

    @property
    def is_returned(self) -> bool:
        is_lambda = isinstance(self._nodes[0], ast.Lambda)
        return is_lambda or any(isinstance(node, ast.Return | ast.Yield) and self.is_in(node) for node in self._nodes)

    def is_in(self, expression: ast.AST | None) -> bool:
        nodes = ast.walk(expression) if expression else ()
        return any(node in self._sources or _key(node) in self._names for node in nodes)

    def tests(self, callees: int) -> Iterator[ast.expr]:
        for node in self._nodes:
            if not (isinstance(node, ast.Call | ast.Compare) and self.is_in(node)):
                continue
            if (
                _finds_bad(node, self._tree) is not None
                or _FILTERS.fullmatch(last_name(node))
                or self._skips_past(node)
                or _accepts_by_chance(node)
            ):
                yield node
            elif isinstance(node, ast.Call) and callees and (inner := self._within_callee(node)):
                for test in inner.tests(callees - 1):
                    self.calls = [*inner.calls, node]
                    yield test

    def branches(self) -> list[ast.If | ast.While | ast.Assert]:
        found = (node for node in self._nodes if isinstance(node, ast.If | ast.While | ast.Assert))
        return [node for node in found if self.is_in(node.test)]

    def _skips_past(self, node: ast.AST) -> bool:
        """As in `if loss > 1e4: continue`."""
        is_limit = isinstance(node, ast.Compare) and isinstance(node.comparators[-1], ast.Constant)
        branch = next((outer for outer in self._tree.around(node) if isinstance(outer, ast.stmt)), None)
        return is_limit and isinstance(branch, ast.If) and any(isinstance(item, ast.Continue) for item in branch.body)

    def _within_callee(self, call: ast.Call) -> "_Value | None":
        for callee in ast.walk(self._tree.root) if call not in self._sources else ():  # which has run already
            if isinstance(callee, ast.FunctionDef) and callee.name == last_name(call):
                names = [argument.arg for argument in callee.args.args if argument.arg not in ("self", "cls")]
                given = [*zip(names, call.args, strict=False), *((word.arg, word.value) for word in call.keywords)]
                held = frozenset(name for name, value in given if name and self.is_in(value))
                return _Value(self._tree, callee, [], held) if held else None
        return None

    def _bound_by(self, node: ast.AST) -> list[str]:
        targets: list[ast.AST]
        match node:
            case ast.Assign():
                targets, value = list(node.targets), node.value
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                targets, value = [node.target], node.value
            case ast.For() | ast.comprehension():
                targets, value = [node.target], node.iter
            case ast.Call(func=ast.Attribute(value=container, attr=method)) if method in _COLLECTS:
                targets, value = [container], node
            case _:
                return []
        return [name for target in targets for name in _keys_bound(target)] if self.is_in(value) else []


def _callers(stack: Stack) -> list[Frame]:
    return [frame for frame in reversed(stack.frames) if frame.file.owner in CALLERS]


def _accepts_by_chance(node: ast.AST) -> bool:
    """A Metropolis test, which refuses a NaN."""
    calls = (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))
    return isinstance(node, ast.Compare) and any(last_name(call) in _DRAWS for call in calls)


def _is_class(node: ast.AST) -> bool:
    return isinstance(node, ast.ClassDef)


def _key(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return f"{node.value.id}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _keys_bound(target: ast.AST) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for item in target.elts for name in _keys_bound(item)]
    if isinstance(target, ast.Subscript | ast.Starred):
        return _keys_bound(target.value)
    return [name] if (name := _key(target)) else []


def _finds_bad(node: ast.AST, tree: Tree) -> bool | None:
    """Whether a test is true of a non-finite value. None if the node is no test."""
    match node:
        case ast.Call() if last_name(node) in _TRUE_IF_BAD + _TRUE_IF_GOOD:
            return last_name(node) in _TRUE_IF_BAD
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [right]):
            if ast.dump(left) == ast.dump(right):
                return isinstance(operator, ast.NotEq)
            if any(value_of(side, tree) == float("inf") for side in (left, right)):
                return isinstance(operator, ast.Eq)
    return None


def _reaction(tree: Tree, test: ast.AST, callers: list[Frame], calls: list[ast.Call] | None = None) -> Reaction:
    """Follows the test's answer to the first branch on it. `calls` lead to the test from the innermost of `callers`."""
    places = [(tree, node) for node in (test, *(calls or ()))]
    places += [(own, found[0]) for own, found in map(expressions_of, callers) if found]
    is_true = _finds_bad(test, tree)
    for at, (own, node) in enumerate(places[:_MOST_CALLERS]):
        answer = _Value(own, own.scope_of(node), [node])
        if branches := answer.branches():
            branch = next((branch for branch in branches if branch in own.around(node)), branches[0])
            holders = (
                {*own.around(node), *ast.walk(branch.test)} if branch not in own.around(node) else own.around(node)
            )
            is_negated = bool(sum(map(_is_negation, holders)) % 2)
            is_taken = None if at or is_true is None else is_true != is_negated
            return _of_branch(branch, is_taken, [(own, branch), *places[at + 1 :]])
        for outer in own.around(node):
            if isinstance(outer, ast.comprehension | ast.IfExp):  # a filter, whatever becomes of what passes it
                break
            if isinstance(outer, ast.Call) and last_name(outer) in _REPORTS:
                return Reaction.REPORTS
        if not answer.is_returned:
            break
    return Reaction.MASKS


def _is_negation(node: ast.AST) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not | ast.Invert)


def _of_branch(
    branch: ast.If | ast.While | ast.Assert, is_taken: bool | None, places: list[tuple[Tree, ast.AST]]
) -> Reaction:
    """`is_taken` says whether a bad value leads into its body, and `places` are it and the calls that led there."""
    outers = [outer for tree, node in places for outer in tree.around(node)]
    loops = [at for at, outer in enumerate(outers) if isinstance(outer, _LOOPS)]
    is_caught = any(isinstance(outer, ast.Try) and outer.handlers for outer in outers[: max(loops, default=0)])
    if not isinstance(branch, ast.If):
        return Reaction.SKIPS if isinstance(branch, ast.Assert) and is_caught else Reaction.LEAVES
    bad, good = (branch.body, branch.orelse) if is_taken is not False else (branch.orelse, branch.body)
    function = next((at for at, outer in enumerate(outers) if isinstance(outer, Function)), len(outers))
    for statement in _statements(bad if is_taken is not None else [*bad, *good]):
        match statement:
            case ast.Continue():
                return Reaction.SKIPS
            case ast.Raise():
                return Reaction.SKIPS if is_caught else Reaction.LEAVES
            case ast.Return():
                return Reaction.SKIPS if loops and loops[0] > function else Reaction.LEAVES
            case ast.Break():
                return Reaction.LEAVES
            case ast.Expr(ast.Call() as call) if last_name(call) in _EXITS:
                return Reaction.LEAVES
            case ast.Assign(targets=[ast.Attribute()], value=ast.Constant(True)):  # as a callback asks to stop
                return Reaction.LEAVES
    only_reports = bool(bad) and all(isinstance(item, ast.Expr) and last_name(item.value) in _REPORTS for item in bad)
    if only_reports and not (good and loops):
        return Reaction.REPORTS
    return Reaction.FILTERS if all(map(_only_tallies, [*bad, *good])) else Reaction.SKIPS


def _only_tallies(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_tallies, [*statement.body, *statement.orelse]))
    if isinstance(statement, ast.Expr):
        return last_name(statement.value) in ("append", *_REPORTS)
    return isinstance(statement, ast.AugAssign | ast.Raise | ast.Pass)


def _statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """With those under a further condition, such as too many bad batches, which is taken to hold."""
    for statement in block:
        if isinstance(statement, ast.If):
            yield from (inner for inner in _statements(statement.body) if not isinstance(inner, ast.Raise))
        yield statement

"""Tells a NaN or an infinity that the program wrote as a constant from one that it computed or was given.

To the framework both are a number, so only the syntax of the call can tell.
"""

import ast
import functools
import math

from opscope.capture.stacks import CALLERS, Stack
from opscope.capture.syntax import Tree, expressions_of, last_name

_NAMES = {
    **dict.fromkeys(("inf", "Inf", "infty", "Infinity", "NINF", "PINF"), math.inf),
    **dict.fromkeys(("nan", "NaN", "NAN"), math.nan),
}
_TAKE_A_VALUE = ("where", "tensor", "as_tensor", "scalar_tensor", "full", "full_like", "new_full", "fill", "fill_")
_MOST_ALIASES = 3


@functools.lru_cache(maxsize=4096)
def is_written_out(stack: Stack, *, is_nan: bool, depth: int = 2) -> bool:
    """Whether such a constant is in the op's own expression, or in that of one of its `depth` innermost callers."""
    callers = [frame for frame in stack.frames if frame.file.owner in CALLERS]
    for tree, expressions in map(expressions_of, (*callers[-depth:], *stack.frames[-1:])):
        values = (value_of(node, tree) for expression in expressions for node in ast.walk(expression))
        if any(value is not None and math.isnan(value) == is_nan for value in values):
            return True
    return False


def was_given_nan(stack: Stack) -> bool:
    """False for a NaN that is the framework's own way to say "undefined", inside some other function of its own."""
    caller = next((frame for frame in reversed(stack.frames) if frame.file.owner in CALLERS), None)
    expressions = expressions_of(caller)[1] if caller else []
    takes_a_value = any(isinstance(node, ast.Subscript) or last_name(node) in _TAKE_A_VALUE for node in expressions)
    return takes_a_value or not expressions or is_written_out(stack, is_nan=True, depth=1)


def value_of(node: ast.AST, tree: Tree, aliases: int = _MOST_ALIASES) -> float | None:
    """The NaN or infinity that the node is, whatever its sign."""
    match node:
        case ast.UnaryOp(operand=operand):
            return value_of(operand, tree, aliases)
        case ast.Constant(float(number)):
            return None if math.isfinite(number) else number
        case ast.Call(args=[ast.Constant(str(text))]) if last_name(node).startswith("float"):
            return _NAMES.get(text.strip().lstrip("+-").lower()[:3])
        case ast.Call(args=[inner]) if last_name(node).startswith("float"):
            return value_of(inner, tree, aliases)
        case ast.Name() | ast.Attribute() if aliases:
            return _value_of_name(node, tree, aliases - 1)
    return None


def _value_of_name(node: ast.Name | ast.Attribute, tree: Tree, aliases: int) -> float | None:
    """A name that the file binds is a constant if it is only ever bound to one. Any other is known by its name."""
    name = last_name(node)
    bound = [value for value in _bindings(tree).get((type(node), name), ()) if value is not node]
    if not bound or (isinstance(node, ast.Attribute) and name in _NAMES):
        words = name.lower().split("_") if name.isupper() else [name]  # as in an imported NEG_INF
        return next((_NAMES[word] for word in words if word in _NAMES), None)
    values = [None if value is None else value_of(value, tree, aliases) for value in bound]
    return None if None in values else values[0]


@functools.lru_cache(maxsize=32)
def _bindings(tree: Tree) -> dict[tuple[type, str], list[ast.AST | None]]:
    """What each name and attribute is bound to anywhere in the file. None stands for what is no expression."""
    found: dict[tuple[type, str], list[ast.AST | None]] = {}
    for node in ast.walk(tree.root):
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.setdefault((type(node), last_name(node)), []).append(_assigned_to(node, tree))
        elif isinstance(node, ast.arguments):
            plain = [*node.posonlyargs, *node.args]
            defaults = [*[None] * (len(plain) - len(node.defaults)), *node.defaults, *node.kw_defaults]
            for argument, default in zip([*plain, *node.kwonlyargs], defaults, strict=True):
                found.setdefault((ast.Name, argument.arg), []).append(default)
    return found


def _assigned_to(target: ast.AST, tree: Tree) -> ast.AST | None:
    outer = next(tree.around(target))
    if isinstance(outer, ast.Tuple):
        values = _assigned_to(outer, tree)
        is_paired = isinstance(values, ast.Tuple) and len(values.elts) == len(outer.elts)
        return values.elts[outer.elts.index(target)] if is_paired else None  # type: ignore[union-attr, arg-type]
    return outer.value if isinstance(outer, ast.Assign | ast.AnnAssign) else None

"""What Python's own parser finds in an excerpt of source."""

import ast
import io
import tokenize
import warnings
from contextlib import suppress
from dataclasses import replace

from opscope.analysis.results import Excerpt


def heading_only(excerpt: Excerpt) -> Excerpt:
    """Python places a loop's fetch of its next item on the whole loop, body and all. Likewise the ends of a `with`."""
    match _statement(excerpt):
        case ast.For(iter=last) | ast.AsyncFor(iter=last):
            pass
        case ast.With(items=[*_, item]) | ast.AsyncWith(items=[*_, item]):
            last = item.optional_vars or item.context_expr
        case _:
            return excerpt
    lines = excerpt.lines[: (last.end_lineno or last.lineno) - 1]
    return replace(excerpt, lines=lines, end=len(lines[-1]))


def floats_in(excerpt: Excerpt) -> list[float]:
    """From its tokens, since a frame that has no columns may be only a part of a statement."""
    text = "\n".join([*excerpt.lines[:-1], *(line[: excerpt.end] for line in excerpt.lines[-1:])])[excerpt.start :]
    numbers = []
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NUMBER and isinstance(number := ast.literal_eval(token.string), float):
                numbers.append(number)
    return numbers


def _statement(excerpt: Excerpt) -> ast.stmt | None:
    """The one that begins where a longer excerpt does. It is parsed a line down, in a block that allows its indent."""
    if len(excerpt.lines) < 2:
        return None
    lead = "if 1:" if excerpt.lines[0][:1].isspace() else ""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse("\n".join([lead, *excerpt.lines]))):
            if isinstance(node, ast.stmt) and node.lineno == 2 and excerpt.start in (None, node.col_offset):
                return node
    return None

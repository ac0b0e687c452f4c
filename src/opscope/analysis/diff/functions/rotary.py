"""Rotary position embedding: `x * cos ± x' * sin`, where `x'` holds the element that each is paired with."""

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function, Option
from opscope.recording.vocabulary import Kind

_MOST_VISITED = 24
_SLACK = 1e-4
_HINT = "The angles differ, so look at the base (theta), at any scaling of it, and at the positions."


def rotary(terms: Expressions, key: int) -> Function | None:
    events, products = terms.events, terms.sources(key)
    if terms.kind(key) not in (Kind.ADD, Kind.SUB) or len(products) != 2:
        return None
    tables, rotated = [], set[int]()
    for product in products:
        operands = terms.operands(product) if terms.kind(product) == Kind.MUL else []
        own = [operand for operand in operands if _is_table(terms, operand)]
        if len(operands) != 2 or len(own) != 1:
            return None
        tables += own
        rotated |= _rearranged_from(terms, next(operand for operand in operands if operand not in own))
    squares = sum(events.norm[table] ** 2 / events.size[table] for table in tables)
    if len(rotated) != 1 or not abs(squares - 1) < 0.01:  # as those of a cosine and a sine add up to
        return None
    (x,) = rotated
    cosine = max(tables, key=lambda table: events.mean[table])
    making = {op for table in tables for op in _behind(terms, table)}
    option = Option("The mean cosine of the rotary angles", float(events.mean[cosine]), key, slack=_SLACK, hint=_HINT)
    return Function("rotary embedding", key, frozenset(terms.between(x, key) | making), key, [x], {"angles": option})


def _is_table(terms: Expressions, event: int) -> bool:
    return not terms.events.is_deep[event] and terms.events.min[event] >= -1 and terms.events.max[event] <= 1


def _rearranged_from(terms: Expressions, event: int) -> set[int]:
    found, waiting = set[int](), [event]
    for own in waiting:
        is_passed = terms.events.facts(own).only_moves or terms.primitive(own) == "neg"
        if is_passed and (operands := terms.operands(own)) and len(waiting) < _MOST_VISITED:
            waiting += operands
        else:
            found.add(own)
    return found


def _behind(terms: Expressions, table: int) -> list[int]:
    found = [table]
    for own in found:
        found += terms.operands(own) if len(found) < _MOST_VISITED else []
    return found

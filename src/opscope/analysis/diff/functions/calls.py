"""Any other function: one op, or the ops that JAX runs for one call."""

import math

from opscope.analysis.diff.expressions import Expressions
from opscope.analysis.diff.functions.function import Function, Option
from opscope.analysis.diff.functions.normalisation import variance_options

_MOST_PARTS = 64


def call(terms: Expressions, key: int) -> Function:
    ops = _parts(terms, key)
    result = max((op for op in ops if terms.events.roundoff[op]), default=key)
    name, operands, options = terms.name(key), terms.read_by(ops), {}
    if len(ops) == 1 and (factor := terms.factor(key)) is not None:
        name, options["factor"] = "mul", Option("The factor", factor, key)
    elif len(ops) == 1 and (addend := terms.addend(key)) is not None:
        options["addend"] = Option("The number that is added", addend, key)
    elif name == "pow" and (exponent := terms.number(key, second=True)) is not None:
        options["exponent"] = Option("The exponent", exponent, key)
    elif name in ("var", "std"):
        options |= variance_options(terms, result)
    elif name in ("leakyrelu", "elu") and operands:
        options |= _below_zero(terms, name, operands[0], result)
    along = ((op, axes) for op in sorted(ops) if not terms.events.facts(op).only_moves and (axes := terms.axes(op)))
    for op, axes in list(along)[:1]:
        options["axis"] = Option(f"The axis of {name}", axes[0] if len(axes) == 1 else axes, op)
    return Function(name, key, frozenset(ops), result, operands, options)


def _parts(terms: Expressions, key: int) -> set[int]:
    events, own, found = terms.events, terms.events.facts(key), [key]
    for part in found if own.is_part else ():
        for other in {*events.inputs(part), *events.readers(part)[:_MOST_PARTS].tolist()} - set(found):
            facts = events.facts(other)
            if (facts.op, facts.texts, facts.phase) == (own.op, own.texts, own.phase) and len(found) < _MOST_PARTS:
                found.append(other)
    return set(found)


def _below_zero(terms: Expressions, name: str, x: int, result: int) -> dict[str, Option]:
    """It is measured at the lowest element, since each framework has its own default and leaves that unsaid."""
    lowest, became = terms.events.min[[x, result]].tolist()
    if not lowest < 0:
        return {}
    slope = float(f"{became / (lowest if name == 'leakyrelu' else math.expm1(lowest)):.4g}")
    return {
        "slope": Option(
            "The slope below zero" if name == "leakyrelu" else "The alpha of ELU", slope, result, slack=1e-3
        )
    }

"""Takes away the probes that a call can do without. Each costs a pass over a tensor, and keeps its op from fusing.

Guard mode keeps those of the values that meet a check for harm, or that leave what one replay covers. Trace mode must
also show that every other value was finite, for which a probe further on is often covering probe enough.
"""

import re

import tensorflow as tf

from opscope.capture.tensorflow import ops
from opscope.capture.tensorflow.plan import Body, Op, Role, Value
from opscope.formats.tensorflow_ops import family
from opscope.recording.vocabulary import Kind

# These make a non-finite value only by overflow.
_OVERFLOWS = re.compile("Add|AddN|BiasAdd(Grad)?|Sub|Mul|Square|SquaredDifference|(Batch)?MatMul|Sum|Mean|Cast")
# One non-finite element in any input of these is sure to leave one in the result.
_KEEPS = re.compile(
    f"{_OVERFLOWS.pattern}|Abs|Neg|Sqrt|Log|Identity|StopGradient|Reshape|ExpandDims|Squeeze|Transpose|Tile|"
    "BroadcastTo|Concat|Pack|Assign(Add|Sub)?VariableOp"
)


def thin_probes(top: Body) -> None:
    leaving = _leaving(top)
    for body in top.walk():
        for value in body.values():
            value.is_sized = value.is_probed
            value.is_probed |= value in leaving and body.is_guarded
        for op in reversed(body.ops):
            for value in (own for own in op.outputs if not own.is_checked and own not in leaving):
                is_vouched_for = stays_finite(op) or (value.covering_probe is not None and _only_overflows(op))
                value.is_probed &= not body.is_guarded and not is_vouched_for
            for value in (own for own in op.values if own.is_probed):
                value.covering_probe = None
            _pass_covering_probe_back(body, op)


def stays_finite(op: Op) -> bool:
    """Whether its results are finite if its inputs are, as far as the plan shows those."""
    has_plain_inputs = bool(op.inputs) and all(given and given.is_plain and not given.variable for given in op.inputs)
    is_safe = ops.stays_finite(op.node.op) or op.traits.type.kind == Kind.VIEW
    return op.role is Role.COMPUTE and has_plain_inputs and is_safe


def _only_overflows(op: Op) -> bool:
    """A division by one number, as in the gradient of a mean, can also fail, but then in every element."""
    if op.node.op == "RealDiv":
        return (divisor := op.inputs[1]) is not None and divisor.shape == ()
    return bool(_OVERFLOWS.fullmatch(family(op.node.op))) or op.traits.type.kind == Kind.MATMUL


def _pass_covering_probe_back(body: Body, op: Op) -> None:
    name, result = family(op.node.op), op.first
    if op.role is not Role.COMPUTE or not result.is_float or 0 in (result.shape or ()) or not body.is_probed:
        return
    if covering_probe := result if result.is_probed else result.covering_probe:
        kept = op.inputs if _KEEPS.fullmatch(name) else op.inputs[:1] if name == "RealDiv" else []
        for given in kept:
            if given and given.is_float and given.body is body and not tf.as_dtype(given.dtype).is_complex:
                given.covering_probe = given.covering_probe or covering_probe


def _leaving(top: Body) -> set[Value]:
    """The values that a replay cannot follow further or back, and those that the program itself tests."""
    found: list[Value | None] = []
    for body in (body for body in top.walk() if body.is_probed):
        if body is top or body.reports:
            found += (result for result in body.results if result and result.body is body)
        for op in body.ops:
            is_opaque = bool(op.bodies) and not op.bodies[-1].is_probed
            if is_opaque or any(given and given.is_in_v1_flow for given in op.inputs):
                found += (value for value in op.outputs if value.is_probed)
            elif not op.bodies and not op.writes and not all(value.is_plain for value in op.outputs):
                found += op.inputs  # into a list or a dataset
            elif (op.role is Role.TAPED and not op.writes) or op.traits.is_test:
                found += op.inputs
    return {value for value in found if value and value.is_float and not value.is_in_v1_flow and not value.variable}

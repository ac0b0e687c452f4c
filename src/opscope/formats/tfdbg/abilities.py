"""What each op can do to a non-finite value, as far as a dump's counts can be held against it."""

import re

from opscope.formats.structure import UNKNOWN_OP, Node, Site
from opscope.formats.tensorflow_ops import family
from opscope.formats.tfdbg.measures import Measure
from opscope.recording.vocabulary import ELEMENTWISE, Kind

_ONLY_MOVE = {Kind.INPUT, Kind.EMPTY, Kind.FILL, Kind.VIEW, Kind.MOVE, Kind.WHERE, Kind.CLAMP, Kind.EXTREMUM}
_LIMITED_DOMAIN = {
    *(Kind.DIV, Kind.RECIPROCAL, Kind.REMAINDER, Kind.POW, Kind.LOG, Kind.LOG1P, Kind.XLOGY, Kind.SQRT, Kind.RSQRT),
    *(Kind.ACOS, Kind.ACOSH, Kind.ATANH, Kind.LOGIT, Kind.GAMMA, Kind.LINALG),
}
MIXING = {Kind.MATMUL, Kind.SUM, Kind.MEAN, Kind.NORM, Kind.NORMALIZE, Kind.LOSS, Kind.CTC, Kind.LINALG}
_SINGULAR_GRADIENTS = {"SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"}
_WRITES = re.compile(r"Assign(Add|Sub)?(VariableOp)?|(Resource)?(Sparse)?Apply[A-Z]\w*|Resource(Scatter\w+|\w+Assign)")
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "Variable", "VariableV2"}
_ENTRIES = re.compile(
    r"(MultiDevice)?IteratorGetNext\w*|QueueDequeue\w*|Restore|_Arg|Parse\w+|Decode\w+|StringToNumber"
)
_FROM_COMPLEX = re.compile(r"Real|Imag|Angle|ComplexAbs|IRFFT\w*")


def computes(node: Node) -> bool:
    """Whether it could make a non-finite value from finite ones."""
    return node.kind not in _ONLY_MOVE and node.op != UNKNOWN_OP and node.callee is None


def is_prone(node: Node, result: Measure) -> bool:
    """Whether ordinary finite inputs give such a result, so that it need not have been handed one."""
    return (
        node.kind in _LIMITED_DOMAIN
        or node.op in _SINGULAR_GRADIENTS
        or (node.kind == Kind.EXP and not result.nan and not result.neg_inf)
    )


def could_give(source: Measure, result: Measure) -> bool:
    """A NaN never becomes an Inf."""
    return result.nan != 0 or source.nan is None or bool(source.pos_inf or source.neg_inf)


def is_alike(source: Measure, result: Measure) -> bool:
    """Whether the result needs no Inf to have become NaN."""
    return not result.nan or source.nan != 0


def same_counts(one: Measure, other: Measure) -> bool:
    return one[:5] == other[:5]


def bad_count(measure: Measure) -> int:
    return (measure.nan or 0) + (measure.pos_inf or 0) + (measure.neg_inf or 0)


def value_positions(site: Site, inputs: int) -> range:
    """The inputs that hold floats. The others are shapes, axes, indices or conditions."""
    node, op = site.node, family(site.node.op)
    if op == "IdentityN":
        return range(inputs)[site.slot or 0 :][:1]
    if node.kind == Kind.WHERE or op in ("Fill", "Split"):
        return range(1, inputs)
    if op == "Concat":
        return range(inputs - 1)
    if "Backprop" in op or op.startswith(("Sparse", "Random", "Stateless", "Truncated")):
        return range(inputs)[
            {"Conv2DBackpropInput": slice(1, 3), "Conv2DBackpropFilter": slice(0, 3, 2)}.get(op, slice(0))
        ]
    if node.kind in ELEMENTWISE or node.kind in (Kind.MATMUL, Kind.NORMALIZE, Kind.LINALG, Kind.LOSS):
        return range(inputs)
    return range(inputs if op in ("Pack", "Merge", *_SINGULAR_GRADIENTS) else min(inputs, 1))


def writes_variable(node: Node) -> bool:
    return bool(_WRITES.fullmatch(family(node.op)))


def reads_variable(node: Node) -> bool:
    return node.op in _READS


def brings_data(node: Node) -> bool:
    if node.op == "Placeholder" and node.graph:
        return node.graph.parent is None or (node.graph.feeds_data and not node.graph.is_branch_or_body)
    return bool(_ENTRIES.fullmatch(family(node.op))) or (node.op == "OptionalGetValue" and "grad" not in node.name)


def reads_complex(node: Node) -> bool:
    return bool(_FROM_COMPLEX.fullmatch(node.op))

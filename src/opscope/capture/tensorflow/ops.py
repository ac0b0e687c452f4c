"""What capture needs to know of a TensorFlow op, from its type and its attributes."""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from opscope.capture.arrays.damage import COPYING
from opscope.capture.rules.runs import Traits
from opscope.capture.sites import Attributes, OpType
from opscope.capture.tensorflow import private
from opscope.formats.tensorflow_ops import family, kind_of
from opscope.recording.vocabulary import Kind

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
VARIABLE_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp")

_POINTWISE_KINDS = (
    *(Kind.WHERE, Kind.CAST, Kind.CLAMP, Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.RECIPROCAL, Kind.REMAINDER),
    *(Kind.POW, Kind.EXP, Kind.LOG, Kind.LOG1P, Kind.XLOGY, Kind.SQRT, Kind.RSQRT, Kind.ACOS, Kind.ACOSH, Kind.ATANH),
    *(Kind.ATAN2, Kind.LOGIT, Kind.GAMMA),
)
_POINTWISE = re.compile(
    "(Abs|Neg|Sign|Floor|Ceil|Round|Rint|Sin|Cos|Tan|Atan|Asinh|Tanh|Sigmoid|Softplus|Softsign|Elu|Selu|LeakyRelu|"
    "Relu6?|Erfc?|Xlog1py|Real|Imag|Conj|Complex|ComplexAbs|Sqrt|Rsqrt|Reciprocal|Inv)(Grad)?|"
    "(Resource)?Apply.*"
)
_BOUNDED = ("Abs", "Neg", "ReluGrad", "Sigmoid", "Softmax", "Tanh")
_MASKING = ("Select", "MatrixBandPart", "MatrixSetDiag", "TensorScatterUpdate", "DivNoNan", "MulNoNan")
_WRITES = re.compile(r"Assign|(Resource)?(Sparse)?Apply|(Resource)?Scatter(?!Nd$)|ResourceStridedSliceAssign|Rng")
_EXPORTS = re.compile("DatasetToGraph|DatasetFingerprint|(Save|Snapshot|Register)Dataset")
_WORDS = {"x": "input", "features": "input", "y": "other"}
_LONGEST_ATTRIBUTE = 32


class Output(NamedTuple):
    argument: str  # the name of the output argument, and the index within it
    at: int
    dtype: int


@dataclass(frozen=True, slots=True)
class EagerOp:
    """An op type, with what is asked of it for every eager op worked out once."""

    name: str
    traits: Traits
    writes: bool = False
    is_assignment: bool = False
    reads_variable: bool = False
    is_view: bool = False
    stays_finite: bool = False  # if its inputs are
    gives_batch: bool = False
    is_collective: bool = False


@functools.lru_cache(maxsize=4096)
def eager_op(op_type: str | bytes) -> EagerOp | None:
    """None for a function, which callbacks hear of too."""
    if private.op_def(name := tf.compat.as_str(op_type)) is None:
        return None
    traits = traits_of(name, Kind.INPUT if name == "OptionalGetValue" else None)  # which is how Keras takes a batch
    return EagerOp(
        name,
        traits,
        writes=writes_variables(name),
        is_assignment=is_assignment(name),
        reads_variable=name in VARIABLE_READS,
        is_view=traits.type.kind == Kind.VIEW,
        stays_finite=stays_finite(name),
        gives_batch=traits.type.kind == Kind.INPUT,
        is_collective=is_collective(name),
    )


@functools.cache
def traits_of(op_type: str, kind: Kind | None = None) -> Traits:
    name, kind = family(op_type), kind or kind_of(op_type)
    return Traits(
        OpType(op_type, op_type, kind),
        is_pointwise=kind in _POINTWISE_KINDS or bool(_POINTWISE.fullmatch(name)),
        copies=kind in COPYING,
        masks=name in _MASKING,
        is_test=name in ("IsNan", "IsInf", "IsFinite"),
        is_comparison=name in ("Equal", "NotEqual"),
        chooses=kind == Kind.CHOICE and name != "TopK",
        picks=name == "TopK",  # which is also how TensorFlow sorts
    )


@functools.cache
def stays_finite(op_type: str) -> bool:
    """Whether the op gives finite results whenever its inputs are finite."""
    kind = kind_of(op_type)
    moves = kind == Kind.MOVE and not op_type.startswith(("TensorList", "TensorArray", "ScatterNd"))
    return moves or kind in (Kind.WHERE, Kind.CLAMP) or op_type in _BOUNDED


@functools.cache
def writes_variables(op_type: str) -> bool:
    """Whether the op updates each variable that it is given."""
    return bool(_WRITES.match(op_type))


def validates(traits: Traits) -> bool:
    """Whether the op raises on a non-finite input, or on the answer of a test for one."""
    return traits.type.op.startswith(("CheckNumerics", "Assert")) or traits.type.kind == Kind.LINALG


def is_collective(op_type: str) -> bool:
    """Whether the op gives values that other replicas sent. A broadcast's are taken as data."""
    return op_type.startswith(("CollectiveReduce", "CollectiveGather", "CollectiveAllToAll", "NcclAllReduce"))


def exports_dataset(op_type: str) -> bool:
    """Whether the op writes, sends or hashes the graph of a dataset."""
    return bool(_EXPORTS.match(op_type))


def makes_dataset(op_type: str) -> bool:
    outputs = [argument.type for argument in private.op_def(op_type).output_arg]
    return "Dataset" in op_type and outputs == [tf.variant.as_datatype_enum]


def is_assignment(op_type: str) -> bool:
    return op_type in ("Assign", "AssignVariableOp")


def may_reshape_variable(node: Any) -> bool:
    return is_assignment(node.op) and not ("validate_shape" in node.attr and node.attr["validate_shape"].b)


@functools.lru_cache(maxsize=4096)
def is_stateful(op_type: str) -> bool:
    definition = private.op_def(op_type)
    return definition is None or bool(definition.is_stateful)


@functools.lru_cache(maxsize=1024)
def operand_names(op_type: str, count: int) -> list[str]:
    arguments = list(getattr(private.op_def(op_type), "input_arg", ()))
    names = [argument.name for argument in arguments]
    if len(names) != count:
        lists = [at for at, argument in enumerate(arguments) if argument.number_attr or argument.type_list_attr]
        if len(lists) != 1:
            return [f"input {at}" for at in range(count)]
        names[lists[0] : lists[0] + 1] = [f"{names[lists[0]]}[{at}]" for at in range(count - len(names) + 1)]
    # Beside other arguments, `x` and `y` mean what the op says.
    return [_WORDS.get(name, name) for name in names] if names in (["x"], ["features"], ["x", "y"]) else names


def attribute(node: Any, name: str) -> Any:
    """The AttrValue of a node, or its default."""
    if name in node.attr:
        return node.attr[name]
    return next(item.default_value for item in private.op_def(node.op).attr if item.name == name)


def outputs_of(node: Any, definition: Any) -> list[Output]:
    """Every output slot of a node, whether or not anything reads it."""
    outputs = []
    for argument in definition.output_arg:
        if argument.type_list_attr:
            dtypes = list(attribute(node, argument.type_list_attr).list.type)
        else:
            dtypes = [argument.type or attribute(node, argument.type_attr).type]
            dtypes *= attribute(node, argument.number_attr).i if argument.number_attr else 1
        outputs += [Output(argument.name, at, dtype) for at, dtype in enumerate(dtypes)]
    return outputs


def function_names(node: Any) -> list[str]:
    """The functions that a node calls: branches in order of their index, or a loop's condition and then its body."""
    if node.op.endswith("If"):
        return [node.attr["else_branch"].func.name, node.attr["then_branch"].func.name]
    if node.op.endswith("Case"):
        return [function.name for function in node.attr["branches"].list.func]
    if node.op in LOOPS:
        return [node.attr["cond"].func.name, node.attr["body"].func.name]
    return [node.attr["f"].func.name] if node.op in CALLS else []


def executable_attributes(node: Any) -> tuple[Any, ...]:
    """A node's attributes, in the form that eager execution takes."""
    public = sorted(name for name in node.attr if not name.startswith("_"))
    return tuple(item for name in public for item in (name, _executable(node.attr[name])))


def recorded_attributes(op_type: str, flat: tuple[Any, ...] | None) -> Attributes:
    """From names and values in turn, as eager execution has them."""
    types = {item.name: item.type for item in getattr(private.op_def(op_type), "attr", ())}
    given = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
    return tuple((name, _recorded(value, types.get(name, ""))) for name, value in given.items())


def _executable(value: Any) -> Any:
    if (field := value.WhichOneof("value")) != "list":
        return None if field is None else _plain(field, getattr(value, field))
    return [_plain(description.name, item) for description, items in value.list.ListFields() for item in items]


def _plain(field: str, value: Any) -> Any:
    return tf.TensorShape(value) if field == "shape" else value.name if field == "func" else value


def _recorded(value: Any, attribute_type: str) -> Any:
    if isinstance(value, list | tuple):
        return [_recorded(item, attribute_type) for item in value[:_LONGEST_ATTRIBUTE]]
    if "type" in attribute_type and value is not None:
        return tf.as_dtype(value).name
    if attribute_type == "tensor":
        size = tf.TensorShape(value.tensor_shape).num_elements()
        return _recorded(tf.make_ndarray(value).tolist(), "") if size <= _LONGEST_ATTRIBUTE else f"{size} elements"
    if isinstance(value, bytes):
        return value[:200].decode(errors="replace")
    return value if value is None or isinstance(value, int | float | str) else str(getattr(value, "name", value))

"""What JAX's primitives and library functions mean, in the recording's framework-neutral words."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from opscope.capture.jax import private
from opscope.capture.rules.runs import Traits
from opscope.capture.sites import Attributes, OpType
from opscope.recording.vocabulary import Kind


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _by_member(members: dict[Kind, str]) -> dict[str, Kind]:
    return {name: kind for kind, names in members.items() for name in names.split()}


# Besides primitives, these tables have the names that program.py gives to arguments and to the edges of loops.
_KINDS = _by_member({
    Kind.INPUT: "input",
    Kind.FILL: "iota full",
    Kind.VIEW: """argument constant carry grad reshape squeeze expand_dims copy stop_gradient name stage device_put
        sharding_constraint reshard layout_constraint relayout optimization_barrier pvary""",
    Kind.MOVE: """broadcast_in_dim transpose rev slice dynamic_slice dynamic_update_slice gather scatter concatenate pad
        split stack unstack tile sort scan while cond xs shard unshard all_gather all_gather_invariant all_to_all
        ppermute""",
    Kind.WHERE: "select_n finished",
    Kind.CAST: "convert_element_type reduce_precision",
    Kind.CLAMP: "max min clamp",
    Kind.ADD: "add add_any scatter-add",
    Kind.SUB: "sub",
    Kind.MUL: "mul square",
    Kind.DIV: "div",
    Kind.REMAINDER: "rem",
    Kind.POW: "pow integer_pow cbrt",
    Kind.EXP: "exp exp2 expm1 exp2m1 sinh cosh",
    Kind.LOG: "log log2",
    Kind.LOG1P: "log1p log2p1",
    Kind.SQRT: "sqrt",
    Kind.RSQRT: "rsqrt",
    Kind.ACOS: "acos asin acospi asinpi",
    Kind.ACOSH: "acosh",
    Kind.ATANH: "atanh erf_inv",
    Kind.ATAN2: "atan2 atan2pi",
    Kind.GAMMA: "lgamma digamma polygamma",
    Kind.MATMUL: "dot_general dot_general_ext conv_general_dilated ragged_dot_general",
    Kind.SUM: "psum psum_invariant reduce_scatter reduce_sum reduce_prod cumsum cumprod reduce_window_sum",
    Kind.EXTREMUM: "reduce_max reduce_min cummax cummin reduce_window_max reduce_window_min scatter-max scatter-min",
    Kind.LOGSUMEXP: "cumlogsumexp",
    Kind.LINALG: "cholesky triangular_solve lu eigh eig svd qr geqrf custom_linear_solve tridiagonal_solve schur",
    Kind.CHOICE: "argmax argmin top_k approx_top_k",
    Kind.READ: "debug_print debug_callback",
})  # fmt: skip
_FUNCTION_KINDS = _by_member({
    Kind.MOVE: "take take_along_axis getitem",
    Kind.WHERE: "where select nan_to_num",
    Kind.CLAMP: "clip relu",
    Kind.LOG: "log2 log10",
    Kind.XLOGY: "xlogy",
    Kind.LOGIT: "logit",
    Kind.MEAN: "mean nanmean average",
    Kind.VARIANCE: "var std nanvar nanstd",
    Kind.NORM: "norm vector_norm hypot",
    Kind.LOGSUMEXP: "logsumexp",
    Kind.SOFTMAX: "softmax log_softmax",
    Kind.LINALG: "cholesky inv solve det slogdet pinv lstsq eigh svd",
})  # fmt: skip
# The one primitive at which a function fails in the way that it is known for.
_STANDS_FOR_FUNCTION = {("softmax", "sub"), ("log_softmax", "sub"), ("norm", "sqrt"), ("std", "sqrt")}
_NUMPY_NAMES = {
    "select_n": "where", "convert_element_type": "astype", "dot_general": "matmul", "conv_general_dilated": "conv",
    "broadcast_in_dim": "broadcast", "integer_pow": "pow", "add_any": "add", "max": "maximum", "min": "minimum",
    "reduce_sum": "sum", "reduce_prod": "prod", "reduce_max": "max", "reduce_min": "min", "reduce_and": "all",
    "reduce_or": "any", "acos": "arccos", "asin": "arcsin", "atan": "arctan", "atan2": "arctan2", "acosh": "arccosh",
    "atanh": "arctanh", "asinh": "arcsinh", "is_finite": "isfinite", "logistic": "sigmoid", "stage": "asarray",
    "finished": "while", "unshard": "shard_map", "psum_invariant": "psum",
}  # fmt: skip
_OPERAND_NAMES = {
    "select_n": ("condition", "y", "x"),
    "clamp": ("min", "x", "max"),
    "pow": ("base", "exponent"),
    "integer_pow": ("base", "exponent"),
    "gather": ("x", "indices"),
}

_POINTWISE_KINDS = {
    *(Kind.WHERE, Kind.CAST, Kind.CLAMP, Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.REMAINDER, Kind.POW, Kind.EXP),
    *(Kind.LOG, Kind.LOG1P, Kind.SQRT, Kind.RSQRT, Kind.ACOS, Kind.ACOSH, Kind.ATANH, Kind.ATAN2, Kind.GAMMA),
}
_BOUNDED = _set("neg abs sign floor ceil round tanh logistic sin cos atan asinh erf erfc real imag conj complex")
_POINTWISE = _BOUNDED | _set("""eq ne lt le gt ge and or xor not is_finite tan nextafter igamma igammac zeta bessel_i0e
    bessel_i1e argument constant carry grad copy stop_gradient name stage device_put sharding_constraint reshard
    one_minus_square polynomial fma fmuladd sinpi cospi tanpi atanpi""")
_NOT_POINTWISE = _set("scatter-add finished")
_TESTS = _set("isnan isinf isfinite isposinf isneginf")
_MASKS = _set("scatter dynamic_update_slice")
_PICKS = _set("sort argsort")

# For choosing probes: ops that keep a NaN or an infinity non-finite, and those of them that make one only by overflow.
OVERFLOWS = _set("add add_any sub mul square integer_pow dot_general reduce_sum cumsum convert_element_type")
_KEEPS = OVERFLOWS | _set("""neg abs sqrt log div reshape squeeze transpose broadcast_in_dim concatenate copy
    stop_gradient""")
# A program passes its own constants to these, while in any other function a NaN is JAX's way to say "undefined".
_TAKES_CONSTANTS = _set(
    "where select full full_like pad array asarray set get take take_along_axis nan_to_num piecewise"
)
_HIDE_NOTHING = _set("reduce reduce_window select_and_scatter cond")  # a `cond` that is left picks code by platform
_CALLBACKS = _set("pure_callback io_callback")


def as_part_of(function: str, part: OpType) -> OpType:
    """An op goes by the name of the library function that the program called."""
    is_typical = (function, part.kernel) in _STANDS_FOR_FUNCTION
    return OpType(function, part.kernel, _FUNCTION_KINDS[function] if is_typical else part.kind)


def kind_of(primitive: str) -> Kind:
    return _KINDS.get(primitive, Kind.OTHER)


def is_mutable(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def moves_only(primitive: str) -> bool:
    return kind_of(primitive) in (Kind.VIEW, Kind.MOVE, Kind.FILL, Kind.CAST)


def operand_name(primitive: str, at: int, count: int) -> str:
    names = _OPERAND_NAMES.get(primitive, ("x", "y") if count <= 2 else ())
    return names[at] if at < len(names) else f"operand {at}"


def settings_of(equation: Any) -> Attributes:
    """The parameters that stand where an operand could."""
    return (("exponent", equation.params["y"]),) if equation.primitive.name == "integer_pow" else ()


@functools.cache
def traits_of(primitive: str) -> Traits:
    own = kind_of(primitive)
    return Traits(
        OpType(_NUMPY_NAMES.get(primitive, primitive), primitive, own),
        is_pointwise=(own in _POINTWISE_KINDS or primitive in _POINTWISE) and primitive not in _NOT_POINTWISE,
        copies=own in (Kind.VIEW, Kind.MOVE, Kind.WHERE, Kind.FILL),
        masks=own == Kind.WHERE or primitive in _MASKS,
        is_test=primitive == "is_finite",
        is_comparison=primitive in ("eq", "ne"),
        chooses=own == Kind.CHOICE,
        picks=primitive in _PICKS,
    )


def as_factor(traits: Traits) -> Traits:
    """A factor of a derivative is computed before the program can mask the op's result, and by no choice of its own.

    So it only carries a deliberate value, which comes to something when a gradient is multiplied by it.
    """
    return Traits(traits.type, is_pointwise=traits.is_pointwise, copies=True)


def traits_of_function(name: str, jaxpr: Any) -> Traits:
    """Those of one of JAX's jitted functions that runs eagerly, as one op. `jaxpr` has only what gives its results."""
    equations = list(leaves(jaxpr))
    parts = [traits_of(equation.primitive.name) for equation in equations] or [traits_of("copy")]
    on_floats = [part for part, equation in zip(parts, equations, strict=False) if _touches_floats(equation)]
    working = [part for part in on_floats or parts if not moves_only(part.type.kernel)]
    moving = [part for part in on_floats or parts if part.type.kind != Kind.VIEW]
    is_pointwise = all(map(_is_pointwise, equations))
    if len(working) == 1 and name not in _FUNCTION_KINDS and name not in _TESTS:
        return working[0]._replace(is_pointwise=is_pointwise)
    if not working:
        return (moving or parts)[-1]._replace(is_pointwise=is_pointwise, picks=name in _PICKS)
    kind = _FUNCTION_KINDS.get(name, Kind.OTHER)
    return Traits(
        OpType(name, name, kind),
        is_pointwise=is_pointwise,
        copies=kind in (Kind.WHERE, Kind.MOVE),
        masks=kind == Kind.WHERE or name.startswith("nan"),
        is_test=name in _TESTS,
        picks=name in _PICKS,
    )


def leaves(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, with those of its callees in their place."""
    for equation in jaxpr.eqns:
        is_whole = equation.primitive.name in _KINDS  # such as a scatter, whose jaxpr only combines two numbers
        callees = [] if is_whole else list(private.jaxprs_in(equation.params))
        if not callees:
            yield equation
        for callee in callees:
            yield from leaves(callee)


def runs_once(equation: Any) -> bool:
    """Whether running it again could be noticed: it prints, calls back, or holds something that does."""
    if equation.primitive.name in _CALLBACKS or private.has_effects(equation):
        return True
    return any(runs_once(inner) for callee in private.jaxprs_in(equation.params) for inner in callee.eqns)


def hides_code(equation: Any) -> bool:
    """Whether it runs a function of the program's that can be neither entered nor taken for a part of the op."""
    name = equation.primitive.name
    is_known = name in _HIDE_NOTHING or name.startswith("scatter")
    return not is_known and any(True for _ in private.jaxprs_in(equation.params))


def calls_back(equation: Any) -> bool:
    """Whether it holds an op that must run only once, and whose results are used."""
    inner = (part for callee in private.jaxprs_in(equation.params) for part in leaves(callee))
    return any(part.outvars and runs_once(part) for part in inner)


def can_give_birth(equation: Any) -> bool:
    """Whether it can make a non-finite value from finite operands."""
    primitive = equation.primitive.name
    if primitive == "convert_element_type":
        before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
        return not (before in (after, np.bool_) or (after.itemsize >= 4 and after.itemsize >= before.itemsize))
    if primitive in ("reduce_max", "reduce_min"):
        return not equation.invars[0].aval.size
    is_safe = kind_of(primitive) in (Kind.VIEW, Kind.MOVE, Kind.WHERE, Kind.FILL, Kind.CLAMP) or primitive in _BOUNDED
    return not is_safe or primitive in ("gather", "scan", "while", "cond")


def keeps_non_finite(equation: Any, operand: int) -> bool:
    """Whether one non-finite element of this operand is sure to leave one in the result."""
    primitive, result = equation.primitive.name, equation.outvars[0].aval if equation.outvars else None
    if primitive not in _KEEPS or result is None or not result.size or result.dtype.itemsize < 2:
        return False
    if primitive == "convert_element_type" and equation.invars[0].aval.dtype.kind == "c":
        return False
    return not (primitive == "div" and operand) and not (primitive == "integer_pow" and equation.params["y"] <= 0)


def fills_in_for_undefined(function: str | None) -> bool:
    return function is not None and function not in _TAKES_CONSTANTS


def _touches_floats(equation: Any) -> bool:
    dtypes = (getattr(atom.aval, "dtype", None) for atom in (*equation.invars, *equation.outvars))
    return any(str(dtype).startswith(("float", "bfloat", "complex")) for dtype in dtypes)


def _is_pointwise(equation: Any) -> bool:
    if equation.primitive.name != "broadcast_in_dim":
        return traits_of(equation.primitive.name).is_pointwise
    rank, dimensions = len(equation.params["shape"]), tuple(equation.params["broadcast_dimensions"])
    return dimensions == tuple(range(rank - len(dimensions), rank))  # as NumPy would

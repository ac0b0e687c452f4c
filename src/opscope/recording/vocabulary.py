"""The framework-neutral words that a recording is written in. docs/format.md explains each."""

import functools
import re
from enum import StrEnum


class Phase(StrEnum):
    INPUT = "input"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Owner(StrEnum):
    """Whose code a source file is."""

    USER = "user"
    LIBRARY = "library"
    FRAMEWORK = "framework"
    PYTHON = "python"


class Kind(StrEnum):
    """What an op does, as far as a NaN is concerned."""

    INPUT = "input"
    EMPTY = "empty"
    FILL = "fill"
    VIEW = "view"
    MOVE = "move"
    WHERE = "where"
    CAST = "cast"
    CLAMP = "clamp"
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"
    ADDCDIV = "addcdiv"
    RECIPROCAL = "reciprocal"
    REMAINDER = "remainder"
    POW = "pow"
    EXP = "exp"
    LOG = "log"
    LOG1P = "log1p"
    XLOGY = "xlogy"
    SQRT = "sqrt"
    RSQRT = "rsqrt"
    ACOS = "acos"
    ACOSH = "acosh"
    ATANH = "atanh"
    ATAN2 = "atan2"
    LOGIT = "logit"
    GAMMA = "gamma"
    MATMUL = "matmul"
    SUM = "sum"
    MEAN = "mean"
    VARIANCE = "variance"
    NORM = "norm"
    EXTREMUM = "extremum"
    LOGSUMEXP = "logsumexp"
    NORMALIZE = "normalize"
    SOFTMAX = "softmax"
    ATTENTION = "attention"
    CROSS_ENTROPY = "cross_entropy"
    CTC = "ctc"
    LOSS = "loss"
    LINALG = "linalg"
    CHOICE = "choice"
    READ = "read"
    OTHER = "other"


ELEMENTWISE = frozenset({
    Kind.WHERE, Kind.CAST, Kind.CLAMP, Kind.ADD, Kind.SUB, Kind.MUL, Kind.DIV, Kind.ADDCDIV, Kind.RECIPROCAL,
    Kind.REMAINDER, Kind.POW, Kind.EXP, Kind.LOG, Kind.LOG1P, Kind.XLOGY, Kind.SQRT, Kind.RSQRT, Kind.ACOS, Kind.ACOSH,
    Kind.ATANH, Kind.ATAN2, Kind.LOGIT, Kind.GAMMA,
})  # fmt: skip


LOW_PRECISION = ("bfloat16", "float16")


@functools.lru_cache(maxsize=4096)
def primitive_of(kernel: str) -> str:
    """The op that really ran, in lower case and with nothing but its letters and digits."""
    name = kernel.split(".")[1] if kernel.startswith("aten.") else kernel
    return "".join(filter(str.isalnum, name.lower())).removeprefix("foreach")


_DRAWS = re.compile(
    "rand(n|int|perm)?(like)?|normal|uniform|bernoulli|exponential|nativedropout|random|"
    r"(stateless)?(random(uniform(int)?|(standard)?normal)|truncatednormal)(v\d)?"
)


def is_draw(primitive: str, kind: str, dtype: str, *, takes_key: bool) -> bool:
    """Whether an op gives random numbers. One that `takes_key` reads a random key."""
    uses_key = takes_key and not dtype.startswith("key") and "wrap" not in primitive
    return kind not in (Kind.VIEW, Kind.MOVE) and (uses_key or _DRAWS.fullmatch(primitive) is not None)


class Gauge(StrEnum):
    """What `opscope check` measures of an op."""

    FLAT = "flat"  # the elements at which an activation or a clamp passes no gradient
    ROUNDING = "rounding"  # the increments that a sum in low precision loses
    DRAW = "draw"  # a fingerprint of random numbers
    DIVISOR = "divisor"  # its least magnitude, where that is far below its history
    INPUT = "input"  # its greatest, where that is far above


# The op that stands for a value which leaves the code of `torch.compile`.
COMPILED = "compiled"
# The kernel that stands for a value which eager JAX computes in the forward pass, for the backward one.
DERIVATIVE = "derivative"


class Cause(StrEnum):
    """How a strand of non-finite elements began."""

    COMPUTED = "computed"  # from finite inputs
    SCALAR = "scalar"  # a NaN scalar was used in arithmetic
    OUTSIDE = "outside"  # written by something that the recording does not see
    LITERAL = "literal"
    DATA = "data"
    UNINITIALISED = "uninitialised"
    ALLOWED = "allowed"  # inside opscope.allow()
    EARLIER = "earlier"  # there before recording began
    RECEIVED = "received"  # from another process, which holds the history before that
    OUT_OF_RANGE = "out_of_range"  # no non-finite value, but an index that the program ended on
    # The rest begin where an op makes more of a deliberate value than carrying it.
    REDUCED = "reduced"  # a maximum or logsumexp let a deliberate infinity through
    CONVERTED = "converted"  # Inf became NaN
    SPREAD = "spread"  # to other elements
    GRADIENT = "gradient"
    USED = "used"  # uninitialised memory entered a computation


DELIBERATE = frozenset({Cause.LITERAL, Cause.DATA, Cause.UNINITIALISED, Cause.ALLOWED, Cause.EARLIER, Cause.REDUCED})
MADE_BY_AN_OP = frozenset({Cause.COMPUTED, Cause.REDUCED, Cause.CONVERTED, Cause.SPREAD, Cause.GRADIENT})


class Ingredient(StrEnum):
    """What a tensor is to a recipe."""

    OP = "op"  # an argument of the op
    FORWARD = "forward"  # an argument of its forward op
    GRADIENT = "gradient"  # that came into the forward op
    CANDIDATE = "candidate"  # it may be that gradient


class Provenance(StrEnum):
    """How an ingredient's values relate to those that the op read."""

    REAL = "real"
    CUT = "cut"  # a part of them
    DERIVED = "derived"  # from the op's result
    STAND_IN = "stand_in"  # they were overwritten, and these give the same non-finite elements


class Harm(StrEnum):
    LOSS = "loss"
    GRADIENT = "gradient"  # that an update was about to use
    STATE = "state"
    CHOICE = "choice"
    SCALER = "scaler"  # a loss scaler still skips at a scale of 1 or less
    STALL = "stall"  # the program skips or zeroes every update
    OVERFLOW = "overflow"  # it vanished in arithmetic, and changed the result
    READ_OUT = "read_out"
    ERROR = "error"  # the program ended on an op or a check that refused the value


class Precursor(StrEnum):
    """What was seen of a non-finite value before any tensor held it."""

    FLOAT_ERROR = "float_error"  # NumPy reported it
    ASSIGNED_COLUMN = "assigned_column"  # of a data frame
    CONVERTED_COLUMN = "converted_column"  # which held it when the frame became an array


class GapId(StrEnum):
    """What kind of thing a recording lacks. The ids are stable, and the texts are not."""

    NOT_HOOKED = "not_hooked"
    MISSING_FEATURE = "missing_feature"
    INTERNAL_ERROR = "internal_error"
    WRITE_FAILED = "write_failed"
    OVER_BUDGET = "over_budget"
    NO_OPS = "no_ops"
    OUTSIDE_STEPS = "outside_steps"
    QUIT = "quit"
    SOURCE_EDITED = "source_edited"
    WATCH_NOT_KEPT = "watch_not_kept"
    BATCH_NOT_KEPT = "batch_not_kept"
    STEP_NOT_SAVED = "step_not_saved"
    UNRECORDED_THREAD = "unrecorded_thread"
    UNRECORDED_RUN = "unrecorded_run"
    OPAQUE_OP = "opaque_op"
    UNREADABLE_VALUES = "unreadable_values"
    RAN_EAGERLY = "ran_eagerly"
    CUDA_GRAPH = "cuda_graph"
    NO_FORWARD_OP = "no_forward_op"
    NO_DEBUG_INFO = "no_debug_info"
    PIPELINE_UNLISTED = "pipeline_unlisted"
    REPLAY_FAILED = "replay_failed"
    REPLAY_LIMIT = "replay_limit"
    JOINT_CALL = "joint_call"


class Ending(StrEnum):
    FINISHED = "finished"
    STOPPED = "stopped"  # by opscope, on harm
    EXCEPTION = "exception"
    CUT_OFF = "cut_off"  # another rank failed, or SIGTERM came

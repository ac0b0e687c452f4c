"""What each PyTorch op does, in the recording's vocabulary, worked out once from its name, tags and schema."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opscope.capture.rules.runs import Traits
from opscope.capture.sites import Attributes, OpType
from opscope.capture.torch import private
from opscope.capture.torch.transfers import STAGE, TRANSFERS, WAIT, Transfer
from opscope.recording.vocabulary import Kind

# Names are given without leading or trailing underscores. Composite ops arrive whole under inference_mode.
_NAMES_BY_KIND = {
    Kind.INPUT: "lift_fresh lift_fresh_copy set",
    Kind.EMPTY: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize resize_as",
    Kind.FILL: "full full_like new_full fill scalar_tensor zeros zeros_like new_zeros zero ones ones_like new_ones",
    Kind.CAST: "to_copy to copy clone contiguous type_as",
    Kind.WHERE: "where masked_fill masked_select masked_scatter nan_to_num",
    Kind.MOVE: """cat concat concatenate stack hstack vstack dstack column_stack index unsafe_index index_select
        gather take take_along_dim index_put index_put_impl index_copy index_fill put scatter triu tril flip roll
        rot90 repeat tile
        repeat_interleave reshape flatten embedding constant_pad_nd pad reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d diag diag_embed block_diag slice_scatter select_scatter diagonal_scatter
        slice_backward select_backward diagonal_backward im2col pixel_shuffle pixel_unshuffle upsample_nearest1d
        upsample_nearest2d pack_padded_sequence pad_packed_sequence pad_sequence pin_memory sort topk unique unique2
        view_copy split_with_sizes_copy unbind_copy to_dense to_sparse coalesce""",
    Kind.CLAMP: "clamp clamp_min clamp_max clip relu hardtanh threshold maximum minimum abs neg",
    Kind.ADD: "add lerp",
    Kind.SUB: "sub rsub subtract",
    Kind.MUL: "mul multiply addcmul square",
    Kind.DIV: "div divide true_divide floor_divide",
    Kind.ADDCDIV: "addcdiv",
    Kind.RECIPROCAL: "reciprocal",
    Kind.REMAINDER: "remainder fmod",
    Kind.POW: "pow float_power",
    Kind.EXP: "exp exp2 expm1 sinh cosh",
    Kind.LOG: "log log2 log10",
    Kind.LOG1P: "log1p",
    Kind.XLOGY: "xlogy",
    Kind.SQRT: "sqrt",
    Kind.RSQRT: "rsqrt",
    Kind.ACOS: "acos asin arccos arcsin",
    Kind.ACOSH: "acosh arccosh",
    Kind.ATANH: "atanh arctanh erfinv",
    Kind.ATAN2: "atan2 angle",
    Kind.LOGIT: "logit special_ndtri",
    Kind.GAMMA: "lgamma digamma polygamma",
    Kind.MATMUL: "mm bmm mv dot addmm addmv addbmm baddbmm matmul linear einsum convolution conv1d conv2d conv3d",
    Kind.SUM: "sum nansum cumsum prod cumprod trace",
    Kind.MEAN: "mean nanmean median nanmedian",
    Kind.VARIANCE: "var std var_mean std_mean",
    Kind.NORM: "norm linalg_vector_norm linalg_norm cdist_forward pdist_forward euclidean_dist dist hypot",
    Kind.EXTREMUM: """max min amax amin aminmax cummax cummin kthvalue max_pool1d max_pool2d max_pool2d_with_indices
        adaptive_max_pool1d adaptive_max_pool2d scatter_reduce index_reduce""",
    Kind.LOGSUMEXP: "logsumexp logcumsumexp",
    Kind.NORMALIZE: """native_batch_norm native_batch_norm_legit cudnn_batch_norm miopen_batch_norm batch_norm
        instance_norm native_layer_norm layer_norm native_group_norm group_norm rms_norm weight_norm_interface
        fused_rms_norm batch_norm_with_update batch_norm_stats batch_norm_elemt batch_norm_update_stats
        batch_norm_gather_stats batch_norm_gather_stats_with_counts""",
    Kind.SOFTMAX: "softmax log_softmax safe_softmax masked_softmax",
    Kind.CROSS_ENTROPY: "nll_loss_forward nll_loss2d_forward nll_loss nll_loss_nd cross_entropy_loss",
    Kind.ATTENTION: "transformer_encoder_layer_fwd",
    Kind.CTC: "ctc_loss cudnn_ctc_loss miopen_ctc_loss",
    Kind.LOSS: """mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy
        binary_cross_entropy_with_logits""",
    Kind.LINALG: "cholesky cholesky_solve cholesky_inverse inverse triangular_solve logdet slogdet det",
    Kind.CHOICE: "argmax argmin multinomial bernoulli poisson",
    Kind.READ: "item is_nonzero",
}
_KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}


def set_of(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COPYING = {Kind.FILL, Kind.CAST, Kind.WHERE, Kind.MOVE}
_OVERWRITING = set_of("copy fill zero set normal uniform bernoulli random exponential cauchy log_normal geometric")
_TESTS = set_of("isnan isinf isfinite isneginf isposinf")
_NAN_AWARE = set_of("nansum nanmean nanmedian nanquantile fmax fmin")
_PICKING = set_of("max min sort argsort kthvalue")
# These write some arguments, at least in training, though their schemas do not say so.
_UNDECLARED_WRITES = {
    name: set_of(written)
    for written, names in {
        "running_mean running_var": """native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm instance_norm
            batch_norm_update_stats batch_norm_gather_stats batch_norm_gather_stats_with_counts""",
        "dropout_state": "cudnn_rnn miopen_rnn",
    }.items()
    for name in names.split()
}
# Where PyTorch would take the second, it takes `view` under a dispatch mode, and both taps must give one name.
_OWN_NAMES = {"_local_scalar_dense": "item", "_reshape_alias": "view"}
_TRAINING_FLAGS = ("training", "train", "use_input_stats")
# Memory-efficient attention pads its log-sum-exp with +inf. Each name has the dimension of the query that is padded.
_PADDING = {"scaled_dot_product_efficient_attention": 2, "efficient_attention_forward": 1}
_TAKING_PADDING = set_of("scaled_dot_product_efficient_attention_backward efficient_attention_backward")
# On a device these check their values with an assertion. Each name has the number of arguments that are checked.
_ASSERTING = {"binary_cross_entropy": 2, "multinomial": 1, "bernoulli": 1, "poisson": 1}
_ATTRIBUTE_TYPE = re.compile(r"(Optional\[|List\[)*(int|float|complex|bool|number|str|Device)\]*")


class Role(Enum):
    """`native/calls.h` has them in the same order."""

    READ = auto()
    UPDATED = auto()  # read, then written
    OVERWRITTEN = auto()
    ATTRIBUTE = auto()
    IGNORED = auto()


class Indexing(Enum):
    """How an op takes integers that must lie within a length of its first argument."""

    TABLE = auto()  # (weight, indices)
    CLASSES = auto()  # (scores, target, weight, reduction, ignore_index)
    ALONG = auto()  # (input, dim, index)
    SUBSCRIPT = auto()  # (input, indices)


_INDEXING = {
    name: indexing
    for indexing, names in {
        Indexing.TABLE: "embedding embedding_bag embedding_bag_forward_only",
        Indexing.CLASSES: _NAMES_BY_KIND[Kind.CROSS_ENTROPY],
        Indexing.ALONG: "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill",
        Indexing.SUBSCRIPT: "index index_put index_put_impl",
    }.items()
    for name in names.split()
}
# On a device, the indices of these are copied to the host before the op. The others are too many for that.
ASSERTED_INDEXING = (Indexing.TABLE, Indexing.CLASSES)


class Argument(NamedTuple):
    name: str
    role: Role


@dataclass(eq=False, slots=True)
class Op:
    func: Any
    type: OpType
    kind: Kind
    traits: Traits
    base: str  # the name without foreach or underscores
    arguments: list[Argument]
    positions: dict[str, int]
    is_recorded: bool = True
    is_opaque: bool = False  # it runs other ops that we cannot see
    is_collective: bool = False  # other processes may write to its arguments, whatever its schema says
    transfer: Transfer | str | None = None  # it is recorded in collectives.py, tensors and all
    attribute_names: frozenset[str] = frozenset()
    updates: bool = False
    overwrites: bool = False
    writes: bool = False
    takes_zero_tensors: bool = False  # which have no memory, and which most ops are given as plain zeros
    counts_no_versions: bool = False  # it writes or views, but leaves the versions to its inner ops, as foreach does
    reshapes: bool = False  # in place, without writing elements
    by_index: bool = False  # element i of each list belongs to output i
    is_repeatable: bool = False
    may_draw: bool = False  # random numbers
    undeclared: frozenset[str] = frozenset()  # the arguments that it writes, though its schema does not say so,
    training_flag: int | None = None  # and the argument that says whether it does, if there is one
    padded_dimension: int | None = None  # of its first argument, beyond whose length its second result is padding
    asserted: int = 0  # how many of the tensors that it reads a device would assert on
    refuses_infinity: bool = False  # as well as NaN
    indexing: Indexing | None = None

    def also_writes(self, name: str, args: Any) -> bool:
        return name in self.undeclared and (self.training_flag is None or bool(args[self.training_flag]))


def pseudo_op(name: str, kind: Kind) -> Op:
    """Something that the recording shows as an op, though PyTorch's dispatcher does not."""
    type_ = OpType(name, name, kind)
    return Op(None, type_, kind, Traits(type_, copies=kind in _COPYING), name, [], {})


def describe(func: Any) -> Op:
    schema = private.schema(func)
    if schema is None:
        op = pseudo_op(func.name(), Kind.OTHER)
        op.func, op.is_opaque, op.may_draw = func, True, True
        return op
    namespace, _, full_name = schema.name.partition("::")
    name = _OWN_NAMES.get(full_name) or full_name.lstrip("_")
    base = name.removeprefix("foreach_").rstrip("_")
    is_aten = namespace == "aten"
    kind = _kind(base, func) if is_aten else Kind.MOVE if namespace == "fsdp" else Kind.OTHER
    arguments = [_argument(argument, index, base, is_aten) for index, argument in enumerate(schema.arguments)]
    positions = {argument.name: index for index, argument in enumerate(schema.arguments)}
    takes_list = bool(arguments) and str(schema.arguments[0].type) == "List[Tensor]"
    by_index = is_aten and takes_list and name.startswith(("foreach_", "fused_", "amp_foreach_"))
    traits = _traits(OpType(name, str(func), kind), base, _is_pointwise(func, base, by_index))
    op = Op(private.without_wrapper(func), traits.type, kind, traits, base, arguments, positions, by_index=by_index)
    # `record_stream` only tells the allocator, though its schema says that it writes. The tensor may not be ready yet.
    is_bookkeeping = name.startswith(("sym_", "wrap_tensor_autograd", "record_stream"))
    op.is_recorded = namespace not in ("profiler", "prim") and not is_bookkeeping
    if is_aten:
        op.undeclared, op.padded_dimension = _UNDECLARED_WRITES.get(base, frozenset()), _PADDING.get(base)
        op.indexing = _INDEXING.get(base)
        op.training_flag = next((positions[flag] for flag in _TRAINING_FLAGS if flag in positions), None)
        op.asserted, op.refuses_infinity = _ASSERTING.get(base, 0), base in _ASSERTING and base != "poisson"
    op.transfer = schema.name if schema.name in (STAGE, WAIT) else TRANSFERS.get(schema.name)
    op.is_collective = "c10d" in namespace or isinstance(op.transfer, Transfer)
    if op.transfer:
        arguments[:] = [Argument(label, role if role is Role.ATTRIBUTE else Role.IGNORED) for label, role in arguments]
    op.overwrites = any(argument.role is Role.OVERWRITTEN for argument in arguments)
    op.updates = any(argument.role is Role.UPDATED for argument in arguments)
    has_version = op.updates or op.overwrites or getattr(func, "is_view", False)  # `reshape`, in inference mode
    op.counts_no_versions = has_version and not private.has_kernel(func, "ADInplaceOrView")
    op.reshapes = torch.Tag.inplace_view in func.tags
    op.writes = (op.updates or op.overwrites or bool(op.undeclared)) and not op.reshapes
    op.takes_zero_tensors = kind != Kind.VIEW and private.has_kernel(func, "ZeroTensor")
    op.may_draw = not is_aten or torch.Tag.nondeterministic_seeded in func.tags
    op.is_repeatable = not (op.may_draw or op.by_index)
    op.attribute_names = frozenset(label for label, role in arguments if role is Role.ATTRIBUTE)
    return op


def _traits(type_: OpType, base: str, is_pointwise: bool) -> Traits:
    kind = type_.kind
    return Traits(
        type_,
        is_pointwise=kind == Kind.CAST or (is_pointwise and kind not in _COPYING),
        copies=kind in _COPYING,
        masks=kind == Kind.WHERE or base in _NAN_AWARE,
        is_test=base in _TESTS,
        is_comparison=base in ("eq", "ne"),
        chooses=kind == Kind.CHOICE or base == "topk" or type_.op == "normal",
        picks=base in _PICKING,
        scatters=base in ("index_add", "scatter_add"),
    )


def _kind(base: str, func: Any) -> Kind:
    if base in ("max", "min") and torch.Tag.pointwise in func.tags:
        return Kind.CLAMP
    if base in _KINDS:
        return _KINDS[base]
    if func.is_view or base == "unsafe_view":
        return Kind.VIEW
    if base.startswith("linalg_"):
        return Kind.LINALG
    return Kind.ATTENTION if "attention" in base and "backward" not in base else Kind.OTHER


def _is_pointwise(func: Any, base: str, by_index: bool) -> bool:
    if by_index:
        return base not in ("norm", "max", "powsum")
    return torch.Tag.pointwise in func.tags or base in ("floor_divide", "complex", "polar")


def _argument(argument: Any, index: int, base: str, is_aten: bool) -> Argument:
    name = "input" if argument.name == "self" else argument.name
    if "Tensor" not in str(argument.type):
        return Argument(name, Role.ATTRIBUTE if _ATTRIBUTE_TYPE.fullmatch(str(argument.type)) else Role.IGNORED)
    if argument.alias_info is not None and argument.alias_info.is_write:
        replaced = argument.kwarg_only or (is_aten and index == 0 and base in _OVERWRITING)
        return Argument(name, Role.OVERWRITTEN if replaced else Role.UPDATED)
    gives_only_shape = index == 0 and (base.endswith("_like") or base.startswith("new_"))
    is_entry = base.startswith("lift_fresh")
    is_padded = name == "logsumexp" and base in _TAKING_PADDING  # and is non-finite otherwise only if `out` is
    return Argument(name, Role.IGNORED if is_aten and (gives_only_shape or is_entry or is_padded) else Role.READ)


def attributes_of(op: Op, args: Any, kwargs: dict[str, Any]) -> Attributes:
    """Its arguments that are no tensors, and the numbers that stand where a tensor may."""
    given = [*zip(op.arguments, args, strict=False)]
    given += [(op.arguments[op.positions[name]], value) for name, value in kwargs.items() if name in op.positions]
    return tuple(
        (name, value)
        for (name, role), value in given
        if role is Role.ATTRIBUTE or (role is not Role.IGNORED and isinstance(value, (float, int, complex)))
    )


def operands(op: Op, args: Any, kwargs: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that the op only reads, and those that it writes."""
    read: list[Tensor] = []
    written: list[Tensor] = []
    named = [(op.arguments[op.positions[name]], value) for name, value in kwargs.items() if name in op.positions]
    for (name, role), value in (*zip(op.arguments, args, strict=False), *named):
        if role is not Role.ATTRIBUTE and role is not Role.IGNORED:
            is_written = role in (Role.UPDATED, Role.OVERWRITTEN) or (op.undeclared and op.also_writes(name, args))
            (written if is_written or op.is_collective else read).extend(tensors_in([value]))
    return read, written


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)

"""Writes copies of a plan's functions that also return their probes, and the values that a replay or a watch needs.

Each copy gives one float32 vector more, laid out as the plan's cells. A branch fills the cells of the others with
zeros, and a loop adds up those of its iterations, so that a sum that was once not finite stays so.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.arrays.values import SMALL_ENOUGH_TO_BUNDLE
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.bundles import bundles_of
from opscope.capture.tensorflow.editing import Editor, add_outputs, function_value, node_name
from opscope.capture.tensorflow.plan import Body, Op, Role, Value, Variable

_numbers = itertools.count()

# What comes after the probes: values, and variables as they were before the body ran. Several are packed as one.
Extra = Value | tuple[Variable, ...]


@dataclass
class Rewritten:
    name: str = ""
    extras: list[Extra] = field(default_factory=list)
    functions: list[Any] = field(default_factory=list)
    original_names: dict[str, str] = field(default_factory=dict)


class Rewriter:
    """`token_for` names the callback that a body reports to, given what each report will hold after its probes.

    `redirect` may point a node at rewritten copies of functions that are no part of the plan.
    """

    def __init__(self, token_for: Callable[[Body, list[Extra]], str], redirect: Callable[[Op, Any], None]) -> None:
        self._token_for, self._redirect = token_for, redirect
        self._done = Rewritten()

    def rewrite(self, top: Body, *, always_reports: bool = False) -> Rewritten:
        editor, probes, extras = self._body(top)
        extras |= _snapshots(editor, top)
        if top.reports:
            self._report(editor, top, [probes], extras, always=always_reports)
        else:
            editor.add_result(probes, tf.float32)
            for extra, reference in extras.items():
                editor.add_result(reference, _dtype(extra))
            self._done.extras = list(extras)
        self._done.name = editor.definition.signature.name
        return self._done

    def _copy(self, definition: Any) -> Editor:
        copy = private.FunctionDef()
        copy.CopyFrom(definition)
        copy.signature.name = f"{definition.signature.name}_watched_{next(_numbers)}"
        for name in ("api_implements", "api_preferred_device", "_implements"):  # or a plain shadow could take its place
            copy.attr.pop(name, None)
        self._done.functions.append(copy)
        self._done.original_names[copy.signature.name] = definition.signature.name
        return Editor(copy)

    def _body(self, body: Body) -> tuple[Editor, str, dict[Extra, str]]:
        editor = self._copy(body.listing.definition)
        references = {value: body.listing.reference(value.key) for value in body.own_arguments}
        pieces, extras = [], dict[Extra, str]()
        for op in body.ops:
            references |= {value: body.listing.reference(value.key) for value in op.outputs}
            references |= _new_values(editor, body, op)
            self._redirect(op, editor.nodes[op.node.name])
            if op.bodies:
                connect = {Role.CALL: self._call, Role.BRANCH: self._branch, Role.LOOP: self._loop}[op.role]
                piece, inner = connect(editor, op)
                pieces.append(piece)
                extras |= inner
        for value in body.values():
            if value.is_kept:
                extras[value] = _before_overwriting(editor, body, value, references[value])
        bundled = {value for bundle in body.bundles for value in bundle}
        singles = (value for value in body.values() if value.cell is not None and value not in bundled)
        scalars = [editor.constant(1, tf.float32), *(_probe(editor, [value], references) for value in singles)]
        own = [editor.add("Pack", scalars, N=len(scalars), T=tf.float32, axis=0)]
        own += [_probe(editor, bundle, references) for bundle in body.bundles]
        sizes = [
            editor.add("Size", [references[value]], T=_dtype(value), out_type=tf.int64)
            for value in body.values()
            if value.size_cell is not None
        ]
        if sizes:
            packed = editor.add("Pack", sizes, N=len(sizes), T=tf.int64, axis=0)
            own.append(editor.add("Cast", [packed], SrcT=tf.int64, DstT=tf.float32))
        if body.gradients:
            own.append(_squares(editor, body.gradients, references))
        return editor, _joined(editor, own + pieces, tf.float32), extras

    def _call(self, editor: Editor, op: Op) -> tuple[str, dict[Extra, str]]:
        inner, probes, extras = self._body(op.bodies[0])
        for reference, dtype in [(probes, tf.float32), *((extras[extra], _dtype(extra)) for extra in extras)]:
            inner.add_result(reference, dtype)
        node = editor.nodes[op.node.name]
        node.attr["f"].func.name = inner.definition.signature.name
        probes, *rest = add_outputs(node, "Tout", [tf.float32, *map(_dtype, extras)])
        return probes, dict(zip(extras, rest, strict=True))

    def _branch(self, editor: Editor, op: Op) -> tuple[str, dict[Extra, str]]:
        branches = [self._body(body) for body in op.bodies]
        extras = [extra for _, _, own in branches for extra in own]
        node = editor.nodes[op.node.name]
        functions = (
            node.attr["branches"].list.func
            if "Case" in node.op
            else [node.attr[name].func for name in ("else_branch", "then_branch")]
        )
        for body, (inner, probes, own), function in zip(op.bodies, branches, functions, strict=True):
            pieces = [probes if other is body else _zeros(inner, len(other.cells)) for other in op.bodies]
            inner.add_result(_joined(inner, pieces, tf.float32), tf.float32)
            for extra in extras:
                inner.add_result(own.get(extra) or _filler(inner, extra, is_xla=body.is_xla), _dtype(extra))
            function.name = inner.definition.signature.name
        probes, *rest = add_outputs(node, "Tout", [tf.float32, *map(_dtype, extras)])
        return probes, dict(zip(extras, rest, strict=True))

    def _loop(self, editor: Editor, op: Op) -> tuple[str, dict[Extra, str]]:
        body, node = op.bodies[1], editor.nodes[op.node.name]
        condition = self._copy(op.bodies[0].listing.definition)
        inner, probes, extras = self._body(body)
        condition.add_argument(tf.float32)
        so_far = inner.add_argument(tf.float32)
        after = []
        if body.reports:
            extras |= _snapshots(inner, body)
            is_watched = any(isinstance(extra, Value) and extra.is_wanted for extra in extras)
            after = [f"^{self._report(inner, body, [probes, so_far], extras, always=is_watched)}"]
            if any(other.reports for other in body.walk() if other is not body):
                node.attr["parallel_iterations"].i = 1  # so that an inner report belongs to the next outer one
        inner.add_result(inner.add("AddV2", [so_far, probes, *after], T=tf.float32), tf.float32)
        for name, copy in (("cond", condition), ("body", inner)):
            copy.definition.attr.pop("_input_shapes", None)
            node.attr[name].func.name = copy.definition.signature.name
        node.input.insert(len(op.inputs), _zeros(editor, len(body.cells)))
        (total,) = add_outputs(node, "T", [tf.float32])
        if shapes := node.attr["output_shapes"].list.shape:
            shapes[-1].CopyFrom(tf.TensorShape([len(body.cells)]).as_proto())
        return total, {}

    def _report(self, editor: Editor, body: Body, probes: list[str], extras: dict[Extra, str], *, always: bool) -> str:
        """Call Python with the body's arguments and extras. The caller still sees a function with no side effect."""
        given: dict[Extra, str] = {
            value: body.listing.reference(value.key) for value in body.own_arguments if value.is_known
        }
        held = {**given, **extras}
        dtypes = [*(tf.float32 for _ in probes), *map(_dtype, held)]
        reporting, silent = (Editor(private.FunctionDef()) for _ in range(2))
        for branch in (reporting, silent):
            branch.definition.signature.name = f"opscope_report_{next(_numbers)}"
            arguments = [branch.add_argument(dtype) for dtype in dtypes]
            if branch is reporting:
                token = self._token_for(body, list(held))
                branch.must_run(branch.add("EagerPyFunc", arguments, token=token, Tin=dtypes, Tout=[]))
            self._done.functions.append(branch.definition)
        finite = editor.add(
            "All", [editor.add("IsFinite", probes[:1], T=tf.float32), editor.constant([0], tf.int32)], Tidx=tf.int32
        )
        is_silent = editor.constant(False, tf.bool) if always else finite
        branches = {"then_branch": silent, "else_branch": reporting}
        report = editor.add(
            "If",
            [is_silent, *probes, *held.values(), *(f"^{name}" for name in editor.definition.control_ret.values())],
            Tcond=tf.bool,
            Tin=dtypes,
            Tout=[],
            **{name: function_value(branch.definition.signature.name) for name, branch in branches.items()},
        )
        editor.must_run(report)
        return node_name(report)


def _dtype(extra: Extra | Variable) -> Any:
    return tf.as_dtype((extra[0] if isinstance(extra, tuple) else extra).dtype)


def _new_values(editor: Editor, body: Body, op: Op) -> dict[Value, str]:
    """An op that writes a variable has no output, so the variable is read after it, and before whatever follows it."""
    references = {}
    for write in op.writes:
        if ops.is_assignment(op.node.op):
            references[write.value] = op.node.input[1]
        elif write.value.is_probed or write.value.is_kept:
            followers = body.listing.readers[f"^{op.node.name}"]
            inputs = [op.node.input[write.handle], f"^{op.node.name}"]
            read = references[write.value] = editor.add("ReadVariableOp", inputs, dtype=_dtype(write.value))
            editor.run_before(read, followers)
            editor.must_run(read)
    return references


def _snapshots(editor: Editor, body: Body) -> dict[Extra, str]:
    """Reading a variable copies nothing. The op that then updates it finds its buffer shared, and makes a new one.

    A bundle is a copy, so its variables are updated in place.
    """
    reads: dict[Variable, str] = {}
    written = set(body.written())
    for argument, value in zip(body.listing.arguments, body.arguments, strict=True):
        variable = value and value.variable
        if variable and variable in written and variable.is_initialised and variable not in reads:
            reads[variable] = editor.add("ReadVariableOp", [argument.key[0]], dtype=_dtype(variable))
    writers: defaultdict[Variable, list[Op]] = defaultdict(list)
    for op in body.ops:
        within = (variable for inner in op.bodies for variable in inner.written())
        for variable in {*(write.variable for write in op.writes), *within}:
            writers[variable].append(op)
    snapshots: dict[Extra, str] = {}
    bundles = bundles_of((variable, variable, writers[variable][0]) for variable in reads)
    bundled = {variable for bundle in bundles for variable in bundle}
    for bundle in (*bundles, *((variable,) for variable in reads if variable not in bundled)):
        own, later = [reads[variable] for variable in bundle], [op for variable in bundle for op in writers[variable]]
        if len(own) > 1:
            own = [editor.add("Pack", own, device=later[0].node.device, N=len(own), T=_dtype(bundle), axis=0)]
        snapshots[bundle] = own[0]
        editor.run_before(own[0], dict.fromkeys(op.node.name for op in later))
    return snapshots


def _before_overwriting(editor: Editor, body: Body, value: Value, reference: str) -> str:
    """Holding a tensor keeps ordinary ops from reusing its buffer. The few that overwrite it anyway wait for a copy."""
    overwriting = [name for name in body.listing.readers[value.key[0]] if editor.nodes[name].op.startswith("Inplace")]
    if not overwriting:
        return reference
    copy = editor.add("DeepCopy", [reference], T=_dtype(value))
    editor.run_before(copy, overwriting)
    return copy


def _probe(editor: Editor, values: Sequence[Value], references: dict[Value, str]) -> str:
    """The sum of a value in at least float32, or a vector of a bundle's. XLA's min and max could drop a NaN."""
    dtype, reference, rows = _dtype(values[0]), references[values[0]], [len(values)] if len(values) > 1 else []
    device = getattr(editor.nodes.get(values[0].key[0]), "device", "")

    def add(op: str, inputs: list[str], **attributes: Any) -> str:
        return editor.add(op, inputs, device=device, **attributes)

    if rows:
        # After the writes, so that the error for a value of the wrong shape is the program's own.
        inputs = [*(references[value] for value in values), *dict.fromkeys(f"^{value.key[0]}" for value in values)]
        reference = add("Pack", inputs, N=len(values), T=dtype, axis=0)
    if dtype.is_complex:
        reference, dtype = add("ComplexAbs", [reference], T=dtype, Tout=dtype.real_dtype), dtype.real_dtype
    if dtype.size < tf.float32.size:
        reference, dtype = add("Cast", [reference], SrcT=dtype, DstT=tf.float32), tf.float32
    # Flat, whatever its static shape says: `set_shape` is taken on trust, and a variable's shape can change.
    reference = add("Reshape", [reference, editor.constant([*rows, -1], tf.int32)], T=dtype, Tshape=tf.int32)
    reference = add("Sum", [reference, editor.constant([len(rows)], tf.int32)], T=dtype, Tidx=tf.int32)
    return reference if dtype == tf.float32 else add("Cast", [reference], SrcT=dtype, DstT=tf.float32)


def _squares(editor: Editor, values: Sequence[Value], references: dict[Value, str]) -> str:
    """Their sum, as a vector. It is -1 where it is not finite, since it is no probe and must not call for a replay."""
    alike: defaultdict[tuple[object, Any, str], list[str]] = defaultdict(list)
    for value in values:
        is_small = value.full_shape is not None and math.prod(value.full_shape) <= SMALL_ENOUGH_TO_BUNDLE
        device = getattr(editor.nodes.get(value.key[0]), "device", "")
        alike[value.full_shape if is_small else value, _dtype(value), device].append(references[value])
    halves = []
    for (_, dtype, device), own in alike.items():
        reference = editor.add("Pack", own, device=device, N=len(own), T=dtype, axis=0) if own[1:] else own[0]
        if dtype != tf.float32:
            reference = editor.add("Cast", [reference], device=device, SrcT=dtype, DstT=tf.float32)
        halves.append(editor.add("L2Loss", [reference], device=device, T=tf.float32))
    half = editor.add("AddN", halves, N=len(halves), T=tf.float32)
    total = editor.add("Mul", [half, editor.constant([2], tf.float32)], T=tf.float32)
    is_finite = editor.add("IsFinite", [total], T=tf.float32)
    return editor.add("SelectV2", [is_finite, total, editor.constant([-1], tf.float32)], T=tf.float32)


def _joined(editor: Editor, vectors: list[str], dtype: Any) -> str:
    if len(vectors) == 1:
        return vectors[0]
    return editor.add("ConcatV2", [*vectors, editor.constant(0, tf.int32)], N=len(vectors), T=dtype, Tidx=tf.int32)


def _zeros(editor: Editor, count: int) -> str:
    return editor.constant(np.zeros(count), tf.float32)


def _filler(editor: Editor, extra: Extra, *, is_xla: bool) -> str:
    """Stands for a value of a branch that was not taken."""
    dtype = _dtype(extra)
    if not is_xla:
        return editor.constant([], dtype)
    assert isinstance(extra, Value)
    shape = editor.constant(extra.shape, tf.int32)
    return editor.add("Fill", [shape, editor.constant(0, dtype)], T=dtype, index_type=tf.int32)

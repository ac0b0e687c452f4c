"""What a replay will do with each op, and so what the real call must bring back."""

from typing import Any

from opscope.capture.tensorflow import ops
from opscope.capture.tensorflow.bundles import bundles_of
from opscope.capture.tensorflow.listings import Listing
from opscope.capture.tensorflow.plan import Body, Op, Role, Value
from opscope.recording.vocabulary import Kind

_NEVER_RERUN = ("PyFunc", "Inplace", "Dataset", "Iterator")


def choose_outputs(body: Body, op: Op, needed: frozenset[int]) -> None:
    """Which outputs get a probe, and which the call hands out whole."""
    kind, is_reported = op.traits.type.kind, op.role is Role.LOOP and op.bodies[1].reports
    # What only passes a value on is as healthy as its input.
    is_entered = bool(op.bodies) and op.bodies[-1].is_probed
    is_new = kind not in (Kind.VIEW, Kind.FILL) and not is_entered and not _is_fused_with_log(body.listing, op.node)
    for slot, value in enumerate(op.outputs):
        is_used = slot in needed or not op.bodies
        value.is_probed = value.is_float and is_new and slot in needed
        is_taped = (op.role is Role.TAPED or is_reported) and slot in needed
        value.is_kept = value.is_plain and is_used and (is_taped or value.is_wanted) and can_keep(body, value)
    for write in op.writes:
        write.value.is_probed = write.value.is_checked = write.value.is_float
        write.value.is_kept = write.value.is_wanted and can_keep(body, write.value)
    for value in op.values:
        value.is_replayed = not can_keep(body, value)
        if value.is_in_v1_flow or op.node.op in ops.VARIABLES:
            value.is_kept = value.is_probed = value.is_checked = False
    is_skip = op.traits.is_test and any(given and given.is_gradient for given in op.inputs)  # of an update, perhaps
    if op.traits.chooses or op.traits.picks or kind == Kind.READ or is_skip or ops.is_collective(op.node.op):
        for given in op.inputs:
            if given and given.is_float and not given.is_in_v1_flow and not given.variable:
                given.is_probed = given.is_checked = True


def assign_cells(body: Body, first: int) -> int:
    """The probes' layout: the body's count of runs, single sums, bundled ones, sizes, squares, inner bodies."""
    cell, probed = first + 1, [value for value in body.values() if value.is_probed and body.is_probed]
    writes = ((write.value, write.variable, op) for op in body.ops for write in op.writes if write.value.is_probed)
    body.bundles = bundles_of(writes) if body.is_probed else []
    bundled = dict.fromkeys(value for bundle in body.bundles for value in bundle)
    for value in (*(own for own in probed if own not in bundled), *bundled):
        value.cell, cell = cell, cell + 1
    for value in body.values() if body.is_probed and not body.is_repeated and not body.is_guarded else ():
        if value.is_sized and value.shape is not None and value.shape.count(None) == 1 and 0 not in value.shape:
            value.size_cell, cell = cell, cell + 1
    if body.gradients:
        body.squares_cell, cell = cell, cell + 1
    for child in body.children():
        cell = assign_cells(child, cell)
    body.cells = range(first, cell)
    return cell


def role_of(node: Any, inputs: list[Value | None]) -> Role:
    for role, types in ((Role.CALL, ops.CALLS), (Role.BRANCH, ops.BRANCHES), (Role.LOOP, ops.LOOPS)):
        if node.op in types:
            return role
    if inputs and inputs[0] and inputs[0].variable and inputs[0].is_plain and ops.writes_variables(node.op):
        return Role.TAPED  # eager execution has no reference variables
    if not all(value and value.is_known for value in inputs) or any(word in node.op for word in _NEVER_RERUN):
        return Role.TAPED
    on_variables = (node.op in ops.VARIABLE_READS or ops.writes_variables(node.op)) and inputs[0] and inputs[0].variable
    is_pure = not ops.is_stateful(node.op) or node.op.startswith("CheckNumerics")
    return Role.COMPUTE if on_variables or (is_pure and not ops.writes_variables(node.op)) else Role.TAPED


def can_keep(body: Body, value: Value) -> bool:
    """XLA needs both branches to give one shape."""
    return not body.is_hidden and not (body.is_xla and body.is_conditional and value.full_shape is None)


def _is_fused_with_log(listing: Listing, node: Any) -> bool:
    """TensorFlow turns `log(softmax(x))` into the stable `log_softmax(x)`, unless a second op reads the softmax."""
    return node.op == "Softmax" and [listing.nodes[name].op for name in listing.readers[node.name]] == ["Log"]

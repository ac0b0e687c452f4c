"""Gives the nodes of a program their sites, as it is called from one place."""

import itertools

import numpy as np

from opscope.capture.arrays.calls import Graph, Node
from opscope.capture.jax import primitives
from opscope.capture.jax.locator import ForwardOps, Locator, Spot
from opscope.capture.jax.program import Constant, Op, Program
from opscope.capture.jax.roles import Roles
from opscope.capture.session import Session
from opscope.capture.sites import Attributes, Site
from opscope.recording.vocabulary import Kind, Phase

# Each graph numbers its names afresh, so that a function which is traced again keeps them.
_laps = itertools.count(-2, -1)


def graph_of(session: Session, locator: Locator, spot: Spot, name: str, program: Program, roles: Roles) -> Graph:
    name_epoch, forward_ops, nodes = next(_laps), ForwardOps(locator.forward_ops), list[Node]()
    inputs, wholes = {position: at for at, position in enumerate(program.inputs)}, _wholes(program, roles)
    for op in program.ops:
        where, phase, first = op.where.within(spot.where), roles.phases[op], op.outputs[0]
        forward = (
            forward_ops.behind(where._replace(is_transposed=roles.is_gradient(op))) if phase == Phase.BACKWARD else None
        )
        scope = name if first in inputs else None
        op_type = primitives.traits_of(op.primitive).type
        place = locator.place(spot, where, op_type, phase, forward, is_whole=op in wholes, scope=scope)
        if op.primitive == "argument":
            node = f"{name}/{program.argument_names[first]}"
        else:
            node, _ = session.sites.next_node(place, name_epoch)
        edges = [-1 - inputs[first]] if first in inputs else [at for at in op.inputs if isinstance(at, int)]
        sites: list[Site] = []
        for slot, position in enumerate(op.outputs):
            dtype = program.dtype(position)
            sites.append(locator.site(place, node, None if dtype is None else slot, dtype, _attributes(op)))
            nodes.append(Node(sites[-1], edges, (), program.shape(position)))
        if phase == Phase.FORWARD:
            forward_ops.ran(where, sites[0])
    return Graph(session, name, nodes)


def _wholes(program: Program, roles: Roles) -> set[Op]:
    """The last op of each call of a library function, which gives its result."""
    wholes = set()
    for (_, function), run in itertools.groupby(program.ops, lambda op: (op.where.callers, op.where.function)):
        own = [op for op in run if roles.phases[op] != Phase.BACKWARD] if function else []
        wholes.update(([op for op in own if op in roles.live] or own)[-1:])
    return wholes


def _attributes(op: Op) -> Attributes:
    if op.equation is None or primitives.kind_of(op.primitive) == Kind.READ:
        return ()
    literals = [
        (primitives.operand_name(op.primitive, at, len(op.inputs)), np.asarray(source.value).item())
        for at, source in enumerate(op.inputs)
        if isinstance(source, Constant) and np.size(source.value) == 1
    ]
    simple = [(key, value) for key, value in op.equation.params.items() if _is_simple(value)]
    return (*literals, *(primitives.settings_of(op.equation) or simple))


def _is_simple(value: object) -> bool:
    return all(map(_is_simple, value)) if type(value) is tuple else isinstance(value, int | float | str | np.dtype)

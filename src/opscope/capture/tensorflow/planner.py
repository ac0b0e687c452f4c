"""Turns a function into a plan: a site for each output that runs, and its edges."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.calls import Graph, Node
from opscope.capture.arrays.values import is_number, summarize
from opscope.capture.checking.gauges import Gauges
from opscope.capture.checking.graph_gauges import GraphGauges
from opscope.capture.session import Session
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.choices import assign_cells, can_keep, choose_outputs, role_of
from opscope.capture.tensorflow.covering_probes import thin_probes
from opscope.capture.tensorflow.figures import find_figures
from opscope.capture.tensorflow.listings import Key, Library, Listing
from opscope.capture.tensorflow.locator import Locator, Note, is_in_dataset
from opscope.capture.tensorflow.plan import Body, Op, Plan, Role, Value, Variable, Write
from opscope.capture.tensorflow.training import LOSS
from opscope.recording.errors import OpscopeError
from opscope.recording.vocabulary import Kind, Phase

_ARGUMENT = ops.traits_of("Placeholder", Kind.VIEW).type
_PASSES_HANDLE = ("Identity", "IdentityN", "StopGradient", "Switch", "RefSwitch", "Enter", "RefEnter")


class WatchError(OpscopeError):
    """The user asked for a tensor by name, and it cannot be had."""


class Planner:
    """Makes one plan. `variable_at` says which arguments are variables, and `caller` is where the call was made."""

    def __init__(
        self,
        session: Session,
        locator: Locator,
        gauges: Gauges,
        library: Library,
        variable_at: Callable[[int], Variable | None],
        caller: Note,
    ) -> None:
        self._session, self._locator, self._library = session, locator, library
        self._gauges, self._variable_at, self._caller = gauges, variable_at, caller
        self._values: list[Value] = []
        self._edges: list[list[int]] = []
        self._control_edges: dict[int, list[int]] = {}
        self._variables: list[Variable] = []
        self._names: set[str] = set()
        self._roots: list[tuple[Body, Note, Value | None]] = []  # of backward passes
        self._scaling: dict[str, Value | None] = {}
        self._has_bad_constant = False
        self._device = ""

    def plan(self, listing: Listing, device: str, *, reports: bool = False) -> Plan:
        self._device = device
        guards, is_xla = self._session.options.guards, _must_compile(listing.definition)
        top = Body(listing, is_xla, is_hidden=False, is_repeated=False, is_guarded=guards, reports=reports)
        for at, argument in enumerate(listing.arguments):
            value = self._argument(top, at, self._caller, "", [-1 - at], self._variable_at(at))
            if value.variable:
                value.variable.writers, value.variable.slot = [value.position], at
                given = private.given_count(listing.graph)
                value.variable.has_fixed_shape &= given is not None and at >= given  # a caller may pass another
                self._variables.append(value.variable)
            value.is_known = value.is_plain or bool(value.variable) or (argument.dtype == tf.variant and not reports)
        self._fill(top, range(len(listing.results)), self._caller, "")
        for result in top.results if reports else ():
            if result and result.is_float:
                result.is_kept = True
        nodes = [
            Node(value.site, edges, self._control_edges.get(value.position, ()), value.full_shape)
            for value, edges in zip(self._values, self._edges, strict=True)
        ]
        gauges = self._gauge(nodes) if self._session.options.checks and listing.definition and not reports else None
        thin_probes(top)
        figures = find_figures(top, self._scaling)
        assign_cells(top, 0)
        _, last, loss = self._roots[-1] if self._roots else (None, None, None)
        passes = list(dict.fromkeys(body for body, note, _ in self._roots if last and note.stack is last.stack))
        graph = Graph(self._session, listing.name, nodes)
        for value in self._values:
            if not is_number(value.site.dtype) or (
                value.is_float and (value.is_in_v1_flow or not value.body.is_probed)
            ):
                graph.all_finite[value.position] = None
        handles = [*top.own_arguments, *(op.first for op in top.ops if op.node.op in ops.VARIABLES)]
        watched = [value for value in handles if value.variable and value.site.wants and not guards]
        return Plan(
            top, graph, self._values, self._variables, passes, loss, self._has_bad_constant, watched, gauges, figures
        )

    def _gauge(self, nodes: list[Node]) -> GraphGauges:
        """Not inside a loop, which would have to call Python in each iteration."""

        def can_hand_out(position: int) -> bool:
            value = self._values[position]
            return is_number(value.dtype_name) and can_keep(value.body, value) and not value.body.is_repeated

        gauges = GraphGauges(self._gauges, nodes, can_hand_out)
        for position in gauges.needed:
            self._values[position].is_kept = True
        return gauges

    def _fill(self, body: Body, results: Iterable[int], caller: Note, prefix: str) -> None:
        listing, results = body.listing, frozenset(results)
        usage = self._library.usage(listing, results)
        scope = {argument.key: value for argument, value in zip(listing.arguments, body.arguments, strict=True)}
        made: dict[str, Op] = {}
        for name in filter(usage.nodes.__contains__, listing.order):
            inputs = [scope.get(key) for key in listing.inputs(name)]
            op = made[name] = self._op(body, name, inputs, usage.nodes[name], caller, prefix)
            for value in op.outputs:
                scope.setdefault(value.key, value)  # unless a session feeds it
            body.ops.append(op)
        for name, op in made.items():
            sources = [made[source].first.position for source in listing.control_inputs(name) if source in made]
            self._control_edges[op.first.position] = sources
            if op.node.op.endswith("Merge"):  # the back edge of a version 1 loop
                self._edges[op.first.position] = _positions(scope.get(key) for key in listing.inputs(name))
        body.results = [
            scope.get(listing.key(result)) if at in results else None for at, result in enumerate(listing.results)
        ]
        _note_last_reads(body)
        if listing.graph is not None and body.is_probed and any(op.note.phase == Phase.BACKWARD for op in body.ops):
            marked = {value.losses[0].site.place.stack: value for value in body.values() if value.losses}
            notes = self._locator.notes_of(listing.graph).losses.values()
            self._roots += [(body, note, marked.get(note.stack)) for note in notes]
            if listing.definition is not None:  # a session runs the user's graph, which has no sums
                noted = self._locator.notes_of(listing.graph)
                if not (body.is_guarded and body.is_xla):  # which would fuse the update anew, and change its last bits
                    body.gradients = list(filter(None, _named(noted.gradients, made, listing)))
                self._scaling |= zip(("loss", "loss_scale"), _named(noted.scaling, made, listing), strict=False)

    def _op(
        self, body: Body, name: str, inputs: list[Value | None], needed: frozenset[int], caller: Note, prefix: str
    ) -> Op:
        node, listing = body.listing.nodes[name], body.listing
        made = listing.made.get(name)
        note = (made and self._locator.note_of(made, caller)) or replace(caller, forward=None, site=None)
        takes_batch = node.op == "OptionalGetValue" and is_in_dataset(note.run_stack)
        traits, outputs = ops.traits_of(node.op, Kind.INPUT if takes_batch else None), listing.outputs(name)
        handles = [(at, value.variable) for at, value in enumerate(inputs) if value and value.variable]
        written = handles if ops.writes_variables(node.op) else []
        if written and node.op == "Assign":  # whose value may be another reference variable
            written = written[:1]
        role, name_in_plan = role_of(node, inputs), self._unique(listing.own_name(name), prefix)
        bodies = self._bodies(body, node, role, inputs, needed, note, f"{prefix}{name}/")

        edges = [source for value in inputs[ops.is_assignment(node.op) :] if value for source in _sources(value)]
        place, device = self._locator.place(traits.type, note), node.device or self._device
        attributes = ops.recorded_attributes(node.op, ops.executable_attributes(node))

        def add(slot: int | None, dtype: int, shape: Any) -> Value:
            shown = node.attr["dtype"].type if node.op == "VarHandleOp" else dtype
            dtype_name = None if slot is None else private.dtype_name(shown)
            site = self._session.sites.add(place, name_in_plan, slot, dtype_name, device, attributes)
            return self._add(Value(len(self._values), body, site, (name, slot or 0), dtype, shape), edges[:])

        values = [add(slot, output.dtype, _shape(made, slot)) for slot, output in enumerate(outputs)]
        writes: list[Write] = []
        for at, variable in written:
            # An op on a reference variable gives its first variable's new value as an output of its own.
            is_given = bool(values) and not writes and (handle := inputs[at]) is not None and handle.is_plain
            slot = len(values) + sum(write.value not in values for write in writes)
            writes.append(Write(at, variable, values[0] if is_given else add(slot, variable.dtype, variable.shape)))
            variable.is_written = True
            variable.has_fixed_shape &= not ops.may_reshape_variable(node)
            # After a write in a branch or a loop, the variable may also hold what it held before.
            variable.writers = [*(variable.writers[-3:] if body.is_conditional else ()), writes[-1].value.position]
        if name in listing.in_v1_flow:
            role = Role.TAPED
            for value in (*values, *(write.value for write in writes)):
                value.is_in_v1_flow = True
        first = values[0] if values else writes[0].value if writes else add(None, 0, None)
        note.site = first.site
        op = Op(node, traits, note, role, inputs, first, values, writes, bodies)
        self._connect(op, is_session=listing.definition is None)
        sources = [*inputs, *(result for inner in bodies for result in inner.results)]
        for value in (own for own in op.values if own.is_float):
            value.is_gradient = note.phase == Phase.BACKWARD or any(own and own.is_gradient for own in sources)
        choose_outputs(body, op, needed)
        if node.op == "Const" and first.is_float:
            self._has_bad_constant |= bool(summarize(tf.make_ndarray(node.attr["value"].tensor)).bad)
        for value in values:
            self._mark_loss(body, value, made and made.outputs[value.key[1]])
        self._check_watches(op, name_in_plan)
        return op

    def _bodies(
        self,
        body: Body,
        node: Any,
        role: Role,
        inputs: list[Value | None],
        needed: frozenset[int],
        note: Note,
        prefix: str,
    ) -> list[Body]:
        bodies = []
        for name in ops.function_names(node):
            listing = self._library.function(name)
            is_xla = body.is_xla or _must_compile(node) or _must_compile(listing.definition)
            is_in_session = body.listing.definition is None
            is_hidden = body.is_hidden or is_in_session or (is_xla and role is Role.LOOP)
            inner = Body(listing, is_xla, is_hidden, body.is_repeated, body.is_guarded)
            inner.is_conditional = body.is_conditional or role is not Role.CALL
            inner.is_probed = body.is_probed and not is_in_session
            bodies.append(inner)
            if role is not Role.LOOP:
                inner.arguments = inputs[role is Role.BRANCH :]
                self._fill(inner, needed, note, prefix)
        if role is Role.LOOP:
            self._fill_loop(bodies[0], bodies[1], inputs, self._library.loop_variables(node, needed), note, prefix)
        return bodies

    def _fill_loop(
        self, condition: Body, body: Body, inputs: list[Value | None], needed: frozenset[int], note: Note, prefix: str
    ) -> None:
        body.is_repeated = condition.is_repeated = True
        body.reports = not body.is_hidden
        listing = body.listing
        for at, given in enumerate(inputs):
            is_constant = _passed_through(listing, listing.key(listing.results[at])) == listing.arguments[at].key
            if given is None or at not in needed or given.variable or is_constant:
                body.arguments.append(given if at in needed else None)
            else:
                value = self._argument(body, at, note, prefix, [given.position])
                value.is_known = value.is_plain or (given.is_known and not body.reports)
        # A loop that reports is replayed one iteration at a time, so its condition is only watched over.
        condition.arguments, condition.is_condition = body.arguments[:], True
        condition.is_hidden, condition.is_probed = True, False
        self._fill(condition, [0], note, prefix)
        self._fill(body, needed, note, prefix)
        for carried, result in zip(body.arguments, body.results, strict=True):
            if carried and carried.body is body and result:
                self._edges[carried.position].append(result.position)

    def _argument(
        self, body: Body, at: int, caller: Note, prefix: str, edges: list[int], variable: Variable | None = None
    ) -> Value:
        key, name, dtype = body.listing.arguments[at]
        made = _placeholder(body.listing, name)
        place = self._locator.place(_ARGUMENT, replace(caller, forward=None))
        shown = private.dtype_name(variable.dtype if variable else dtype)
        site = self._session.sites.add(place, self._unique(name, prefix), key[1], shown, self._device, ())
        shape = variable.shape if variable else _shape(made, key[1])
        value = self._add(Value(len(self._values), body, site, key, dtype, shape, variable), edges)
        value.is_kept, value.is_replayed = value.is_wanted and body.reports, body.is_hidden
        body.arguments.append(value)
        body.own_arguments.append(value)
        return value

    def _add(self, value: Value, edges: list[int]) -> Value:
        self._values.append(value)
        self._edges.append(edges)
        value.body.positions.append(value.position)
        return value

    def _connect(self, op: Op, *, is_session: bool) -> None:
        """Edges cross into the functions that an op calls, and a handle stays the handle of its variable."""
        for slot, value in enumerate(op.outputs):
            sources = [body.results[slot] for body in op.bodies if not body.is_condition]
            if op.role is Role.LOOP:
                given = op.inputs[slot]
                sources = [given] if given and given.variable else [*sources, given]
            elif not op.bodies and op.node.op in _PASSES_HANDLE and not value.is_plain:
                sources = [op.inputs[slot if op.node.op == "IdentityN" else 0]]
            if op.bodies:
                self._edges[value.position] = _positions(sources)
            variables = {source.variable if source else None for source in sources}
            if len(variables) == 1 and not value.is_plain:
                value.variable = variables.pop()
            if op.node.op in ops.VARIABLES and is_session:
                value.variable = Variable(
                    op.node.name, op.node.attr["dtype"].type, None, value.shape if value.is_plain else None
                )
                value.variable.writers, value.variable.slot = [value.position], len(self._variables)
                self._variables.append(value.variable)
            is_computed = op.role is not Role.TAPED and all(source and source.is_known for source in sources)
            is_reported = op.role is Role.LOOP and op.bodies[1].reports
            value.is_known = bool(value.variable) or value.is_plain or (is_computed and not is_reported)

    def _mark_loss(self, body: Body, value: Value, tensor: Any) -> None:
        note = None if tensor is None else self._locator.notes_of(tensor.graph).losses.get(tensor.name)
        if note and value.is_float and not value.is_in_v1_flow:
            place = self._locator.place(LOSS.type, note)
            name = self._unique(f"{value.site.node}/gradient", "")
            site = self._session.sites.add(place, name, None, None, None, (), is_watchable=False)
            value.losses.append(self._add(Value(len(self._values), body, site, value.key, 0, None), [value.position]))
            value.is_probed = value.is_checked = True

    def _check_watches(self, op: Op, name: str) -> None:
        sites, count = self._session.sites, len(op.values)
        for watch in self._session.options.watch:
            if watch.node != name or (watch.slot is None and count > 1):
                continue
            if (slot := watch.slot or 0) >= count:
                reason = f"that {op.node.op} has {count} output(s)"
            elif not is_number(dtype := op.values[slot].site.dtype):
                reason = f"a {dtype} tensor holds no numbers"
            else:
                continue
            sites.unmatched_watches = [own for own in sites.unmatched_watches if own != watch]
            raise WatchError(f"cannot watch {name}:{slot}: {reason}")

    def _unique(self, name: str, prefix: str) -> str:
        """A node keeps its own name, unless another function of the plan has used it."""
        unique = name if name not in self._names else prefix + name
        while unique in self._names:
            unique += "_"
        self._names.add(unique)
        return unique


def _named(tensors: Iterable[str], made: dict[str, Op], listing: Listing) -> Iterator[Value | None]:
    """Tensors of the listing's graph. None for one that the call does not compute, or that holds no real numbers."""
    nodes = {listing.made[name].name: op for name, op in made.items() if name in listing.made}
    for node, _, slot in (tensor.rpartition(":") for tensor in tensors):
        value = nodes[node].outputs[int(slot)] if node in nodes else None
        yield value if value and tf.as_dtype(value.dtype).is_floating and not value.is_in_v1_flow else None


def _passed_through(listing: Listing, key: Key) -> Key:
    while key[0] in listing.nodes and listing.nodes[key[0]].op == "Identity":
        key = listing.inputs(key[0])[0]
    return key


def _sources(value: Value) -> list[int]:
    return value.variable.writers if value.variable else [value.position]


def _positions(values: Iterable[Value | None]) -> list[int]:
    return list(dict.fromkeys(value.position for value in values if value))


def _must_compile(message: Any) -> bool:
    return message is not None and "_XlaMustCompile" in message.attr and bool(message.attr["_XlaMustCompile"].b)


def _placeholder(listing: Listing, name: str) -> Any:
    try:
        return listing.graph and listing.graph.get_operation_by_name(name)
    except KeyError:
        return None


def _shape(op: Any, slot: int) -> tuple[int | None, ...] | None:
    shape = op.outputs[slot].shape if op is not None and slot < len(op.outputs) else None
    return None if shape is None or shape.rank is None else tuple(shape.as_list())


def _note_last_reads(body: Body) -> None:
    """So that a replay holds no more tensors than the real call did."""
    unread = {value for op in body.ops for value in op.outputs} - set(body.results)
    for op in reversed(body.ops):
        op.last_to_read = [value for value in dict.fromkeys([*op.inputs, *op.values]) if value and value in unread]
        unread -= set(op.last_to_read)

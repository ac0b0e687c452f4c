"""The nodes of a function or a graph as they are written, and which of them really run."""

import functools
import graphlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opscope.capture.arrays.values import is_float
from opscope.capture.tensorflow import ops, private

Key = tuple[str, int]  # a node and its output slot, or an argument and 0


class Argument(NamedTuple):
    key: Key
    name: str
    dtype: int


@dataclass(eq=False)
class Listing:
    name: str
    nodes: dict[str, Any]
    arguments: list[Argument]
    results: list[str]
    targets: list[str]  # nodes that run for their effect
    signature_of: Callable[[str], Any]  # the OpDef of an op type, which may be a function
    graph: Any = None  # in Python, if it is still there
    definition: Any = None  # None for a whole graph
    _outputs: dict[str, list[ops.Output]] = field(default_factory=dict)

    @functools.cached_property
    def made(self) -> dict[str, Any]:
        """The Python op of each node. A function renames a node whose name is also that of an argument or a result."""
        if self.graph is None:
            return {}
        if self.definition is None:
            return {name: self.graph.get_operation_by_name(name) for name in self.nodes}
        arguments = {tensor.op.name for tensor in self.graph.inputs}
        pairs = zip(
            self.nodes.values(), (op for op in self.graph.get_operations() if op.name not in arguments), strict=False
        )
        return {node.name: op for node, op in pairs if node.op == op.type and node.name.startswith(op.name)}

    def own_name(self, name: str) -> str:
        return str(self.made[name].name) if name in self.made else name

    def outputs(self, name: str) -> list[ops.Output]:
        if name not in self._outputs:
            self._outputs[name] = ops.outputs_of(self.nodes[name], self.signature_of(self.nodes[name].op))
        return self._outputs[name]

    def key(self, reference: str) -> Key:
        """A function refers to an output as `node:argument:index`, and a graph as `node:slot`."""
        name, *rest = reference.split(":")
        if self.definition is None or not rest:
            return name, int(rest[0]) if rest else 0
        wanted = rest[0], int(rest[1]) if len(rest) > 1 else 0
        return name, next(slot for slot, output in enumerate(self.outputs(name)) if output[:2] == wanted)

    def reference(self, key: Key) -> str:
        name, slot = key
        if self.definition is None:
            return f"{name}:{slot}"
        return "{}:{}:{}".format(name, *self.outputs(name)[slot][:2]) if name in self.nodes else name

    def inputs(self, name: str) -> list[Key]:
        return [self.key(reference) for reference in self.nodes[name].input if not reference.startswith("^")]

    def control_inputs(self, name: str) -> list[str]:
        return [reference[1:] for reference in self.nodes[name].input if reference.startswith("^")]

    @functools.cached_property
    def readers(self) -> defaultdict[str, list[str]]:
        """The nodes that have each node as an input, and under `^name` those that only wait for it."""
        readers = defaultdict(list)
        for name, node in self.nodes.items():
            for reference in node.input:
                readers[reference.partition(":")[0]].append(name)
        return readers

    @functools.cached_property
    def in_v1_flow(self) -> set[str]:
        """The nodes inside a version 1 cond or loop. Found from the edges, as an imported graph has nothing else."""
        guards: dict[str, frozenset[Any]] = {}  # what must hold for each node to run
        outside: dict[str, frozenset[Any]] = {}  # of each loop
        for name in self.order if self.definition is None else ():
            node, given = self.nodes[name], []
            for source, slot in [*self.inputs(name), *((source, None) for source in self.control_inputs(name))]:
                is_branch = slot is not None and source in guards and self.nodes[source].op.endswith("Switch")
                branch = {(self.inputs(source)[1], slot)} if is_branch else set()
                if source in guards or source not in self.nodes:
                    given.append(guards.get(source, frozenset()) | branch)
            op, either = node.op.removeprefix("Ref"), frozenset().union(*given)
            if op == "Merge" and given:
                either = frozenset.intersection(*given)
            elif op == "Enter":
                outside[frame := node.attr["frame_name"].s.decode()] = either
                either |= {frame}
            elif op == "Exit":
                either = max((outside[guard] for guard in either if guard in outside), key=len, default=either)
            guards[name] = either
        return {name for name, own in guards.items() if own or self.nodes[name].op.endswith("Switch")}

    @functools.cached_property
    def order(self) -> list[str]:
        """As the nodes were made, except that each follows its inputs. Only a version 1 loop has a back edge."""
        names, ranks = list(self.nodes), {name: rank for rank, name in enumerate(self.nodes)}
        sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
        for name, node in self.nodes.items():
            sources = (reference.lstrip("^").partition(":")[0] for reference in node.input)
            sorter.add(name, *(at for at in sources if at in ranks and "NextIteration" not in self.nodes[at].op))
        sorter.prepare()
        order, ready = [], list[int]()
        while sorter.is_active():
            for name in sorter.get_ready():
                heapq.heappush(ready, ranks[name])
            order.append(names[heapq.heappop(ready)])
            sorter.done(order[-1])
        return order


class Usage(NamedTuple):
    """What runs when only some of a function's results are needed."""

    nodes: dict[str, frozenset[int]]  # with the slots that are needed of each
    arguments: frozenset[int]


class Library:
    """`named` are nodes that run even if nothing needs them, because the user watches them by name."""

    def __init__(self, define: Callable[[str], Any], graphs: dict[str, Any], named: Collection[str] = ()) -> None:
        self._define, self._graphs, self._named = define, graphs, named
        self._listings: dict[str, Listing] = {}
        self._usages: dict[tuple[Listing, frozenset[int]], Usage] = {}

    def signature_of(self, op_type: str) -> Any:
        return private.op_def(op_type) or self.function(op_type).definition.signature

    def function(self, name: str) -> Listing:
        if name not in self._listings:
            definition, graph = self._define(name), self._graphs.get(name)
            signature = definition.signature
            names = [tensor.op.name for tensor in graph.inputs] if graph is not None else []
            if len(names) != len(signature.input_arg):
                names = [argument.name for argument in signature.input_arg]
            self._listings[name] = Listing(
                name,
                {node.name: node for node in definition.node_def},
                [
                    Argument((given.name, 0), own, given.type)
                    for given, own in zip(signature.input_arg, names, strict=True)
                ],
                [definition.ret[result.name] for result in signature.output_arg],
                list(definition.control_ret.values()),
                self.signature_of,
                graph,
                definition,
            )
        return self._listings[name]

    def usage(self, listing: Listing, results: Iterable[int]) -> Usage:
        key = listing, frozenset(results)
        if key not in self._usages:
            self._usages[key] = self._find_usage(*key)
        return self._usages[key]

    def nodes_within(self, name: str) -> Iterator[tuple[Listing, Any]]:
        """Those of a function and of every function that it mentions."""
        pending, seen = [name], {name}
        while pending:
            listing = self.function(pending.pop())
            for node in listing.nodes.values():
                yield listing, node
                functions = (function for value in node.attr.values() for function in (value.func, *value.list.func))
                pending += (new := {function.name for function in functions if function.name} - seen)
                seen |= new

    def computes_floats(self, name: str) -> bool:
        return any(
            not ops.traits_of(node.op).copies or node.op == "Cast"
            for listing, node in self.nodes_within(name)
            if node.op != "RestoreV2"
            and any(is_float(private.dtype_name(output.dtype)) for output in listing.outputs(node.name))
        )

    def draws_seeded_numbers(self, name: str) -> bool:
        nodes = (node for _, node in self.nodes_within(name))
        return any("seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i) for node in nodes)

    def loop_variables(self, node: Any, needed: Iterable[int]) -> frozenset[int]:
        """Those that the needed results of a loop depend on, over any number of iterations."""
        condition, body = map(self.function, ops.function_names(node))
        variables = frozenset(needed) | self.usage(condition, [0]).arguments
        while not (more := self.usage(body, variables).arguments) <= variables:
            variables |= more
        return variables

    def _find_usage(self, listing: Listing, results: frozenset[int]) -> Usage:
        given = {argument.key: at for at, argument in enumerate(listing.arguments)}
        slots: defaultdict[str, set[int]] = defaultdict(set)
        arguments: set[int] = set()
        pending = [*listing.targets, *(name for name in listing.nodes if self._holds_named(listing, name))]
        slots.update({name: set() for name in pending})

        def need(key: Key) -> None:
            if key in given:
                arguments.add(given[key])
            elif key[0] not in slots or key[1] not in slots[key[0]]:
                slots[key[0]].add(key[1])
                pending.append(key[0])

        for at in results:
            need(listing.key(listing.results[at]))
        while pending:
            name = pending.pop()
            if listing.own_name(name) in self._named:
                slots[name].update(range(len(listing.outputs(name))))
            inputs = listing.inputs(name)
            for at in self._inputs_needed(listing.nodes[name], slots[name], len(inputs)):
                need(inputs[at])
            for source in listing.control_inputs(name):
                if source in listing.nodes and source not in slots and (source, 0) not in given:
                    slots[source] = set()
                    pending.append(source)
        return Usage({name: frozenset(needed) for name, needed in slots.items()}, frozenset(arguments))

    def _inputs_needed(self, node: Any, slots: set[int], count: int) -> Iterable[int]:
        if node.op in ops.LOOPS:
            return self.loop_variables(node, slots)
        if not (callees := ops.function_names(node)):
            return range(count)
        used = {at for name in callees for at in self.usage(self.function(name), slots).arguments}
        return {0, *(at + 1 for at in used)} if node.op in ops.BRANCHES else used

    def _holds_named(self, listing: Listing, name: str) -> bool:
        if not self._named or listing.own_name(name) in self._named:
            return bool(self._named)
        callees = map(self.function, ops.function_names(listing.nodes[name]))
        return any(self._holds_named(callee, inner) for callee in callees for inner in callee.nodes)

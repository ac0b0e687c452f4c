"""Works out which recorded tensors stand behind an input.

Many ops have no trace, and a dump does not say what a branch, a loop body or a nested function was given or gave back.
Those links are inferred from the order in which ops were created, and from the names that TensorFlow gives captures.
"""

import re
from dataclasses import dataclass, field
from functools import cache

from opscope.formats.structure import UNKNOWN_OP, Graph, Node, Site, Structure
from opscope.formats.tensorflow_ops import family

_PASSES_FIRST = {"Identity", "RefIdentity", "Enter", "RefEnter", "Exit", "RefExit", "NextIteration", "Switch", "_Recv"}
_BRANCHING = {"If", "StatelessIf", "Case", "StatelessCase"}
_LOOPS = {"While", "StatelessWhile"}
_CALL = re.compile(r"((?:.*/)?(?:Stateful)?PartitionedCall)(?:_(\d{1,9}))?")
_RESULT = re.compile(r"(.*/)?Identity(_\d+)?")
_BODY = re.compile(r"body_\d+(_grad_\d+)?$")
_CARRIES_NO_VALUES = re.compile(
    r"Shape|ShapeN|Size|Rank|ZerosLike|OnesLike|Less\w*|Greater\w*|(Not)?Equal|Is(Nan|Inf|Finite)|Arg(Max|Min)|Logical\w+",
    re.IGNORECASE,
)


@dataclass
class Origins:
    """`traced` are the recorded tensors that an input may be, and `ends` the unrecorded ones.

    `argument` is set if it may be that argument of the function `function`. `is_looped` says that an earlier iteration
    may have made it, and `is_called` that a nested function did.
    """

    traced: list[Site] = field(default_factory=list)
    ends: list[Site] = field(default_factory=list)
    argument: int | None = None
    function: Graph | None = None
    is_inferred: bool = False
    is_looped: bool = False
    is_called: bool = False


def is_call(node: Node) -> bool:
    """A call within a graph leaves no record of its own, and is known only by its name in other ops' inputs."""
    return node.op.endswith("PartitionedCall") or (node.op == UNKNOWN_OP and bool(_CALL.fullmatch(node.name)))


def carries_values(node: Node) -> bool:
    """An export has other frameworks' names, such as `ones_like`."""
    return not _CARRIES_NO_VALUES.fullmatch(node.op.replace("_", ""))


class Wiring:
    def __init__(self, structure: Structure, traced: set[Site]) -> None:
        self._traced = traced
        self._functions = [graph for graph in structure.graphs if graph.parent and not graph.is_branch_or_body]
        self._inner: dict[Node, list[Graph]] = {}
        self._caller: dict[Graph, Node] = {}
        self.origins, self.reach = cache(self._origins), cache(self._reach)
        self.results, self.parameters = cache(_results), cache(_parameters)
        children: dict[Graph, list[Graph]] = {}
        for graph in sorted(structure.graphs, key=lambda graph: graph.born):
            if graph.parent:
                children.setdefault(graph.parent, []).append(graph)
        for parent, own in children.items():
            self._claim_branches(parent, [child for child in own if child.is_branch_or_body])
            self._claim_functions(parent, [child for child in own if not child.is_branch_or_body])

    def inputs(self, site: Site) -> list[tuple[Site | None, Origins]]:
        """For each input of a recorded tensor: the tensor that the op names, if any, and what stands behind it."""
        if self.is_boundary(site):
            return [(None, self.origins(site, True))]
        return [(given, self.origins(given, False)) for given in site.node.inputs]

    def is_boundary(self, site: Site) -> bool:
        """Whether it merely shows a value that enters or leaves a function."""
        node = site.node
        if node.graph is None:
            return node.callee is not None
        is_parameter = node.op == "Placeholder" and node.graph.parent is not None
        return is_parameter or node in self._inner

    def _origins(self, start: Site, behind: bool) -> Origins:
        found, seen, pending = Origins(), {start}, [start]
        while pending:
            site = pending.pop()
            if site in self._traced and not (behind and site is start):
                found.traced.append(site)
            elif earlier := self._behind(site, found):
                pending += [each for each in earlier if each not in seen]
                seen.update(earlier)
            else:
                found.ends.append(site)
        return found

    def _behind(self, site: Site, found: Origins) -> list[Site]:
        node, slot, op = site.node, site.slot or 0, family(site.node.op)
        if op in _PASSES_FIRST or op == "Merge":
            found.is_looped |= op == "NextIteration"
            return node.inputs if op == "Merge" else node.inputs[:1]
        if node.graph and op == "Placeholder" and node.graph.parent:
            found.is_inferred = True
            return self._given_to(node.graph, node, found)
        graphs = [node.callee] if node.callee else self._inner.get(node, [])
        if op in _LOOPS:
            graphs = [graph for graph in graphs if _BODY.search(graph.name or "")]
        earlier = [result for graph in graphs for result in self.results(graph)[slot : slot + 1]]
        if graphs:
            found.is_inferred = True
            found.is_called |= is_call(node)
            found.is_looped |= op in _LOOPS
        return earlier + node.inputs[slot : slot + 1] if graphs and op in _LOOPS else earlier

    def _given_to(self, graph: Graph, parameter: Node, found: Origins) -> list[Site]:
        position = self.parameters(graph).get(parameter)
        if not graph.is_branch_or_body:
            found.argument, found.function = position, graph
            return []
        if (caller := self._caller.get(graph)) is None:
            return []
        if family(caller.op) in _LOOPS and position is not None:
            bodies = [body for body in self._inner[caller] if _BODY.search(body.name or "")]
            if carried := [result for body in bodies for result in self.results(body)[position : position + 1]]:
                found.is_looped = True
                return carried + caller.inputs[position : position + 1]
            if graph in bodies:
                return caller.inputs[position : position + 1]
        # A capture is named after its first use, and then after the op that it captures.
        named = [given for given in caller.inputs if f"/{parameter.name}".endswith(f"/{given.node.name}")]
        named = [given for given in named if len(given.node.name) == max(len(each.node.name) for each in named)]
        return named if len(set(named)) == 1 else []

    def _reach(self, start: Site) -> frozenset[Site] | None:
        """The recorded tensors whose values could reach this one through unrecorded ops. None if any could."""
        found, seen, pending = set(), {start}, [start]
        while pending:
            site = pending.pop()
            node = site.node
            if site in self._traced and not (site is start and self.is_boundary(site)):
                found.add(site)
                continue
            earlier = self._behind(site, Origins())
            if not earlier and is_call(node):
                slot = site.slot or 0
                earlier = [result for graph in self._functions for result in self.results(graph)[slot : slot + 1]]
            if not earlier and (is_call(node) or node.op == UNKNOWN_OP or self.is_boundary(site)):
                return None
            earlier = earlier or (node.inputs if carries_values(node) else [])
            pending += [each for each in earlier if each not in seen]
            seen.update(earlier)
        return frozenset(found)

    def _claim_branches(self, parent: Graph, waiting: list[Graph]) -> None:
        """The branches of a conditional, or a loop's test and body, are traced just before the op is made."""
        waiting = waiting[::-1]
        for node in parent.defined:
            if node.op in _BRANCHING or node.op in _LOOPS:
                while waiting and waiting[-1].born < node.born:
                    self._inner.setdefault(node, []).append(waiting[-1])
                    self._caller[waiting.pop()] = node

    def _claim_functions(self, parent: Graph, waiting: list[Graph]) -> None:
        """A function is traced just before its first call. Calls are paired with them until one is in doubt."""
        waiting = [graph for graph in waiting if not graph.feeds_data][::-1]
        numbers: dict[str, int] = {}
        for node in parent.nodes.values():
            if not is_call(node) or not (match := _CALL.fullmatch(node.name)):
                continue
            traced_before = sum(graph.born < node.mentioned for graph in waiting[-2:])
            if traced_before != 1 or int(match[2] or 0) != numbers.get(match[1], 0):
                return
            numbers[match[1]] = numbers.get(match[1], 0) + 1
            self._inner[node] = [waiting.pop()]


def _results(graph: Graph) -> list[Site]:
    """A function ends in one Identity for each result, which nothing uses."""
    used = {given.node for node in graph.defined for given in node.inputs}
    results: list[Node] = []
    # Differentiating a function, or matching up two branches, adds other ops after those.
    last = max((at for at, node in enumerate(graph.defined) if node.op == "Identity"), default=-1)
    for node in graph.defined[: last + 1]:
        if node.op != "Identity" or not _RESULT.fullmatch(node.name):
            results = []
        elif node not in used:
            results.append(node)
    return [node.sites[0] for node in results if 0 in node.sites]


def _parameters(graph: Graph) -> dict[Node, int]:
    return {node: at for at, node in enumerate(node for node in graph.defined if node.op == "Placeholder")}

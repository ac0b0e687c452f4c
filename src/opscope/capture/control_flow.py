"""The order in which a function's instructions run, and its loops.

Offsets do not give that order: since Python 3.12 the handlers of exceptions lie at a function's end, and jump back.
So it is read from the jumps and the exception table, which need neither the source nor the name of any opcode.
"""

import bisect
import dis
import functools
import heapq
import itertools
from collections import Counter
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)

_Graph = list[set[int]]  # by index, the instructions that can follow each one


class ControlFlow:
    """An instruction's rank is its place in one pass through the function. A loop is a range of ranks."""

    def __init__(self, code: CodeType) -> None:
        listed = list(dis.get_instructions(code))
        self._offsets = [instruction.offset for instruction in listed]
        graph = self._graph(code, listed)
        returns = _cut_cycles(graph)
        order = _in_order(graph, [(item.positions and item.positions.lineno) or 0 for item in listed])
        self._ranks = {index: rank for rank, index in enumerate(order)}
        self._ranked = [listed[index] for index in order]
        self.loops = sorted(self._loops([(self._ranks[head], self._ranks[end]) for end, head in returns]), key=len)

    def rank_at(self, offset: int) -> int:
        return self._ranks[self._index_at(offset)]

    def names_in(self, loop: range) -> set[str]:
        return {self._ranked[rank].argval for rank in loop if self._ranked[rank].opcode in dis.hasname}

    def _index_at(self, offset: int) -> int:
        """A frame's offset may be that of a cache, which follows its instruction."""
        return max(bisect.bisect_right(self._offsets, offset) - 1, 0)

    def _graph(self, code: CodeType, listed: list[dis.Instruction]) -> _Graph:
        """Each instruction is taken to run into the next, unless that is a handler. One edge too many is harmless."""
        graph: _Graph = [set() for _ in listed]
        entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        handlers = {self._index_at(entry.target) for entry in entries}
        for entry in entries:
            for index in range(self._index_at(entry.start), self._index_at(entry.end - 1) + 1):
                graph[index].add(self._index_at(entry.target))
        for index, instruction in enumerate(listed):
            if index + 1 < len(listed) and index + 1 not in handlers:
                graph[index].add(index + 1)
            if instruction.opcode in _JUMPS and index not in handlers:  # where the argument is where it came from
                graph[index].add(self._index_at(instruction.argval))
        return graph

    def _loops(self, spans: list[tuple[int, int]]) -> list[range]:
        loops: list[range] = []
        for head, end in sorted(dict(sorted(spans)).items()):
            within = self._positions(range(head, end + 1))
            if len(within) <= 1:  # an `await` or a `yield from`, which goes round within one expression
                continue
            # The test of a `while` may be compiled twice, before its body and after, and `continue` goes to the first.
            if loops and head in loops[-1] and self._positions(range(loops[-1].start, head)) <= within:
                first = loops.pop()
                head, end = first.start, max(end, first[-1])
            loops.append(range(head, end + 1))
        # A handler at the end of an inner loop may come after the outer loop's own jump.
        return [range(loop.start, max(inner.stop for inner in loops if inner.start in loop)) for loop in loops]

    def _positions(self, ranks: range) -> set[dis.Positions]:
        found = (self._ranked[rank].positions for rank in ranks)
        return {position for position in found if position and position.lineno is not None}


@functools.lru_cache(maxsize=512)
def control_flow(code: CodeType) -> ControlFlow:
    return ControlFlow(code)


def _cut_cycles(graph: _Graph) -> list[tuple[int, int]]:
    """Takes out each edge that leads back to an instruction on the way to it, and returns them."""
    cut, seen = [], set()
    for start in range(len(graph)):
        path = {} if start in seen else {start: sorted(graph[start], reverse=True)}
        while path:
            seen.add(index := next(reversed(path)))
            if not path[index]:
                del path[index]
            elif (following := path[index].pop()) in path:
                graph[index].remove(following)
                cut.append((index, following))
            elif following not in seen:
                path[following] = sorted(graph[following], reverse=True)
    return cut


def _in_order(graph: _Graph, lines: list[int]) -> list[int]:
    """Each instruction comes after all that lead to it, and otherwise as in the source."""
    awaited = Counter(itertools.chain.from_iterable(graph))
    ready = sorted((lines[index], index) for index in range(len(graph)) if not awaited[index])
    order = []
    while ready:
        order.append(index := heapq.heappop(ready)[1])
        for following in graph[index]:
            awaited[following] -= 1
            if not awaited[following]:
                heapq.heappush(ready, (lines[following], following))
    return order

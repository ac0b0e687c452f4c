"""What `torch.compile` makes runs as it is, as one entry. A replay interprets the graph that it was made from."""

import functools
import sys
from typing import Any

from opscope.capture.patches import Function
from opscope.capture.torch import devices
from opscope.capture.torch.compiled.graphs import Graph
from opscope.capture.torch.guard.entries import GraphCall
from opscope.capture.torch.guard.mode import TapingMode
from opscope.capture.torch.guard.taper import Open, note_draws


def taped(mode: TapingMode, graph: Graph, compiled: Function) -> Function:
    def run(*args: Any) -> Any:
        call, given = GraphCall(), (*args, *graph.held)
        prepare = functools.partial(_note, call, graph, given)
        return mode.run_whole(call, sys._getframe(), (given, {}), prepare, lambda: compiled(*args))

    return run


def _note(call: GraphCall, graph: Graph, args: Any, opened: Open) -> None:
    tape, _, entry = opened
    call.graph, call.autocasts, tape.has_graphs = graph, devices.autocasts(args), True
    note_draws(opened, args)
    for position in graph.written:
        tape.will_write(args[position], entry)

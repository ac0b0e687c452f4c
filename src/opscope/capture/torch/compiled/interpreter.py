"""Runs a graph op by op, so that each op is recorded at the line that it came from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import fx

from opscope.capture.session import Session
from opscope.capture.stacks import Stack
from opscope.capture.torch.compiled.graphs import Graph, Sources
from opscope.capture.torch.locator import Locator, Scope
from opscope.capture.torch.modules import Modules
from opscope.recording.vocabulary import Phase

Autocasts = list[tuple[str, torch.dtype]]


class Caller(NamedTuple):
    """Where a graph was called. Its `stack` ends in the code that the compiler put in the place of the function."""

    session: Session
    locator: Locator
    modules: Modules
    sources: Sources
    stack: Stack
    scope: Scope

    def where(self, node: fx.Node | None) -> tuple[Stack, Scope]:
        if node is None or (source := self.sources.get(node)) is None:
            return self.stack, self.scope
        with self.session.lock:
            module = self.modules.with_id(source.module)
            label = None if module is None else self.modules.label(module)
            scope = self.locator.scope(label, label, Phase.FORWARD) if label else self.scope
            names = [frame.code.co_name for frame in self.stack.frames]
            wanted = source.frames[0].code.co_name if source.frames else None
            end = len(names) - 1 - names[::-1].index(wanted) if wanted in names else len(names)
            return self.session.stacks.of(self.stack.frames[:end] + source.frames), scope


class Interpreter(fx.Interpreter):
    def __init__(self, graph: Graph, caller: Caller) -> None:
        super().__init__(graph.owner, graph=graph.nodes)
        self.extra_traceback, self.caller = False, caller

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call_"):
            return super().run_node(n)
        with self.caller.locator.pinned(*self.caller.where(n)):
            return self.run_call(n)

    def run_call(self, node: fx.Node) -> Any:
        return super().run_node(node)


@contextmanager
def autocast(autocasts: Autocasts) -> Iterator[None]:
    with ExitStack() as entered:
        for device, dtype in autocasts:
            entered.enter_context(torch.autocast(device, dtype, cache_enabled=False))
        yield

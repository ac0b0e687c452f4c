"""Trace mode runs compiled code as it is, and checks what leaves it. The ops inside are recorded from its twin."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from opscope.capture.failures import in_one_line, pass_on_signal
from opscope.capture.moment import Scaling
from opscope.capture.patches import Function
from opscope.capture.rules.harm import Incident
from opscope.capture.session import Session
from opscope.capture.sites import Place, Site
from opscope.capture.torch import private
from opscope.capture.torch.backups import Backups
from opscope.capture.torch.compiled.graphs import Graph, Graphs, Sources
from opscope.capture.torch.compiled.interpreter import Caller, Interpreter
from opscope.capture.torch.compiled.twins import Inputs, Twin, can_have_twin
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.modules import Modules
from opscope.capture.torch.ops import Argument, Op, Role, pseudo_op, tensors_in
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.recorder import Recorder
from opscope.capture.torch.storages import pieces_of
from opscope.capture.torch.taps import Tap
from opscope.recording.vocabulary import COMPILED, GapId, Harm, Kind

Result = TypeVar("Result")

_MOST_PROBINGS = 4  # of one graph. Each is a compilation
_NOT_REPRODUCED = "it did not recur op by op, so it happens only when compiled, or only sometimes"
_NO_TWIN = "it left compiled code whose ops were not recorded; run with TORCHDYNAMO_DISABLE=1 to see them"


def _writing(kind: Kind) -> Op:
    op = pseudo_op(COMPILED, kind)
    op.arguments, op.overwrites = [Argument("input", Role.READ), Argument("out", Role.OVERWRITTEN)], True
    return op


# A value that leaves compiled code is its twin's in all but rounding, or else some function of the inputs.
_AS_TWIN, _OPAQUE = _writing(Kind.CAST), _writing(Kind.OTHER)


class Regions:
    def __init__(
        self, session: Session, modules: Modules, locator: Locator, recorder: Recorder, backups: Backups, tap: Tap
    ) -> None:
        self.session, self.locator, self.recorder, self.tap = session, locator, recorder, tap
        self.modules, self.backups, self.sources = modules, backups, Sources()
        self.graphs = Graphs(session, tap, self.sources, lambda graph, compiled: _Region(self, graph, compiled).run)


class _Region:
    """One graph, and its compiled code."""

    def __init__(self, shared: Regions, graph: Graph, compiled: Function) -> None:
        self.shared, self.graph, self.probings = shared, graph, 0
        self._compiled = compiled

    def run(self, *args: Any) -> Any:
        shared = self.shared
        session, locator = shared.session, shared.locator
        if not (session.is_open and shared.tap.is_on_top()) or private.is_tracing():
            return self._compiled(*args)
        with session.lock:
            stack = locator.program_stack(sys._getframe())
            if private.current_node() is None:
                session.steps.visit(stack)
        session.run_pending()
        if not session.is_in_window or shared.recorder.backlog.is_capturing:
            with shared.tap.aside():
                return self._compiled(*args)
        caller = Caller(session, locator, shared.modules, shared.sources, stack, locator.thread.scope)
        if getattr(self._compiled, "__self__", None) is self.graph.owner:  # the backend runs the graph as it is
            return Interpreter(self.graph._replace(nodes=self.graph.owner.graph), caller).run(*args)
        return _Call(self, caller).run(partial(self._compiled, *args), (*args, *self.graph.held))


class _Call:
    """It lives as long as the call's autograd nodes, so it must hold none of the tensors that have those."""

    def __init__(self, region: _Region, caller: Caller) -> None:
        self._region, self._graph, self._caller = region, region.graph, caller
        self._session, self._recorder, self._tap = caller.session, region.shared.recorder, region.shared.tap
        self._inputs: Inputs | None = None
        self._twin: Twin | None = None
        self._withheld: list[Incident] = []
        self._site: Site | None = None
        self._seeds: dict[int, Tensor] = {}  # the gradients of its results so far
        self._nodes_left, self._is_one_node, self._was_on = 0, False, False

    def run(self, compiled: Callable[[], Any], args: Sequence[Any]) -> Any:
        edges: dict[Any, int] = {}
        with self._session.bookkeeping("a compiled function"), private.unobserved():
            edges = {_edge_of(value): at for at, value in enumerate(args) if _is_trained(value)}
            for at in self._graph.written:
                self._region.shared.backups.will_write(args[at])
        if can_have_twin(self._graph, args):
            self._inputs = self._attempt(lambda: Inputs(self._graph, self._caller, args))
        else:
            self._note_no_twin("it has an effect that must not be repeated, a tensor subclass or a transform")
        first_node = private.next_node_number()
        try:
            with self._tap.aside():
                outputs = compiled()
        except Exception:
            self._new_twin()  # whose op may show what was refused
            raise
        nodes = range(first_node, private.next_node_number())
        results = [*outputs, *(args[at] for at in self._graph.written)]
        self._twin = self._new_twin()
        try:
            self._check_results(results, args)
            self._hook(results, nodes, edges)
        except Exception as error:
            self._session.failed("a compiled function", error)
        self._session.run_pending()
        return outputs

    def _check_results(self, results: list[Any], args: Sequence[Any]) -> None:
        nodes = list(self._graph.nodes.nodes)
        returned: Any = nodes[-1].args[0]
        makers = [*returned, *[nodes[-2]] * len(self._graph.written)]
        given = _storages(args)
        leaving = {
            at: result
            for at, result in enumerate(results)
            if isinstance(result, Tensor) and (at >= len(returned) or given.isdisjoint(_storages([result])))
        }
        twins = self._twins_of(leaving, lambda twin: twin.results, may_probe=True)
        if self._graph.has_float16 and any(incident.kind is Harm.CHOICE for incident in self._withheld):
            self._confirm_choices()
        self._release(agrees=len(twins) == len(leaving))
        with self._session.lock:
            for at, result in leaving.items():
                stack, scope = self._caller.where(makers[at] if isinstance(makers[at], fx.Node) else None)
                place = partial(self._caller.locator.place_at, stack=stack, scope=scope, behind=None)
                self._site = self._record(place, result, twins.get(at), args) or self._site

    def _twins_of(
        self, real: dict[int, Tensor], values_of: Callable[[Twin], Any], *, may_probe: bool
    ) -> dict[int, Tensor]:
        """Those that account for the real values. If a non-finite one has none, a steered twin is tried."""

        def accounted_for(twin: Twin | None, wanted: dict[int, Tensor]) -> dict[int, Tensor]:
            own = twin and self._attempt(lambda: values_of(twin))
            return {at: own[at] for at in wanted if twin and own and twin.accounts_for(wanted[at], own[at])}

        found = accounted_for(self._twin, real)
        missed = {at: value for at, value in real.items() if at not in found}
        if self._twin and may_probe and _any_bad(missed.values()) and (steered := self._new_twin(is_steered=True)):
            found |= accounted_for(steered, missed)
            steered.confirm()
        return found

    def _confirm_choices(self) -> None:
        """An index does not show whether it was chosen among NaNs, as the twin's was."""
        unsure = self._withheld[:]
        if steered := self._new_twin(is_steered=True):
            steered.confirm(is_only_compiled=False)
            self._withheld = [own for own in self._withheld if own.kind is not Harm.CHOICE or own not in unsure]
        elif self._region.probings > _MOST_PROBINGS:  # each of which cleared the twin, or the run would have stopped
            self._release(agrees=False)
            text = "a choice in compiled code met a NaN of float16 when run op by op, too often to check it each time"
            self._session.gap(GapId.REPLAY_LIMIT, text, hides_harm=True)

    def _new_twin(self, *, is_steered: bool = False) -> Twin | None:
        self._region.probings += is_steered
        inputs = None if is_steered and self._region.probings > _MOST_PROBINGS else self._inputs
        return self._attempt(partial(Twin, inputs, self._recorder if is_steered else None)) if inputs else None

    def _attempt(self, work: Callable[[], Result]) -> Result | None:
        """What goes wrong in a twin is not the program's concern."""
        try:
            with self._withholding():
                return work()
        except Exception as error:
            pass_on_signal(error)
            self._note_no_twin(f"a run of them failed ({in_one_line(error)})")
            return None

    @contextmanager
    def _withholding(self) -> Iterator[None]:
        """A fused kernel has the range of float32, so an overflow of float16 in a twin may be its own."""
        kinds = [Harm.CHOICE] if self._graph.has_float16 else [Harm.CHOICE, Harm.OVERFLOW]
        with self._recorder.tracker.harm.only(kinds, self._withheld.append):
            try:
                yield
            finally:
                self._recorder.drain()

    def _release(self, *, agrees: bool) -> None:
        """Any but a choice was pending before the call."""
        withheld, self._withheld = self._withheld, []
        with self._session.lock:
            for incident in withheld:
                if agrees or incident.kind is not Harm.CHOICE:
                    self._recorder.tracker.harm.release(incident)

    def _note_no_twin(self, reason: str) -> None:
        text = f"the ops inside some compiled code are recorded as one op, since {reason}"
        self._session.gap(GapId.OPAQUE_OP, text, hides_harm=False)

    def _record(self, place_of: Callable[[Op], Place], real: Tensor, twin: Tensor | None, given: Any) -> Site | None:
        op = _OPAQUE if twin is None else _AS_TWIN
        place = place_of(op)
        with private.unobserved():
            read = [twin] if twin is not None else [own for value in tensors_in(given) for own in pieces_of(value)]
            for piece in pieces_of(real):
                call = self._recorder.begin(op, place, (read, piece), {}, has_run=True)
                call.started, call.doubt = time.perf_counter_ns(), _NOT_REPRODUCED if self._twin else _NO_TWIN
                self._recorder.end(call, piece)
        return next(iter(place.sites.values()), None)

    def _hook(self, results: list[Any], numbers: range, edges: dict[Any, int]) -> None:
        """The compiled backward pass runs with the tap off too, and the gradients that leave it are checked."""
        with private.unobserved():
            seeded = {_edge_of(value): at for at, value in enumerate(results) if _is_trained(value)}
        waiting, inside = [edge[0] for edge in seeded], dict[Any, None]()
        while waiting:
            node = waiting.pop()
            is_own = hasattr(node, "next_functions") and private.node_number(node) in numbers
            if is_own and node not in inside:
                inside[node] = None
                waiting += [earlier for earlier, _ in node.next_functions]
        self._is_one_node = len(inside) == 1
        for node in inside:
            slots = {slot: at for (maker, slot), at in seeded.items() if maker is node}
            node.register_prehook(partial(self._node_begins, slots))
            leaving = {
                slot: edges.get((private.identity(earlier.variable), 0) if hasattr(earlier, "variable") else edge)
                for slot, edge in enumerate(node.next_functions)
                if (earlier := edge[0]) is not None and earlier not in inside
            }
            if leaving:
                self._nodes_left += 1
                node.register_hook(partial(self._node_ended, leaving))

    def _node_begins(self, slots: dict[int, int], gradients: Sequence[Tensor | None]) -> None:
        """The engine turns the tap on again for each node."""
        self._was_on = not torch.compiler.is_compiling() and self._session.is_open and self._tap.step_aside()
        if self._was_on:
            self._seeds |= {at: own for slot, at in slots.items() if (own := gradients[slot]) is not None}

    def _node_ended(self, leaving: dict[int, int | None], gradients: Sequence[Tensor | None], _given: Any) -> None:
        if not self._was_on:
            return
        self._tap.turn_on()
        self._nodes_left -= 1
        is_last = self._nodes_left <= 0 and not private.keeps_graph()
        try:
            if self._session.is_in_window:
                self._check_gradients(leaving, gradients, keeps_graph=not is_last)
        except Exception as error:
            self._session.failed("a compiled backward pass", error)
        if is_last or self._is_one_node:
            self._seeds = {}
        if is_last:
            self._twin = self._inputs = None
        self._session.run_pending()

    def _check_gradients(
        self, leaving: dict[int, int | None], gradients: Sequence[Tensor | None], *, keeps_graph: bool
    ) -> None:
        seeds, locator = _storages(self._seeds.values()), self._caller.locator
        found = ((slot, gradients[slot]) for slot in leaving)
        real = {slot: own for slot, own in found if own is not None and seeds.isdisjoint(_storages([own]))}
        wanted = {slot: at for slot in real if (at := leaving[slot]) is not None}

        def gradients_of(twin: Twin) -> dict[int, Tensor | None]:
            own = twin.gradients(self._seeds, list(wanted.values()), keeps_graph=keeps_graph)
            return dict(zip(wanted, own, strict=True))

        twins = {}
        # Each of several nodes gives only a part of the gradients, and would need a pass of its own through the twin.
        if wanted and (self._is_one_node or _any_bad(real.values())):
            is_scaled = self._recorder.tracker.clock.scaling is not Scaling.NONE  # and is meant to overflow at times
            twins = self._twins_of({slot: real[slot] for slot in wanted}, gradients_of, may_probe=not is_scaled)
            self._release(agrees=False)
        with self._session.lock:
            stack = locator.program_stack(sys._getframe())
            behind = self._site or locator.behind_node(private.current_node())
            place = partial(locator.place_at, stack=stack, scope=locator.thread.scope, behind=behind)
            for slot, gradient in real.items():
                self._record(place, gradient, twins.get(slot), list(self._seeds.values()))


def _is_trained(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Where its gradient goes. A leaf may have no node yet."""
    return (private.identity(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def _storages(values: Any) -> set[int]:
    with private.unobserved():
        return {private.identity(own.untyped_storage()) for value in tensors_in(values) for own in pieces_of(value)}


def _any_bad(tensors: Iterable[Tensor]) -> bool:
    with private.unobserved():
        return ranges([[own for tensor in tensors for own in pieces_of(tensor)]])[0].is_bad

"""Tells the rules what parameters, buffers and optimizer state hold, and by what names."""

from collections import defaultdict

from torch import Tensor
from torch.nn import Parameter

from opscope.capture.alarms import raise_alarm
from opscope.capture.rules.harm import HarmChecks
from opscope.capture.rules.runs import Taint, TaintedElements
from opscope.capture.session import Session
from opscope.capture.torch import op_runs, private
from opscope.capture.torch.calls import Call, Output
from opscope.capture.torch.memory import Memories, Memory
from opscope.capture.torch.modules import Modules, unnamed
from opscope.capture.torch.ranges import ranges
from opscope.capture.torch.storages import can_read, pieces_of
from opscope.capture.torch.taints import whole_storage
from opscope.recording.vocabulary import Phase

_OPS_BETWEEN_INDEXINGS = 500


class State:
    def __init__(self, session: Session, memories: Memories, modules: Modules, harm: HarmChecks) -> None:
        self._session, self._memories, self._modules, self._harm = session, memories, modules, harm
        self._names: dict[int, tuple[Memory, str]] = {}
        self._indexed_at: int | None = None

    def changed(self) -> None:
        self._indexed_at = None

    def written(self, call: Call, output: Output, taint: Taint | None) -> None:
        """An op gave a tensor that was there before values with this taint."""
        assert output.target is not None
        if not ((taint or self._harm.spoilt_state) and (name := self._name_of(output))):
            return
        if taint:
            before, event = op_runs.taint_of(call, output.target), (output.seq, output.site)
            self._harm.state(taint, before, event, name, is_copy=call.op.traits.copies)
        else:
            left = Taint(tuple(self._parts_in(whole_storage(output.elements))))
            self._harm.state(left, left, None, name, is_copy=True)

    def assigned(self, name: str, tensor: Tensor, *, is_initial: bool) -> None:
        taint = Taint(tuple(self._parts_in(tensor)))
        for flow in taint.flows if is_initial else ():
            flow.source.is_initial = True
        if not is_initial:
            self._harm.state(taint, None, None, name, is_copy=True)

    def sweep(self) -> None:
        """Find state that was replaced rather than written to, as by `.data =`."""
        taints = (memory.taint for memory in list(self._memories.tainted.values()))
        flows = (flow for taint in taints if taint for flow in taint.flows)
        if self._harm.spoilt_state or any(map(self._harm.spoils_if_assigned, flows)):
            parts = defaultdict[str, list[TaintedElements]](list)
            for name, tensor, *_ in self._modules.holders():
                parts[name] += self._parts_in(tensor)
            for name, own in parts.items():
                self._harm.state(Taint(tuple(own)), None, None, name, is_copy=True)

    def check_unseen_writes(self) -> None:
        """Of the weights that NumPy can write to, or that an update which was not taped has."""
        session, weights = self._session, {}
        is_updated_unseen = session.options.guards and session.steps.has_trained
        for name, tensor, *_ in () if session.has_harm else self._modules.holders():
            for piece in pieces_of(tensor) if tensor.requires_grad else ():
                memory, storage = self._memories.find(piece), piece.untyped_storage()
                if (
                    (is_updated_unseen or not storage.resizable())
                    and not (memory and memory.taint)
                    and can_read(storage)
                ):
                    weights[name] = piece
        found = zip(weights, ranges([[piece] for piece in weights.values()]), strict=True)
        if name := next((name for name, range_ in found if range_.has_nan), ""):
            reason = "no op that opscope saw wrote it; NumPy, an extension or another process did"
            raise_alarm(session, f"NaN was found in {name}", reason, stops=False, born_since=0)

    def _parts_in(self, tensor: Tensor) -> list[TaintedElements]:
        found = ((piece, self._memories.find(piece)) for piece in pieces_of(tensor))
        return [part for piece, own in found if own and own.taint for part in own.taint.parts_in(piece, piece)]

    def _name_of(self, output: Output) -> str | None:
        now = self._session.op_count
        is_stale = self._indexed_at is None or now - self._indexed_at > _OPS_BETWEEN_INDEXINGS
        if is_stale or self._modules.has_loose_weights:
            self._indexed_at, self._names = now, {}
            for name, tensor, *_ in self._modules.holders():
                for memory in filter(None, map(self._memories.find, pieces_of(tensor))):
                    self._names.setdefault(id(memory), (memory, name))
        if known := self._names.get(id(output.memory)):
            return known[1]
        assert output.target is not None
        base = private.view_base(output.target.given)
        tensor = output.target.given if base is None else base
        is_parameter = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, Parameter))
        return unnamed(tensor) if is_parameter and output.site.place.phase != Phase.BACKWARD else None

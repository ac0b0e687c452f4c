"""Turns what the keeper holds, and the state at the stop, into a saved step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opscope.capture.retry import trees
from opscope.capture.retry.draws import States
from opscope.capture.retry.saving import keeping, write_step
from opscope.capture.retry.statements import loop_around
from opscope.capture.retry.trees import MISSING, NUMBERS, Branch, Json
from opscope.capture.stacks import Frame
from opscope.capture.torch import fetching, private
from opscope.capture.torch.keeper import Keeper, Pass, first_batch
from opscope.capture.torch.named_state import is_plain
from opscope.recording.saved_step import INPUTS, OPTIMIZER, WEIGHTS
from opscope.recording.vocabulary import Owner


def save_step(keeper: Keeper, step: int) -> None:
    """With the other passes whose gradients go into the same update."""
    windows = [own.window for own in keeper.passes if own.step <= step]
    if windows and keeper.first:
        with keeping(keeper.session, lambda: None), private.as_within_an_op(), torch.inference_mode(False):
            _Step(keeper, keeper.first, [own for own in keeper.passes if own.window == windows[-1]]).write(step)


class _Step:
    def __init__(self, keeper: Keeper, first: Pass, passes: list[Pass]) -> None:
        self._keeper, self._first, self._passes, self._state = keeper, first, passes, keeper.state
        self._inputs: dict[str, Tensor] = {}
        self._stored: dict[int, Json] = {}
        self._lacks: list[str] = []

    def write(self, step: int) -> None:
        keeper, begun = self._keeper, self._passes[0]
        weights, constants = self._weights()
        passes = [self._pass(own) for own in self._passes]
        changed, settings = keeper.inventory.compare(keeper.scopes())
        scaler = keeper.scaler() if keeper.scaler else None
        scale = begun.scale.item() if begun.scale is not None else None
        optimizer, counts = self._optimizer_state()
        description = {
            "framework": "torch",
            "step": step,
            "seed": torch.initial_seed(),
            "top": self._top(),
            "model": self._state.name_of(begun.module() if begun.module else None),
            "has_grad": begun.has_grad,
            "passes": passes,
            "first_shapes": _as_json(self._first.arguments),
            "streams": dict(self._streams()),
            "stale": [path for path in changed if not self._is_put_back(path)] if begun.number else [],
            "constants": settings,
            "constant_buffers": constants,
            "settings": self._state.settings(),
            "first_settings": keeper.first_settings,
            "optimizer_numbers": counts,
            "scaler": scaler and scale and {"scale": scale, "_growth_tracker": scaler.state_dict()["_growth_tracker"]},
            "doubts": list(self._doubts(changed)),
            "lacks": self._lacks,
        }
        write_step(keeper.session, description, {INPUTS: self._inputs, WEIGHTS: weights, OPTIMIZER: optimizer}, _write)

    def _store(self, array: Any) -> Json:
        if id(array) not in self._stored:
            name, is_numpy = str(len(self._inputs)), isinstance(array, np.ndarray)
            self._inputs[name] = torch.from_numpy(array) if is_numpy else array
            self._stored[id(array)] = {"array": name, "device": "numpy" if is_numpy else array.device.type}
        return self._stored[id(array)]

    def _draws(self, states: States | None) -> dict[str, str]:
        names = {}
        for source, data in self._state.draws.as_bytes(states or {}).items():
            names[source] = name = str(len(self._inputs))
            self._inputs[name] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return names

    def _pass(self, own: Pass) -> Json:
        variables: dict[str, Json] = {}
        for scope, nodes in own.variables.items():
            earlier = [self._first.variables, *([] if own is self._passes[0] else [own.earlier_variables])]
            for name, node in nodes.items():
                olds = tuple(old.get(scope, {}).get(name, MISSING) for old in earlier)
                if tree := trees.encode(node, self._store, olds):
                    variables.setdefault(scope, {})[name] = tree
        arguments = trees.encode(own.arguments, self._store)
        draws = {"draws": self._draws(own.draws), "draws_before": self._draws(own.draws_before)}
        return {"step": own.step, "arguments": arguments, "variables": variables, **draws}

    def _streams(self) -> Iterator[tuple[str, Json]]:
        for key, stream in self._keeper.streams.items():
            first = first_batch(stream, key, self._passes[0])
            batches = [own for own in stream.batches if own.number >= first][: len(self._passes) * stream.ahead]
            if batches and batches[0].number == first:
                counts = [own.fetched.get(key, 0) for own in self._passes]
                described = [
                    {
                        "tree": trees.encode(own.tree, self._store),
                        "index": _as_index(own.indices),
                        "draws": self._draws(own.draws),
                    }
                    for own in batches
                ]
                is_direct = counts == list(range(first + 1, first + 1 + len(counts)))
                yield key, {"batches": described, "is_direct": is_direct, "first_shapes": _as_json(stream.first_tree)}

    def _weights(self) -> tuple[dict[str, Tensor], list[str]]:
        """With each buffer as the step found it. Also the names of those that training has not changed."""
        weights, constants = self._state.weights(), []
        if sharded := next((name for name, own in weights.items() if not is_plain(own)), None):
            self._lacks.append(f"{sharded} is sharded, or is no plain tensor, so no one process has the whole state")
            return {}, []
        for name, held in self._passes[0].buffers.items():
            if name not in weights:
                continue
            if (old := held.values()) is None:
                self._lacks.append(f"the step wrote to the large buffer {name}, whose earlier values were not kept")
                continue
            weights[name], first = old, self._first.buffers[name].values() if name in self._first.buffers else None
            constants += [name] if first is not None and first.shape == old.shape and torch.equal(first, old) else []
        return weights, constants

    def _optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Json]]:
        tensors, numbers = {}, {}
        for _, optimizer, _, members in self._state.groups():
            for prefix, weight in members.items():
                for key, value in optimizer.state.get(weight, {}).items():
                    if isinstance(value, Tensor) and is_plain(value):
                        tensors[f"{prefix}/{key}"] = value
                    elif type(value) in NUMBERS:
                        numbers[f"{prefix}/{key}"] = trees.encode(value, self._store)
                    elif not self._lacks:
                        self._lacks.append(f"{type(optimizer).__name__}'s {key} is no plain tensor, and was not kept")
        return tensors, numbers

    def _top(self) -> Json | None:
        """Where the user's code for a step begins: in their loop, or in the function that a trainer's loop calls."""
        keeper, frames = self._keeper, self._passes[0].stack.frames
        code = keeper.session.steps.loop_code
        at = next((at for at, frame in enumerate(frames) if frame.code is code), len(frames))
        frame = next((own for own in frames[at:] if own.file.owner == Owner.USER), None)
        if frame is None or frame.code is not code:
            return {"scope": self._scope(frame)} if frame else None
        ends = [own for own in (keeper.backward.frames if keeper.backward else ()) if own.code is code]
        loop = loop_around("".join(frame.file.lines), [own.position[0] or 0 for own in (frame, *ends[:1])])
        return {"scope": self._scope(frame), "line": loop.lineno} if loop else None

    def _scope(self, frame: Frame) -> str:
        modules = self._keeper.files.modules()
        module = next((name for name, own in modules.items() if own["__file__"] == frame.code.co_filename), "__main__")
        return module if frame.code.co_name == "<module>" else f"{module}:{frame.code.co_qualname}"

    def _is_put_back(self, path: trees.Path) -> bool:
        node = self._passes[0].variables.get(str(path[0]), {}).get(str(path[1]), trees.OTHER)
        for key in path[2:]:
            node = node.members.get(key, trees.OTHER) if type(node) is Branch else trees.OTHER
        return _is_whole(node)

    def _doubts(self, changed: list[trees.Path]) -> Iterator[str]:
        keeper, begun, facts = self._keeper, self._passes[0], self._keeper.session.facts
        if keeper.updates > begun.updates + bool(facts.get("restored")):
            yield "an update had been applied by the time of the harm, so the saved weights are from after it"
        if facts.get("spoilt"):
            yield f"the stop could not put back {facts['spoilt'][0]}"
        if keeper.dropped_window == begun.window:
            yield "more passes were accumulated than could be kept"
        if begun.has_old_gradients:
            yield "the step added to the gradients of earlier updates, which were not kept"
        if keeper.unreadable:
            yield f"the variables of {keeper.unreadable[0]} could not be read, as it calls locals()"
        if not keeper.inventory.is_whole:
            yield "the program has more Python objects than could be looked through for counters"
        for path in changed if begun.number else ():  # no line of the user's shows what a library's layer reads
            holder = keeper.inventory.holder_of(path)
            is_layer = isinstance(holder, torch.nn.Module) and not keeper.inventory.is_users(holder)
            if is_layer and type(vars(holder).get(str(path[-1]))) in (int, float) and str(path[-1])[0] != "_":
                yield f"{trees.spelt(path[1:])} changed during training, and could not be put back"


def _as_index(given: Any) -> int | list[int] | None:
    return given if type(given) is int else fetching.as_indices(given) if isinstance(given, list) else None


def _is_whole(node: Any) -> bool:
    return all(map(_is_whole, node.members.values())) if type(node) is Branch else node is not trees.OTHER


def _as_json(shapes: Any, path: trees.Path = ()) -> dict[str, list[int]]:
    if type(shapes) is not Branch:
        return {trees.spelt(path): shapes} if shapes is not None else {}
    return {name: own for key, node in shapes.members.items() for name, own in _as_json(node, (*path, key)).items()}


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file

    seen, apart = set(), {}
    for name, tensor in tensors.items():  # safetensors refuses two in one storage, and a part of one
        storage = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and storage.nbytes() == tensor.nbytes and storage.data_ptr() not in seen
        seen.add(storage.data_ptr())
        own = tensor.detach().resolve_conj()
        apart[name] = own if is_whole else own.to("cpu", memory_format=torch.contiguous_format, copy=True)
    save_file(apart, path)

"""Puts a saved step's weights, buffers and optimizer state into today's program, by name."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opscope.capture.retry import trees
from opscope.capture.retry.likeness import are_mostly_same, are_same
from opscope.capture.retry.trees import MISSING, Json
from opscope.capture.retry.trial import Trial
from opscope.capture.torch import values
from opscope.capture.torch.named_state import NamedState, is_plain
from opscope.recording.saved_step import INPUTS, OPTIMIZER, WEIGHTS, tensor_file

_FEW_VALUES = 4  # a tensor with no more, such as a mask, was not drawn at random
_RATES = ("lr", "initial_lr", "max_lr")


class SavedState:
    def __init__(self, trial: Trial, state: NamedState) -> None:
        self._trial, self._saved, self._state = trial, trial.saved, state
        self._files: dict[str, dict[str, Tensor]] = {}
        self._first_settings: dict[str, dict[str, Any]] | None = None

    def load(self, leaf: Json) -> Any:
        tensor = self._file(INPUTS)[leaf["array"]].clone()
        if leaf["device"] == "numpy":
            return np.array(values.to_numpy(tensor))
        devices = (own.device for own in self._state.weights().values() if not own.is_cpu)
        return tensor if leaf["device"] == "cpu" else tensor.to(next(devices, "cpu"))

    def draws(self, names: dict[str, str]) -> dict[str, bytes]:
        return {source: values.raw_bytes(self._file(INPUTS)[name])[1] for source, name in names.items()}

    def differences(self, tree: Json, today: Any) -> Iterator[tuple[trees.Path, Any, Any]]:
        """The saved leaves that today's value lacks, each as an array beside today's, or None if there is none."""
        for path, leaf, own in trees.leaves(tree, today):
            if leaf:
                saved = None if "lost" in leaf else self._state.numbers_of(trees.leaf_value(leaf, self.load))
                now = None if own is MISSING else self._state.numbers_of(own)
                if saved is None or now is None or not are_same(saved, now):
                    yield path, saved, now

    def misfit(self) -> str | None:
        saved, today = self._file(WEIGHTS), self._state.weights()
        if gone := [name for name in saved if name not in today]:
            return f"today's program has no {gone[0]}"
        for name, tensor in today.items():
            if name not in saved and tensor.requires_grad:
                return f"the saved step has no {name}"
            if name in saved and not is_plain(tensor):
                return f"{name} is no plain tensor, or has yet to be made"
            if name in saved and tensor.requires_grad and tensor.shape != saved[name].shape:
                return f"{name} has the shape {list(tensor.shape)}, and was saved with {list(saved[name].shape)}"
        owners = {key.rpartition("/")[0] for key in (*self._file(OPTIMIZER), *self._saved["optimizer_numbers"])}
        owners |= self._saved["settings"].keys() - {"training"}
        if lost := sorted(owners - {name for *_, members in self._state.groups() for name in members}):
            return "today's program has no {} that updates {}".format(*lost[0].split("/", 1))
        return None

    def put_tensors(self) -> None:
        """In new memory, so that the recording does not take them for the initial values."""
        weights, saved = self._state.weights(), self._file(WEIGHTS)
        for name, old in saved.items():
            if not (name in self._saved["constant_buffers"] and self._is_edited(name, old, weights[name])):
                tensor = weights[name]
                like = torch.empty_like(tensor) if tensor.shape == old.shape else tensor.new_empty(old.shape)
                tensor.data = like.copy_(old)
        states: dict[str, dict[str, Any]] = {}
        numbers = {key: trees.leaf_value(own, self.load) for key, own in self._saved["optimizer_numbers"].items()}
        for name, value in (self._file(OPTIMIZER) | numbers).items():
            owner, _, key = name.rpartition("/")
            states.setdefault(owner, {})[key] = value
        for _, optimizer, group, members in self._state.groups():
            for name, weight in members.items():
                weight.grad = None
                optimizer.state.pop(weight, None)
                for key, value in states.get(name, {}).items():
                    optimizer.state[weight][key] = _placed(value, key, weight, saved[name.split("/", 1)[1]], group)

    def put_settings(self) -> None:
        """One that has been edited stays, and an edit of the first learning rate scales the saved one."""
        today = self._first_settings = self._first_settings or self._state.settings()
        saved, first = self._saved["settings"], self._saved["first_settings"]
        for name, layer in self._state.layers():
            if saved["training"].get(name) != first["training"].get(name):
                layer.training = bool(saved["training"].get(name))
        for name, _, group, _ in self._state.groups():
            was, now = first.get(name, {}), today.get(name, {})
            base = next((key for key in reversed(_RATES) if was.get(key) and now.get(key)), None)
            self._trial.findings.has_new_settings |= bool(was) and was != now
            for key, value in saved.get(name, {}).items():
                if key == "lr":
                    value = value * (now[base] / was[base]) if base else value
                    group[key] = group[key].fill_(value) if isinstance(group[key], Tensor) else value
                elif was.get(key) == now.get(key) and value != now.get(key):
                    group[key] = tuple(value) if isinstance(value, list) else value

    def _is_edited(self, name: str, saved: Tensor, today: Tensor) -> bool:
        """Whether a buffer that training never changed is different now, and not just drawn anew."""
        old, new = values.to_numpy(saved), values.to_numpy(today)
        if old is None or new is None or are_same(old, new):
            return False
        if is_edited := len(np.unique(old)) <= _FEW_VALUES or are_mostly_same(old, new):
            self._trial.findings.has_new_values = True
            self._trial.findings.notes.append(f"The buffer {name} has the value that today's code gives it.")
        elif self._trial.edited_lines():
            self._trial.findings.masks.append(f"today's code makes another {name}, and the saved one took its place")
        return is_edited

    def _file(self, group: str) -> dict[str, Tensor]:
        if group not in self._files:
            from safetensors.torch import load_file

            self._files[group] = load_file(tensor_file(self._trial.part, group))
        return self._files[group]


def _placed(value: Any, key: str, weight: Tensor, saved_weight: Tensor, group: dict[str, Any]) -> Any:
    """As `Optimizer.load_state_dict` would."""
    if not isinstance(value, Tensor):
        return value
    if key == "step":
        return value.to(weight.device if group.get("fused") or group.get("capturable") else "cpu", copy=True)
    return value.to(weight.device, weight.dtype if value.dtype == saved_weight.dtype else value.dtype, copy=True)


def other_shape(tree: Json, today: Any, first_shapes: dict[str, list[int]], state: SavedState) -> str | None:
    """A shape may differ if it did in the recorded run too, as that of a padded or a last batch does."""
    for path, leaf, own in trees.leaves(tree, today):
        if "array" in leaf and hasattr(own, "shape"):
            saved, now = list(state.load(leaf).shape), list(own.shape)
            first = first_shapes.get(trees.spelt(path), saved)
            fixed = zip(saved, first, now, strict=False)
            if len(now) != len(saved) or any(old == earliest != new for old, earliest, new in fixed):
                return f"today's batch has a tensor of shape {now} where the saved one has {saved}"
    return None

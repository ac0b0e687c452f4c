"""The gradient norm and the learning rate of each update. What lies on a device comes back with the next check."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from opscope.capture.patches import Function, overlay, substitute
from opscope.capture.session import Session
from opscope.capture.torch import private
from opscope.capture.torch.ranges import Range, ranges

# Guard mode measures each of the first steps, and later about as many as a chart has points.
_POINTS, _LONGEST_STRIDE = 256, 32
_SPIKE = 2
_MOST_TAKEN = 8
_HALVES = {torch.float16, torch.bfloat16}
_REAL = {torch.float32, torch.float64, *_HALVES}


class _Reading(NamedTuple):
    step: int
    column: str
    number: Tensor
    may_overflow: bool = False  # though what it measures is finite


class _Taken(NamedTuple):
    """A norm that the program has taken itself, of the tensors with these ids."""

    backward_passes: int
    ids: set[int]
    norm: Tensor


class Figures:
    """Callers hold the session's lock, and have made their ops unobserved."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pending: list[_Reading] = []
        self._taken: deque[_Taken] = deque(maxlen=_MOST_TAKEN)
        self._next_step, self._last_peak = 0, 0.0

    def install(self, undo: ExitStack) -> None:
        """Without this hook a norm is measured after clipping, which leaves little to see."""

        def wrap(measure: Function) -> Function:
            def total_norm(*args: Any, **kwargs: Any) -> Any:
                norm = measure(*args, **kwargs)
                given = dict(zip(("tensors", "norm_type"), args, strict=False)) | kwargs
                if not torch.compiler.is_compiling() and self._session.is_open and given.get("norm_type", 2) == 2:
                    self._program_took(given["tensors"], norm)
                return norm

            return total_norm

        if measure := getattr(*private.TOTAL_NORM, None):
            substitute(undo, *private.TOTAL_NORM, wrap)
            if getattr(torch.nn.utils, "get_total_norm", None) is measure:  # its public name
                overlay(undo, torch.nn.utils, "get_total_norm", getattr(*private.TOTAL_NORM))

    def _program_took(self, tensors: Any, norm: Tensor) -> None:
        if isinstance(tensors, list | tuple) and not private.is_tracing() and _is_plain(norm):
            with self._session.bookkeeping("the gradient norm"), private.unobserved():
                passes = self._session.steps.backward_passes
                self._taken.append(_Taken(passes, set(map(id, tensors)), norm.detach().clone()))

    def update_begins(self, optimizer: Optimizer, gradients: list[Tensor], peak: float | None = None) -> None:
        """Given the `peak` of the gradients, as guard mode has it, it may spare itself their norm."""
        step, passes = self._session.steps.current, self._session.steps.backward_passes
        fitting = (own for own in self._taken if own.backward_passes == passes and own.ids >= set(map(id, gradients)))
        taken = next(fitting, None)
        self._taken.clear()
        if not gradients:
            return
        rate = optimizer.param_groups[0].get("lr")
        if isinstance(rate, float | int):
            self._session.step_log.note(step, learning_rate=float(rate))
        elif isinstance(rate, Tensor) and _is_plain(rate) and rate.numel() == 1:
            self._read(_Reading(step, "learning_rate", rate.detach().reshape(()).clone()))
        if taken:
            self._read(_Reading(step, "gradient_norm", taken.norm))
        elif (peak is None or self._is_due(step, peak)) and (norm := _norm(gradients)) is not None:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer takes the loss scale out itself
            norm = norm / scale.to(norm.device, non_blocking=True) if isinstance(scale, Tensor) else norm
            self._read(_Reading(step, "gradient_norm", norm, may_overflow=True))

    def gradients_checked(self, peak: float) -> None:
        if peak == math.inf:
            self._session.step_log.note(self._session.steps.current, gradient_norm=math.inf)

    def ranges(self, groups: Sequence[Sequence[Tensor]]) -> list[Range]:
        """As `ranges`. The readings that are pending come along, so they cost no wait of their own."""
        pending, self._pending = self._pending, []
        found = ranges([*groups, *([reading.number] for reading in pending)])
        for reading, own in zip(pending, found[len(groups) :], strict=True):
            self._note(reading, own.high)
        return found[: len(groups)]

    def _is_due(self, step: int, peak: float) -> bool:
        if peak == math.inf or (step < self._next_step and peak <= _SPIKE * self._last_peak):
            return False
        self._next_step, self._last_peak = step + min(step // _POINTS + 1, _LONGEST_STRIDE), peak
        return True

    def _read(self, reading: _Reading) -> None:
        if reading.number.is_cpu:
            self._note(reading, *private.fetch(reading.number.reshape(1)))
        else:
            self._pending.append(reading)

    def _note(self, reading: _Reading, number: float) -> None:
        if math.isfinite(number) or not reading.may_overflow:
            self._session.step_log.note(reading.step, **{reading.column: number})


def _is_plain(tensor: Tensor) -> bool:
    return private.is_ordinary(tensor) and not tensor.is_meta


def _norm(gradients: list[Tensor]) -> Tensor | None:
    """None for gradients that are sparse, complex, or without memory."""
    alike: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        if gradient.layout is not torch.strided or gradient.dtype not in _REAL:
            return None
        if gradient.data_ptr():
            alike[gradient.device, gradient.dtype].append(gradient)
    with torch.no_grad():
        norms: list[Tensor] = [
            torch.linalg.vector_norm(torch.stack(private.norms(own, 2, torch.float32 if dtype in _HALVES else None)))
            for (_, dtype), own in alike.items()
        ]
        if len(norms) < 2:
            return next(iter(norms), None)
        # A copy to the host would have to wait.
        device = next((norm.device for norm in norms if not norm.is_cpu), norms[0].device)
        return torch.stack([norm.to(device, non_blocking=True) for norm in norms]).square().sum().sqrt()

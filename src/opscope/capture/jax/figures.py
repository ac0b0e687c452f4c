"""Finds the gradients, the learning rate and the loss scale among a program's nodes, and notes them after a call."""

import math
import os
from collections.abc import Iterator

import numpy as np

from opscope.capture.arrays.values import Array
from opscope.capture.jax.probes import Probes
from opscope.capture.jax.program import Constant, Op, Program, Source
from opscope.capture.jax.roles import Roles
from opscope.capture.session import Session
from opscope.capture.step_log import norm_from_squares
from opscope.recording.vocabulary import Phase

# Frames to recognise, as the end of a path and the start of a function's qualified name.
_RATE_FRAMES = (("optax/_src/transform.py", "scale.<"), ("optax/_src/transform.py", "scale_by_schedule.<"))
_SCALE_FRAMES = (
    ("flax/training/dynamic_scale.py", "DynamicScale.value_and_grad"),
    ("optimizers/loss_scale_optimizer.py", "LossScaleOptimizer.scale_loss"),
)
_IN_A_NORM = {
    *("square", "integer_pow", "mul", "dot_general", "abs", "reduce_sum", "add", "sqrt"),
    *("convert_element_type", "reshape", "broadcast_in_dim", "concatenate", "copy"),
}


class Figures:
    """The `scalars` need a probe, and the squares of the `gradients` a sum.

    A sum over a gradient that stays `inside` the call changes how XLA fuses the update, and so its last bits. Guard
    mode does without, and has the norm only if the program computes it.
    """

    def __init__(self, program: Program, roles: Roles) -> None:
        self._program, self._roles = program, roles
        loss = roles.losses[0] if len(roles.losses) == 1 and roles.has_gradient else None
        is_plain = loss is not None and loss.block is program.body and not program.shape(loss.outputs[0])
        self.gradients = self._find_gradients() if is_plain else []
        self._rate_factors = list(self._find_rate_factors())
        self._scale = self._find_scale(loss) if loss else None
        self.inside = not set(self.gradients).issubset(program.body.results)
        self._norm, self._is_norm_unscaled = self._find_norm() if self.gradients else (None, False)
        self.scalars = [own for own in (*self._rate_factors, self._scale, self._norm) if isinstance(own, int)]

    def note(self, session: Session, probes: Probes, vector: Array, squares: float | None) -> None:
        def value(source: Source) -> float | None:
            return float(source.value) if isinstance(source, Constant) else probes.value_of(source, vector)

        step, factors = session.steps.current, list(map(value, self._rate_factors))
        known = [factor for factor in factors if factor is not None]
        rate = abs(math.prod(known)) if known and len(known) == len(factors) else None
        scale = None if self._scale is None else value(self._scale)
        norm = None if squares is None else norm_from_squares(squares)
        if norm is None and self._norm is not None and (norm := value(self._norm)) and self._is_norm_unscaled:
            norm *= scale or 1
        if norm is not None or rate is not None:
            session.step_log.note(step, gradient_norm=norm, learning_rate=rate)
        if scale is not None:
            session.step_log.scaled(step, scale)

    def _find_gradients(self) -> list[int]:
        """What leaves the backward pass, for the update or for the caller."""
        program, roles = self._program, self._roles
        updating = (op for op in program.ops if op in roles.used and roles.phases[op] == Phase.OPTIMIZER)
        leaving = {source for op in updating for source in op.inputs if isinstance(source, int)}
        found = [
            position
            for position in sorted(leaving.union(program.body.results))
            if program.holds_floats(position) and roles.is_gradient(program.makers[position])
        ]
        is_whole = all(program.makers[at].block is program.body and program.avals[at].dtype.kind != "c" for at in found)
        return found if is_whole else []

    def _find_norm(self) -> tuple[int | None, bool]:
        """The root that the program takes of the squares of all its gradients, and whether it unscales them first."""
        for op in self._program.ops:
            is_root = op.primitive == "sqrt" and op in self._roles.used and self._is_scalar(op.outputs[0])
            if is_root and (terms := self._terms_of(op.outputs[0])).issuperset(self.gradients):
                return op.outputs[0], self._scale in terms if isinstance(self._scale, int) else False
        return None, False

    def _terms_of(self, norm: int) -> set[int]:
        """The nodes behind it, back to the gradients. Empty if anything else goes into it, but for the loss scale."""
        found, pending, gradients = set[int](), [norm], set(self.gradients)
        while pending:
            found.add(position := pending.pop())
            if position in gradients:
                continue
            op = self._program.makers[position]
            if op.primitive == "div" and isinstance(divisor := op.inputs[1], int) and divisor == self._scale:
                found.add(divisor)
            elif op.primitive not in _IN_A_NORM or any(np.any(at.value) for at in op.inputs if not isinstance(at, int)):
                return set()
            pending += [at for at in op.inputs if isinstance(at, int) and at not in found]
        return found

    def _find_rate_factors(self) -> Iterator[Source]:
        """Optax applies the rate last, but perhaps in parts: a schedule, and then a sign."""
        live = self._roles.live
        op = next((op for op in reversed(self._program.ops) if op in live and _multiplies(op, _RATE_FRAMES)), None)
        while op is not None and op.primitive == "mul":
            is_rate = _multiplies(op, _RATE_FRAMES)
            if is_rate:
                if not self._is_scalar(op.inputs[0]):
                    return
                yield op.inputs[0]
            update = op.inputs[is_rate]
            op = self._program.makers[update] if isinstance(update, int) else None
            op = op if op and self._roles.phases[op] == Phase.OPTIMIZER else None

    def _find_scale(self, loss: Op) -> Source | None:
        op = self._program.makers[loss.inputs[0]] if isinstance(loss.inputs[0], int) else None
        if op is None or not _multiplies(op, _SCALE_FRAMES):
            return None
        scale = op.inputs[not _multiplies(op, _SCALE_FRAMES[:1])]  # Flax puts it first, and Keras second
        return scale if self._is_scalar(scale) else None

    def _is_scalar(self, source: Source) -> bool:
        if isinstance(source, Constant):
            return np.ndim(source.value) == 0 and not np.iscomplexobj(source.value)
        return not self._program.shape(source) and self._program.holds_floats(source)


def _multiplies(op: Op, within: tuple[tuple[str, str], ...]) -> bool:
    return op.primitive == "mul" and any(
        frame.code.co_qualname.startswith(name) and frame.file.path.endswith(path.replace("/", os.sep))
        for frame in op.where.callers
        for path, name in within
    )

"""What tracing does around a backward pass: it checks the loss, and notes whether the gradients are scaled."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from opscope.capture.moment import Scaling
from opscope.capture.session import Session
from opscope.capture.torch import exactness, private
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.ops import pseudo_op
from opscope.capture.torch.recorder import Recorder
from opscope.recording.vocabulary import Kind

_BACKWARD = pseudo_op("backward", Kind.READ)


@contextmanager
def traced_backward(
    session: Session, locator: Locator, recorder: Recorder, roots: Any, is_scaled: bool, is_logged: bool
) -> Iterator[None]:
    tensors = [root for root in roots if isinstance(root, Tensor)]
    is_outermost = private.current_node() is None
    with ExitStack() as undo:
        if not locator.kernels.isdisjoint(exactness.KERNELS_WITH_TWO_GRADIENTS):
            undo.enter_context(exactness.plain_gradients(session, tensors))
        if is_outermost:
            undo.callback(_stop_scaling, recorder)
            with session.bookkeeping("the loss"), private.unobserved():
                program = sys._getframe(2)  # beyond the frames of this context manager
                locator.backward_stack = locator.stack_at(program)
                if call := recorder.observe(_BACKWARD, tensors, program):
                    recorder.tracker.loss(call, is_scaled=is_scaled)
                    factor = private.constant_factor(tensors[0]) if tensors else None
                    if is_scaled:
                        recorder.tracker.scaled_step = session.steps.current
                    by_hand = Scaling.BY_HAND if factor is not None and factor > 1 else Scaling.NONE
                    recorder.tracker.clock.scaling = Scaling.SCALER if is_scaled else by_hand
                    loss = call.operands[0].elements if call.operands else None
                    if is_logged and loss is not None and loss.numel() == 1:
                        session.log_step(None if loss.is_complex() else loss.item() / ((is_scaled and factor) or 1))
        yield


def _stop_scaling(recorder: Recorder) -> None:
    recorder.tracker.clock.scaling = Scaling.NONE

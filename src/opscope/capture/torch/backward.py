"""What is done around a backward pass: the loss is checked, and the threads of the devices are told who called."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from opscope.capture.moment import Scaling
from opscope.capture.session import Session
from opscope.capture.torch import exactness, private
from opscope.capture.torch.locator import BY_DELEGATE, Locator
from opscope.capture.torch.ops import pseudo_op
from opscope.capture.torch.recorder import Recorder
from opscope.recording.vocabulary import Kind

BACKWARD = pseudo_op("backward", Kind.READ)


def traced_backward(
    session: Session, locator: Locator, recorder: Recorder, roots: Any, is_scaled: bool, is_logged: bool
) -> ExitStack:
    """The pass is to run within what this returns."""
    tensors = [root for root in roots if isinstance(root, Tensor)]
    with ExitStack() as undo:
        if private.mode_count() and not locator.kernels.isdisjoint(exactness.KERNELS_WITH_TWO_GRADIENTS):
            undo.enter_context(exactness.plain_gradients(session, tensors))
        if private.current_node() is None:
            undo.callback(_stop_scaling, recorder)
            with session.bookkeeping("the loss"), private.unobserved():
                if call := recorder.observe(BACKWARD, tensors, sys._getframe()):
                    recorder.tracker.loss(call, is_scaled=is_scaled)
                    factor = private.constant_factor(tensors[0]) if tensors else None
                    if is_scaled:
                        recorder.tracker.scaled_step = session.steps.current
                    by_hand = Scaling.BY_HAND if factor is not None and factor > 1 else Scaling.NONE
                    recorder.tracker.clock.scaling = Scaling.SCALER if is_scaled else by_hand
                    loss = call.operands[0].elements if call.operands else None
                    if is_logged and loss is not None and loss.numel() == 1:
                        session.log_step(None if loss.is_complex() else loss.item() / ((is_scaled and factor) or 1))
        return undo.pop_all()


def run_engine(
    session: Session, locator: Locator, run: Callable[..., Any], roots: Any, /, *args: Any, **kw: Any
) -> Any:
    """Each thread numbers its autograd nodes from zero, so those that a device's thread makes are marked."""
    delegation, is_recorded = locator.delegation, private.is_tapped()
    if private.current_node() is not None:
        if is_recorded and locator.thread.caller:  # it has just recomputed this graph, as a checkpoint does
            _mark_as_by_delegate(session, roots, ())
        return run(roots, *args, **kw)
    try:
        with delegation.lent(caller=sys._getframe(1)):
            gradients = run(roots, *args, **kw)
    except SystemExit:
        session.run_pending(trains=True)  # if that stopped a device's thread, it is this one's stop too
        raise
    if is_recorded and delegation.delegates and args[2:3] == (True,):  # which is create_graph
        _mark_as_by_delegate(session, gradients or (), [*roots, *args[0]])
    return gradients


def _mark_as_by_delegate(session: Session, ends: Iterable[Any], older_ends: Iterable[Any]) -> None:
    with session.bookkeeping("a backward pass"), private.unobserved():
        older = graph_behind(older_ends)
        accumulated = [node.variable.grad for node in older if hasattr(node, "variable")]
        for node in graph_behind([*ends, *accumulated]) - older:
            node.metadata[BY_DELEGATE] = True


def graph_behind(ends: Iterable[Any]) -> set[Any]:
    """The autograd nodes that a backward pass from these tensors would reach."""
    waiting, nodes = [node for end in ends if isinstance(end, Tensor) for node in private.nodes_of(end)], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _stop_scaling(recorder: Recorder) -> None:
    recorder.tracker.clock.scaling = Scaling.NONE

"""The ways by which a tensor's values leave TensorFlow."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from opscope.capture.arrays.buffers import on_buffer_read
from opscope.capture.stacks import Stack
from opscope.capture.tensorflow import ops, private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.eager import EagerOps
from opscope.capture.tensorflow.tensors import numbers_in
from opscope.recording.vocabulary import Kind

_METHODS = {"__float__": "float", "__int__": "int", "__bool__": "bool", "__format__": "print", "numpy_text": "print"}


class ReadOuts:
    def __init__(self, context: Context, eager: EagerOps) -> None:
        self._context, self._session, self._eager = context, context.session, eager

    def install(self, undo: ExitStack) -> None:
        private.hook(undo, private.READ_TENSOR, self._read)
        with self._context.feature(undo, "the saving of state") as hooks:
            private.hook(hooks, private.READ_VARIABLE, functools.partial(self._save, False))
            private.hook(hooks, private.SAVE_CHECKPOINT, functools.partial(self._save, True))

        def watch_buffers() -> None:
            with self._session.bookkeeping("what NumPy reads"):
                undo.enter_context(on_buffer_read(private.EagerTensor, self._was_read, self._context.postpone))

        # A healthy run never has that hook.
        self._context.tensors.on_first_suspect = watch_buffers

    def _read(self, read: Callable[[Any], Any], tensor: Any) -> Any:
        self._context.raise_postponed()
        value = read(tensor)
        if self._was_read(tensor):
            self._context.run_pending()
        return value

    def _save(self, is_checkpoint: bool, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A write that is still in the backlog may have to be undone first."""
        context = self._context
        context.catch_up()
        if context.harm.spoilt_state and not context.locator.thread.is_hidden:
            with self._session.bookkeeping("a checkpoint"):
                if is_checkpoint or context.locator.here().last_index(*private.KERAS_SAVING_FRAME) is not None:
                    context.harm.saving()
            context.catch_up()
        return save(*args, **kwargs)

    def _was_read(self, tensor: Any) -> bool:
        context, session, known = self._context, self._session, self._context.tensors.find(tensor)
        if known is None or context.locator.thread.is_hidden or not session.is_in_window:
            return False
        if known.taint is None:
            if session.is_sampled and known.seq is not None:
                with session.bookkeeping("a read-out"):
                    stack = context.locator.here()
                    self._eager.mark(ops.traits_of(_method(stack), Kind.READ), (known.seq,), stack)
            return False
        with session.bookkeeping("a read-out"):
            stack, array = context.locator.here(), numbers_in(tensor)
            is_internal = any(frame.file.path.endswith(private.READS_FOR_ITSELF) for frame in stack.frames[-3:])
            if array is not None and is_internal:
                for flow in [flow for flow in known.taint.flows if not flow.source.is_deliberate][:1]:
                    context.follower.returns.left(flow, array, session.steps.current)
            elif array is not None:
                traits = ops.traits_of(_method(stack), Kind.READ)
                event = self._eager.mark(traits, () if known.seq is None else (known.seq,), stack)
                context.harm.read_out(known.taint, array, stack, event, traits.type.op)
        return True


def _method(stack: Stack) -> str:
    return _METHODS.get(stack.frames[-1].code.co_name, "numpy")

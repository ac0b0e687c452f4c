"""Hooks on the schedules of `torch.distributed.pipelining`, which run a whole step in one call."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import wrapt

from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.torch import private
from opscope.capture.torch.locator import Locator
from opscope.capture.torch.taps import Tap


class Pipelines:
    def __init__(self, session: Session, locator: Locator, tap: Tap) -> None:
        self._session, self._thread, self._tap = session, locator.thread, tap

    def install(self, undo: ExitStack) -> None:
        def imported(schedules: ModuleType) -> None:
            if self._session.is_open:
                with self._session.bookkeeping("a pipeline's schedule"):
                    patch(undo, schedules.PipelineScheduleSingle, "step", self._step)
                    patch(undo, schedules.PipelineScheduleMulti, "step", self._step)
                    with self._session.feature("torch", "a pipeline's first step", hides_harm=True):
                        for owner, name in private.pipeline_rehearsals(schedules):
                            patch(undo, owner, name, self._rehearse)

        wrapt.register_post_import_hook(imported, "torch.distributed.pipelining.schedules")

    def _step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its micro-batches are one step, as their forward and backward passes interleave differently on each rank."""
        steps = self._session.steps
        with self._session.bookkeeping("a pipeline's step"):
            steps.training_call_began(self._session.stacks.here())
        was_held, steps.held = steps.held, True
        try:
            return step(*args, **kwargs)
        finally:
            steps.held = was_held

    def _rehearse(self, rehearse: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """To learn their shapes, it runs the stages and the loss on uninitialised memory, and discards the results."""
        was_hidden, self._thread.is_hidden = self._thread.is_hidden, True
        try:
            with self._tap.aside():
                return rehearse(*args, **kwargs)
        finally:
            self._thread.is_hidden = was_hidden

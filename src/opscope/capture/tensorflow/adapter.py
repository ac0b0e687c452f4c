"""Attaches to TensorFlow: installs the hooks, and gives each thread the op callback."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import tensorflow as tf

from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.stop import Rollback
from opscope.capture.tensorflow import exports, private
from opscope.capture.tensorflow.autograph import Untranslator
from opscope.capture.tensorflow.eager import EagerOps
from opscope.capture.tensorflow.functions import Functions
from opscope.capture.tensorflow.kit import Kit
from opscope.capture.tensorflow.read_outs import ReadOuts
from opscope.capture.tensorflow.replicas import Replicas
from opscope.capture.tensorflow.saved_models import SavedModels
from opscope.capture.tensorflow.sessions import SessionRuns
from opscope.capture.tensorflow.training import TrainingHooks
from opscope.capture.tensorflow.writes import Writes


class TensorFlowAdapter:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        kit = self._kit = Kit(session)
        writes = Writes(kit)
        eager = self._eager = EagerOps(kit, writes)
        self._session_runs = SessionRuns(kit)
        self._session, self._functions = session, Functions(kit, eager)
        session.sources.framework_folders.append(os.path.join(os.path.dirname(tf.__file__), ""))
        session.stacks.untranslate = Untranslator(session.stacks)
        session.facts["versions"]["tensorflow"] = tf.__version__
        TrainingHooks(kit, eager).install(undo)
        exports.install(undo)
        self._functions.install(undo)
        ReadOuts(kit, eager).install(undo)
        self._session_runs.install(undo)
        writes.install(undo)
        Replicas(kit).install(undo)
        SavedModels(kit).install(undo)
        patch(undo, *private.CONVERT_TO_TENSOR, eager.converted)
        patch(undo, *private.COPY_TENSOR, eager.copied)
        patch(undo, *private.RAISE_OP_ERROR, eager.op_failed)
        patch(undo, threading.Thread, "_bootstrap_inner", self._run_thread)
        undo.enter_context(private.op_callback(eager.callback))
        kit.locator.thread.is_ours = True

    def step_began(self) -> None:
        self._kit.backlog.settle()
        self._kit.journal.step_began()

    def step_marked(self) -> None:
        self._kit.model_ran()

    def unobserved(self) -> AbstractContextManager[None]:
        return self._kit.hidden()

    def roll_back(self) -> Rollback:
        kit = self._kit
        kit.backlog.settle()
        with private.eager_mode():
            return kit.journal.roll_back(kit.tensors.variables() + self._session_runs.records.variables())

    def finish(self, failure: BaseException | None) -> None:
        self._kit.backlog.settle()
        if self._kit.locator.has_places and not self._session.steps.has_begun:
            self._session.uses("tensorflow")
        if self._session.facts["framework"] == "tensorflow":
            self._session.facts["settings"] = private.settings()
        with self._kit.hidden():
            self._functions.program_ended()
            self._eager.program_ended()
            self._kit.follower.harm.program_ended(failure)

    def _run_thread(self, run: Callable[[Any], None], thread: threading.Thread) -> None:
        self._kit.locator.thread.is_ours = True
        with private.op_callback(self._eager.callback):
            run(thread)

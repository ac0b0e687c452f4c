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
from opscope.capture.tensorflow.checking import CheckingHooks
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.eager import EagerOps
from opscope.capture.tensorflow.functions import Functions
from opscope.capture.tensorflow.read_outs import ReadOuts
from opscope.capture.tensorflow.replicas import Replicas
from opscope.capture.tensorflow.saved_fits import SavedFits
from opscope.capture.tensorflow.saved_models import SavedModels
from opscope.capture.tensorflow.training import TrainingHooks
from opscope.capture.tensorflow.v1.sessions import SessionRuns
from opscope.capture.tensorflow.writes import Writes


class TensorFlowAdapter:
    def __init__(self, session: Session, undo: ExitStack) -> None:
        private.require(*private.ESSENTIALS)
        context = self._context = Context(session)
        writes = Writes(context)
        eager = self._eager = EagerOps(context, writes)
        self._session_runs = SessionRuns(context)
        self._session, self._functions = session, Functions(context, eager)
        session.sources.framework_folders.append(os.path.join(os.path.dirname(tf.__file__), ""))
        session.stacks.untranslate = Untranslator(session.stacks)
        session.facts["versions"]["tensorflow"] = tf.__version__
        self._training = TrainingHooks(context, eager)
        self._training.install(undo)
        self._checking = CheckingHooks(context)
        if session.options.checks:
            self._checking.install(undo)
        self._functions.install(undo)
        SavedFits(context).install(undo)
        ReadOuts(context, eager).install(undo)
        self._session_runs.install(undo)
        private.hook(undo, private.CONVERT_TO_TENSOR, eager.converted)
        private.hook(undo, private.COPY_TENSOR, eager.copied)
        with context.feature(undo, "the values that a stop puts back") as hooks:
            writes.install(hooks)
        with context.feature(undo, "the replicas of a strategy") as hooks:
            Replicas(context).install(hooks)
        with context.feature(undo, "the lines of a loaded model") as hooks:
            SavedModels(context).install(hooks)
        with context.feature(undo, "graphs that the program exports without opscope's part") as hooks:
            exports.install(hooks)
        with context.feature(undo, "an op that refuses a value") as hooks:
            private.hook(hooks, private.RAISE_OP_ERROR, eager.op_failed)
        patch(undo, threading.Thread, "_bootstrap_inner", self._run_thread)
        undo.enter_context(private.op_callback(eager.callback))
        context.locator.thread.is_ours = True

    def step_began(self) -> None:
        self._context.backlog.settle()
        self._context.step_ended()
        if self._session.is_sampled:
            self._checking.write_weights()
        if not self._context.journal.is_idle:
            self._context.journal.step_began(keeps_damage=bool(self._context.harm.spoilt_state))

    def step_marked(self) -> None:
        self._context.model_ran()

    def unobserved(self) -> AbstractContextManager[None]:
        return self._context.hidden()

    def roll_back(self) -> Rollback:
        context = self._context
        context.backlog.settle()
        with private.eager_mode():
            return context.journal.roll_back(context.tensors.variables() + self._session_runs.records.variables())

    def finish(self, failure: BaseException | None) -> None:
        self._context.backlog.settle()
        self._checking.write_weights(is_final=True)
        if self._context.locator.has_places and not self._session.steps.has_begun:
            self._session.uses("tensorflow")
        if self._session.facts["framework"] == "tensorflow":
            with self._session.feature("tensorflow", "the settings", hides_harm=False):
                self._session.facts["settings"] = private.settings()
            self._training.program_ended()
        with self._context.hidden():
            self._functions.program_ended()
            self._eager.program_ended()
            self._context.harm.program_ended(failure)

    def _run_thread(self, run: Callable[[Any], None], thread: threading.Thread) -> None:
        self._context.locator.thread.is_ours = True
        with private.op_callback(self._eager.callback):
            run(thread)

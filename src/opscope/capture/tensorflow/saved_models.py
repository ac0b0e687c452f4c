"""Gives the ops of a loaded SavedModel the lines that first made them, where the model carries those."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.locator import Note
from opscope.formats.debug_info import saved_model_traces
from opscope.recording.errors import OpscopeError
from opscope.recording.vocabulary import GapId


class _Loading(threading.local):
    folder: str | None = None


class SavedModels:
    def __init__(self, context: Context) -> None:
        self._context, self._loading = context, _Loading()

    def install(self, undo: ExitStack) -> None:
        private.hook(undo, private.LOAD_MODEL, self._load_model)
        private.hook(undo, private.LOAD_FUNCTIONS, self._load_functions)

    def _load_model(
        self, load: Callable[..., Any], loader: Any, objects: Any, model: Any, folder: Any, /, *args: Any
    ) -> None:
        self._loading.folder = folder
        try:
            load(loader, objects, model, folder, *args)
        finally:
            self._loading.folder = None

    def _load_functions(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session, functions = self._context.session, load(*args, **kwargs)
        with session.bookkeeping("a loaded model"):
            try:
                traces = saved_model_traces(self._loading.folder) if self._loading.folder else {}
            except OpscopeError as error:
                traces = {}
                session.gap(GapId.NO_DEBUG_INFO, str(error), hides_harm=False, warns=True)
            for name, function in functions.items():
                notes = self._context.locator.notes_of(function.graph)
                notes.is_new = notes.is_loaded = True
                for op in function.graph.get_operations():
                    if frames := traces.get((name, op.name)):
                        stack = session.stacks.of_lines(frame[:3] for frame in frames)
                        notes.by_op[op.name] = Note(op.name, op.type, stack, stack)
        return functions

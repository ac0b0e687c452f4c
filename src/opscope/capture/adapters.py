"""Loads a framework's adapter once the program has imported that framework."""

import functools
import importlib
from contextlib import ExitStack
from types import ModuleType

from opscope.capture.patches import after_import
from opscope.capture.recursion import stretch_limit
from opscope.capture.session import Adapter, Session

_ADAPTERS = {"torch": "TorchAdapter", "jax": "JaxAdapter", "tensorflow": "TensorFlowAdapter"}


def attach_on_import(session: Session, undo: ExitStack) -> None:
    after_import(undo, "numpy", functools.partial(_watch_host_data, session))
    for framework in _ADAPTERS:
        after_import(undo, framework, functools.partial(_attach, session, framework))


def _watch_host_data(session: Session, _numpy: ModuleType) -> None:
    if session.is_open:
        with session.bookkeeping("NumPy's errors"):
            from opscope.capture.host_data.precursors import Precursors

            session.scenes.precursors = Precursors(session.hooks, lambda: session.steps.current)


def _attach(session: Session, framework: str, _module: ModuleType) -> None:
    if session.is_open:
        session.attach(framework, functools.partial(_make_adapter, framework))


def _make_adapter(framework: str, session: Session, undo: ExitStack) -> Adapter:
    stretch_limit(undo)
    if framework == "torch" and session.options.guards:  # the others guard with the adapter that traces
        from opscope.capture.torch.guard.adapter import TorchGuard

        return TorchGuard(session, undo)
    module = importlib.import_module(f"opscope.capture.{framework}.adapter")
    adapter: Adapter = getattr(module, _ADAPTERS[framework])(session, undo)
    return adapter

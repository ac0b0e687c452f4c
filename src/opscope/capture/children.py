"""Notices that a child process runs a model. It is not recorded there, so the run can no longer be called healthy."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from opscope.capture.patches import Function, patch

MARK = ".child-ran-a-model"
# Public functions that a model's training goes through, or its use. Preparing data needs none of them.
_SIGNS = {
    "torch": ("autograd.backward", "autograd.grad"),
    "jax": ("grad", "value_and_grad", "vjp"),
    "tensorflow": ("GradientTape.gradient",),
}
FRAMEWORKS = tuple(_SIGNS)
_watched: set[Path] = set()


def watch_for_models(part: Path, is_recorded: Callable[[], bool]) -> None:
    """In a child of the process that writes `part`. The child may yet turn out to be a rank, and record itself."""
    if part in _watched:  # since it was forked
        return
    _watched.add(part)
    undo = ExitStack()

    def ran() -> None:
        data = sys.modules.get("torch.utils.data")
        if not (is_recorded() or (data and data.get_worker_info())):  # what a loader's worker makes is input
            with suppress(OSError):
                (part / MARK).touch()
        undo.close()

    def called(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        ran()
        return function(*args, **kwargs)

    def module_called(module: Any, _arguments: Any) -> None:
        if next(module.parameters(), None) is not None:  # else it is a transform
            ran()

    def imported(signs: tuple[str, ...], framework: ModuleType) -> None:
        for path, _, name in (sign.rpartition(".") for sign in signs):
            patch(undo, operator.attrgetter(path)(framework) if path else framework, name, called)
        if framework.__name__ == "torch":
            undo.callback(framework.nn.modules.module.register_module_forward_pre_hook(module_called).remove)

    for framework, signs in _SIGNS.items():
        wrapt.register_post_import_hook(functools.partial(imported, signs), framework)

"""The points of a step at which it is kept for a retry, or put back in one."""

import sys
import zlib
from contextlib import ExitStack
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from opscope.capture.sources import OWN_FOLDER
from opscope.capture.stacks import Stack
from opscope.capture.torch import private

_CALLERS = 4


class Passes:
    """It does nothing, for a run that keeps no step."""

    def install(self, undo: ExitStack) -> None:
        pass

    def module_made(self) -> None:
        pass

    def fetching(self) -> None:
        """A loader is about to make a batch."""

    def fetched(self, iterator: Any, batch: Any, index: Any) -> tuple[Any, Any]:
        """Returns the batch that the program gets, and its indices."""
        return batch, index

    def model_called(self, stack: Stack, module: Module | None, args: Any, kwargs: Any, *, may_train: bool) -> None:
        pass

    def scaling(self, scaler: Any) -> None:
        """The loss is about to be scaled."""

    def backward_began(self, stack: Stack) -> None:
        pass

    def updated(self, optimizer: Optimizer) -> None:
        pass

    def scale_updated(self) -> None:
        """The scaler has had its update made, or has skipped it."""


def stream_of(iterator: Any) -> str:
    """Tells the training loader from the others, in any epoch and any run."""
    dataset, callers, frame = private.dataset_of(iterator), list[str](), sys._getframe().f_back
    while frame and len(callers) < _CALLERS:
        if not frame.f_code.co_filename.startswith(OWN_FOLDER):
            callers.append(frame.f_code.co_name)
        frame = None if callers[-1:] == ["<module>"] else frame.f_back
    size = len(dataset) if hasattr(type(dataset), "__len__") and private.has_indices(iterator) else None
    return f"{type(dataset).__name__} {size} {zlib.crc32(' '.join(callers).encode())}"

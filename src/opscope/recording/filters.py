"""Named tests on a tensor, for `lt -f` and for breakpoints. They live in this process, never in a recording."""

import os
import runpy
from collections.abc import Callable
from typing import Any

from opscope.recording.errors import OpscopeError
from opscope.recording.phrases import suggestion
from opscope.recording.records import TensorInfo

TensorFilter = Callable[[TensorInfo, Any], object]

HAS_INF_OR_NAN = "has_inf_or_nan"

_filters: dict[str, TensorFilter] = {HAS_INF_OR_NAN: lambda info, value: info.finite is False}


def add_tensor_filter(name: str, fn: TensorFilter) -> None:
    """Register `fn(info, value)` under `name`, for `--break`, `lt -f` and `Recording.tensors`.

    `value` is a NumPy array, or None where it was not kept. The tensor passes if the result is true.
    """
    if not isinstance(name, str) or not name or name == "fault" or name.startswith("step="):
        raise OpscopeError(f"{name!r} cannot be the name of a filter")
    if name == HAS_INF_OR_NAN:
        raise OpscopeError(f"the filter {name} is built in; choose another name")
    if not callable(fn):
        raise OpscopeError(f"the filter {name} must be a function of (info, value), not {type(fn).__name__}")
    _filters[name] = fn


def tensor_filter(name: str) -> TensorFilter:
    if name not in _filters:
        hint = suggestion(name, _filters, f"there are: {', '.join(_filters)}")
        raise OpscopeError(f"no filter is named {name!r}; {hint}")
    return _filters[name]


def filter_names() -> list[str]:
    return list(_filters)


def load_filters(path: str | os.PathLike[str]) -> None:
    """Run a Python file that the user named, for its calls of `add_tensor_filter`."""
    if not os.path.isfile(path):
        raise OpscopeError(f"the file of filters {os.fspath(path)} does not exist")
    try:
        runpy.run_path(os.fspath(path), run_name="opscope_filters")
    except Exception as error:
        raise OpscopeError(f"the filters in {os.fspath(path)} failed: {type(error).__name__}: {error}") from error

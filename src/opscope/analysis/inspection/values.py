"""Slices and statistics of kept values, and expressions over them."""

import math
import re
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opscope.analysis.inspection.events import load_values, watch_for
from opscope.analysis.inspection.index import Process
from opscope.analysis.inspection.lookup import runs_in_step
from opscope.analysis.inspection.results import Bin, Evaluation, Event, Statistics, TensorDetail, Values
from opscope.recording.errors import OpscopeError

Ranges = Sequence[tuple[float, float]]

_BINS = 10
_FIRST_NON_FINITE = 8
_BACKTICKS = re.compile(r"`([^`]*)`")


def tensor_detail(process: Process, event: Event, slicing: str | None, ranges: Ranges) -> TensorDetail:
    if event.slot is None:
        raise OpscopeError(f"{event.name} gave no tensor; ni tells about the op")
    array = load_values(process, [event]).get(event.seq)
    if slicing is not None and (array is not None or min(event.shape or [-(event.shape is None)]) >= 0):
        # Where there are no values, an array that takes no memory still shows whether the slice fits.
        part = _sliced(np.broadcast_to(0, event.shape or ()) if array is None else array, slicing)
        array = None if array is None else part
    runs = runs_in_step(process, event)
    return TensorDetail(
        **event_fields(event),
        number=runs.index(event.seq) if event.seq in runs else 0,
        runs=len(runs),
        slice=slicing,
        values=None if array is None else describe(array, ranges),
        watch=watch_for(process, event.name),
    )


def event_fields(event: Event) -> dict[str, Any]:
    return {name: getattr(event, name) for name in Event.__dataclass_fields__}


def describe(array: NDArray[Any], ranges: Ranges = ()) -> Values:
    if array.dtype.kind == "O":  # strings
        return Values(array, Statistics(array.size, 0, 0, 0, 0, 0, 0, None, None, None, None, []), [], [], None, None)
    real = np.abs(array) if array.dtype.kind == "c" else array
    inside = None
    if ranges:
        with np.errstate(over="ignore"):
            inside = np.asarray(np.logical_or.reduce([(real >= low) & (real <= high) for low, high in ranges]))
    first = np.flatnonzero(~np.isfinite(array))[:_FIRST_NON_FINITE]
    positions = [[int(at) for at in np.unravel_index(flat, array.shape)] for flat in first]
    count = None if inside is None else int(inside.sum())
    return Values(array, _statistics(real.ravel()), positions, list(ranges), inside, count)


def evaluate(expression: str, fetch: Callable[[str], tuple[Event, NDArray[Any]]]) -> Evaluation:
    """Run the user's own expression. A tensor enters it as a variable, so no text of the recording becomes code."""
    variables: dict[str, Any] = {"np": np}
    tensors: list[Event] = []

    def bind(match: re.Match[str]) -> str:
        event, variables[f"_tensor{len(tensors)}"] = fetch(match[1].strip())
        tensors.append(event)
        return f"(_tensor{len(tensors) - 1})"

    if expression.count("`") % 2:
        raise OpscopeError("a backtick is not closed; write a tensor as `name:0`")
    code = _BACKTICKS.sub(bind, expression).strip()
    try:
        with np.errstate(all="ignore"):
            result = eval(compile(code, "<ev>", "eval"), variables)
    except (Exception, SystemExit) as error:
        hint = "; tensors go in backticks" if isinstance(error, NameError | SyntaxError) and not tensors else ""
        raise OpscopeError(f"the expression failed: {type(error).__name__}: {error}{hint}") from None
    array = np.asarray(result) if isinstance(result, np.ndarray | np.generic | int | float | complex) else None
    is_numeric = array is not None and array.dtype.kind in "biufc"
    return Evaluation(expression, result, describe(np.asarray(array)) if is_numeric else None, tensors)


def _sliced(array: NDArray[Any], slicing: str) -> NDArray[Any]:
    try:
        key = tuple(map(_axis, slicing.strip().removeprefix("[").removesuffix("]").strip().rstrip(",").split(",")))
    except (ValueError, TypeError):
        raise OpscopeError(f"{slicing} is not a slice; write one such as [0, 2:5, -1] or [..., ::2]") from None
    try:
        return np.asarray(array[key], array.dtype)
    except (IndexError, ValueError, OverflowError) as error:
        raise OpscopeError(f"the slice {slicing} does not fit the shape {list(array.shape)}: {error}") from None


def _axis(text: str) -> int | slice | EllipsisType:
    if text.strip() == "...":
        return ...
    return slice(*(int(end) if end.strip() else None for end in text.split(":"))) if ":" in text else int(text)


def _statistics(flat: NDArray[Any]) -> Statistics:
    finite = flat[np.isfinite(flat)]
    groups = (np.isnan(flat), np.isneginf(flat), finite < 0, finite == 0, finite > 0, np.isposinf(flat))
    nan, neg_inf, negative, zero, positive, pos_inf = (int(np.count_nonzero(group)) for group in groups)
    counts = flat.size, nan, neg_inf, negative, zero, positive, pos_inf
    if not finite.size:
        return Statistics(*counts, None, None, None, None, [])
    low, high = finite.min().item(), finite.max().item()
    # Scaled by a power of two, which is exact, so that values near the largest float cannot overflow a sum.
    scale = 2.0 ** (math.frexp(max(abs(low), abs(high)))[1] - 1)
    scaled = finite.astype(np.float64)
    scaled /= scale
    mean, std = float(scaled.mean()) * scale, float(scaled.std()) * scale
    is_discrete = flat.dtype.kind != "f" and high - low < _BINS
    if is_discrete or low == high:
        levels, amounts = np.unique(finite, return_counts=True)
        bins = [Bin(level, level, count) for level, count in zip(levels.tolist(), amounts.tolist(), strict=True)]
    else:
        amounts, edges = np.histogram(scaled, np.unique(np.linspace(low / scale, high / scale, _BINS + 1)))
        ends = (edges * scale).tolist()
        bins = [Bin(ends[at], ends[at + 1], count) for at, count in enumerate(amounts.tolist())]
    return Statistics(*counts, low, high, mean, std, bins)

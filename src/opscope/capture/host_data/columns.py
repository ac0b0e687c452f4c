"""Notes the columns of data frames that hold non-finite values, and finds the one that a batch took its own from."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, suppress
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opscope.capture.host_data.lines import Lines, lines_at
from opscope.capture.patches import substitute

_MOST_COLUMNS = 64
_MOST_VALUES = 2**18  # of each column, to recognise it by
_MOST_LOOKS = {"__setitem__": 256}  # from one line, which may be in a loop over columns or over examples
_MOST_LOOKS_AT_A_CONVERSION = 4
_FEWEST_ALIKE = 3


class Column(NamedTuple):
    name: str
    nan: int
    inf: int
    values: NDArray[np.float32]  # finite ones
    is_whole: bool
    lines: Lines
    step: int
    is_assigned: bool


class Columns:
    def __init__(self, step: Callable[[], int]) -> None:
        self._step = step
        self._assigned: dict[str, Column] = {}
        self._converted: dict[str, Column] = {}
        self._looks: Counter[Hashable] = Counter()

    def install(self, undo: ExitStack, pandas: ModuleType) -> None:
        substitute(undo, pandas.DataFrame, "__setitem__", self._around_assignment)
        for owner in (pandas.DataFrame, pandas.Series):
            for name in ("to_numpy", "values", "__array__"):
                substitute(undo, owner, name, self._around_conversion)

    def behind(self, arrays: Iterable[NDArray[Any]]) -> Iterator[tuple[Column, bool]]:
        """The columns that these got non-finite values from, and whether their finite values bear that out."""
        known = list((self._converted or self._assigned).values())
        for array in arrays:
            table = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
            for values in table.T[~np.isfinite(table).all(0)][:_MOST_COLUMNS]:
                has_inf, finite = np.isinf(values).any(), np.unique(values[np.isfinite(values)]).astype(np.float32)
                able = [own for own in known if (own.inf if has_inf else own.nan or (own.inf and not len(finite)))]
                alike = [own for own in able if len(finite) >= _FEWEST_ALIKE and _holds(own, finite)]
                if len(found := alike or able) == 1:
                    assigned = self._assigned.get(found[0].name)
                    is_its_doing = assigned and (assigned.inf if found[0].inf else assigned.nan)
                    yield assigned if assigned and is_its_doing else found[0], bool(alike)

    def _around_assignment(self, assign: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(frame: Any, key: Any, value: Any) -> None:
            caller = sys._getframe(1)
            names = [name for name in (key if isinstance(key, list) else [key]) if isinstance(name, str)]
            if not (names and self._is_worth_a_look(caller, "__setitem__", callers=("assign",))):
                return assign(frame, key, value)  # type: ignore[no-any-return]
            before = {name: self._column(frame, name, caller, is_assigned=True) for name in names}
            assign(frame, key, value)
            for name, old in before.items():
                if (new := self._column(frame, name, caller, is_assigned=True)) is None:
                    self._assigned.pop(name, None)
                elif old is None or (new.inf and not old.inf):  # else the line only carried them
                    _remember(self._assigned, new)

        return wrapper

    def _around_conversion(self, convert: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(table: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_worth_a_look(caller := sys._getframe(1), convert.__name__):
                frame = table if table.ndim == 2 else {table.name: table} if isinstance(table.name, str) else {}
                for name in list(frame)[: 64 * _MOST_COLUMNS]:
                    if column := self._column(frame, name, caller, is_assigned=False):
                        _remember(self._converted, column)
            return convert(table, *args, **kwargs)

        return wrapper

    def _is_worth_a_look(self, caller: FrameType, method: str, callers: tuple[str, ...] = ()) -> bool:
        if str(caller.f_globals.get("__name__")).startswith(("pandas.", __name__)):
            if caller.f_code.co_name not in callers or caller.f_back is None:
                return False
            caller = caller.f_back
        self._looks[key := (caller.f_code, caller.f_lasti)] += 1
        return self._looks[key] <= _MOST_LOOKS.get(method, _MOST_LOOKS_AT_A_CONVERSION)

    def _column(self, frame: Any, name: Any, caller: FrameType, *, is_assigned: bool) -> Column | None:
        """None unless it holds floats, of which some are not finite."""
        with suppress(KeyError, AttributeError, TypeError, ValueError), np.errstate(all="ignore"):
            if (series := frame[name]).dtype.kind == "f":
                values = series.to_numpy(np.float64, na_value=np.nan)
                if not (is_finite := np.isfinite(values)).all():
                    nan, finite = int(np.isnan(values).sum()), values[is_finite]
                    kept = finite[:_MOST_VALUES].astype(np.float32), len(finite) <= _MOST_VALUES
                    counts = nan, len(values) - len(finite) - nan
                    return Column(str(name), *counts, *kept, lines_at(caller), self._step(), is_assigned)
        return None


def _holds(column: Column, values: NDArray[np.float32]) -> bool:
    return column.is_whole and bool(np.isin(values, column.values).all())


def _remember(columns: dict[str, Column], column: Column) -> None:
    columns.pop(column.name, None)
    columns[column.name] = column
    if len(columns) > _MOST_COLUMNS:
        del columns[next(iter(columns))]

"""Knows the batch and the state by name, for the scene of a birth in TensorFlow or JAX."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from opscope.capture.arrays import values
from opscope.capture.arrays.events import Events
from opscope.capture.arrays.values import Array
from opscope.capture.scene import Examples, Member, Named, Scene
from opscope.capture.session import Session
from opscope.capture.trainers import fitted_data

_COMPARED = 16  # numbers of each example, to find those that it may be
_MOST_ALIKE = 64


class Feed(NamedTuple):
    seq: int | None
    name: str
    array: Array | None


class Survey:
    """The adapter sets each function while it holds what that needs. Only a birth calls them."""

    def __init__(self, session: Session, events: Events) -> None:
        self.feeds: Callable[[], Iterable[Feed]] = tuple
        self.states: Callable[[], Iterable[Named]] = tuple
        self.clock: Callable[[], dict[str, int]] = dict
        self.fitted: Callable[[], list[Any]] = functools.partial(fitted_data, session.thread.ident)
        self._session, self._events = session, events
        session.scenes.surveyors.append(self._survey)

    def _survey(self, scene: Scene) -> None:
        fed = [(seq, name, own) for seq, name, own in self.feeds() if seq is not None and own is not None and own.ndim]
        arrays = [values.in_own_memory(array) for *_, array in fed]
        found = functools.cache(functools.partial(_examples_in, self.fitted(), arrays))
        for (seq, name, _), array in zip(fed, arrays, strict=True):
            read, examples = functools.partial(values.raw_bytes, array), functools.partial(_along, array, found)
            step = self._session.steps.current
            scene.members.append(Member(name, seq, step, array.shape, array.nbytes, read, None, examples))
        scene.states += self.states()
        scene.in_loops |= self._events.in_loops
        scene.clock |= self.clock()


class InCall:
    """Within it the survey knows of one compiled call. Not a generator, since each call of a function enters one."""

    def __init__(
        self, survey: Survey, feeds: Callable[[], Iterable[Feed]] | None, states: Callable[[], Iterable[Named]]
    ) -> None:
        self._survey, self._feeds, self._states, self._before = survey, feeds, states, (survey.feeds, survey.states)

    def __enter__(self) -> None:
        feeds, states = self._before
        self._survey.feeds = self._feeds or feeds
        self._survey.states = lambda: {own.seq: own for own in (*states(), *self._states())}.values()

    def __exit__(self, *_: object) -> None:
        self._survey.feeds, self._survey.states = self._before


def _along(array: Array, find: Callable[[], Examples | None]) -> Examples | None:
    return found if (found := find()) and len(found.indices) == len(array) else None


def _examples_in(data: list[Any], batch: list[Array]) -> Examples | None:
    """Keras shuffles within `tf.data`, so the examples are found by their values in the arrays that `fit` was given."""
    sources = [np.asarray(own) for own in _leaves(data) if hasattr(own, "__array__") and hasattr(own, "shape")]
    fitting: list[set[int]] | None = None
    for array in (own for own in batch if len(own) == len(batch[0]) and own.size):
        for source in (own for own in sources if own.ndim and own.size == len(own) * array[0].size):
            if source.dtype.kind in "biuf" and all(found := _rows_alike(array, source)):
                fitting = found if fitting is None else list(map(set.intersection, fitting, found))
    return fitting and Examples([min(own) if len(own) == 1 else None for own in fitting], axis=0)  # type: ignore[return-value]


def _rows_alike(array: Array, source: Array) -> list[set[int]]:
    rows, table = array.reshape(len(array), -1), source.reshape(len(source), -1)
    columns = np.linspace(0, rows.shape[1] - 1, min(_COMPARED, rows.shape[1])).astype(int)
    weights = np.random.default_rng(0).uniform(1, 2, len(columns))
    with np.errstate(all="ignore"):
        keys, wanted = (
            (np.nan_to_num(own[:, columns].astype(array.dtype).astype(float), nan=3, posinf=5, neginf=7) * weights).sum(
                1
            )
            for own in (table, rows)
        )
        return [
            {int(at) for at in alike if len(alike) > _MOST_ALIKE or _are_equal(table[at].astype(array.dtype), row)}
            for row, alike in zip(rows, (np.flatnonzero(keys == key) for key in wanted), strict=True)
        ]


def _are_equal(first: Array, second: Array) -> bool:
    return bool(np.array_equal(values.as_real(first), values.as_real(second), equal_nan=True))


def _leaves(value: Any) -> list[Any]:
    members = value.values() if isinstance(value, dict) else value
    return [leaf for own in members for leaf in _leaves(own)] if isinstance(value, dict | list | tuple) else [value]

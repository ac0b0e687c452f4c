"""The donated arguments that JAX would have taken. A recorded call donates none, so they are deleted after it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from opscope.capture.jax import private


class Donation:
    """One for each function that donates. Its shapes are fixed, so the answer changes only with the shardings."""

    def __init__(self, params: private.Params) -> None:
        used = private.used_arguments(params["jaxpr"])
        self._is_donated = [all(pair) for pair in zip(used, params["donated_invars"], strict=False)]
        self._latest: tuple[list[Any], list[int]] | None = None

    def taken(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Those that it is sure to have taken: a result of the same kind could reuse each."""
        values, latest = [*arguments, *results], self._latest
        shardings = [value.sharding if type(value) is private.ArrayImpl else None for value in values]
        if len(set(map(id, values))) < len(values):
            return [arguments[at] for at in self._positions(arguments, results)]
        if latest is None or latest[0] != shardings:
            latest = self._latest = shardings, self._positions(arguments, results)
        return [arguments[at] for at in latest[1]]

    def _positions(self, arguments: Sequence[Any], results: Sequence[Any]) -> list[int]:
        takers = Counter(_kind(result) for result in results if type(result) is private.ArrayImpl)
        spared = {id(value) for value, is_given in zip(arguments, self._is_donated, strict=True) if not is_given}
        spared.update(map(id, results))
        positions = []
        for at, value in itertools.compress(enumerate(arguments), self._is_donated):
            if type(value) is private.ArrayImpl and id(value) not in spared and takers[_kind(value)]:
                takers[_kind(value)] -= 1
                spared.add(id(value))
                positions.append(at)
        return positions


def _kind(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.sharding

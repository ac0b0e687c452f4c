"""Finds the small variables that are alike, which one op can sum or copy together.

In a small step the cost is in the number of ops and of results, and hardly in their size.
"""

import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

from opscope.capture.arrays.values import SMALL_ENOUGH_TO_BUNDLE, is_float
from opscope.capture.tensorflow import private
from opscope.capture.tensorflow.plan import Op, Variable

T = TypeVar("T")


def bundles_of(items: Iterable[tuple[T, Variable, Op]]) -> list[tuple[T, ...]]:
    """Each item comes with its variable and an op that writes it. One that has no like is left out."""
    alike: dict[Hashable, list[T]] = {}
    for item, variable, writer in items:
        size = math.prod(filter(None, variable.shape or ()))
        if variable.has_fixed_shape and size <= SMALL_ENOUGH_TO_BUNDLE and is_float(private.dtype_name(variable.dtype)):
            alike.setdefault((variable.dtype, variable.shape, writer.node.device), []).append(item)
    return [tuple(bundle) for bundle in alike.values() if len(bundle) > 1]

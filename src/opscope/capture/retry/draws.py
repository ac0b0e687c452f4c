"""The state of the program's random number generators: Python's, NumPy's, and those that an adapter adds."""

import ctypes
import json
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

States = dict[str, Any]

_TWISTER_BYTES = 625 * 4  # its words and its position


def _as_json(state: Any) -> bytes:
    return json.dumps(state, default=lambda own: own.tolist()).encode()


class Generator(NamedTuple):
    get: Callable[[], Any]  # quick, as each step calls it
    put: Callable[[bytes], object]
    as_bytes: Callable[[Any], bytes] = _as_json


def generator_of(value: Any) -> Generator | None:
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is random.Random or value is random:

        def put(data: bytes) -> None:
            version, words, gauss = json.loads(data)
            value.setstate((version, tuple(words), gauss))

        return Generator(value.getstate, put)
    if numpy and (kind is numpy.RandomState or value is numpy):
        return Generator(_numpy_state(value), lambda data: value.set_state(json.loads(data)))
    if numpy and kind is numpy.Generator:
        bits = value.bit_generator
        return Generator(lambda: bits.state, lambda data: setattr(bits, "state", json.loads(data)))
    return None


def _numpy_state(source: Any) -> Callable[[], Any]:
    """NumPy takes as long over it as over a small step, so it is asked again only once the generator has moved."""
    known: list[Any] = [None, None]

    def state() -> Any:
        bits = source.get_bit_generator() if source is np.random else getattr(source, "_bit_generator", None)
        words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if type(bits) is np.random.MT19937 else None
        if words is None or words != known[0] or known[1]["has_gauss"]:
            known[:] = words, source.get_state(legacy=False)
        return known[1]

    return state


class Draws(dict[str, Generator]):
    def __init__(self) -> None:
        for name, module in (("random", random), ("numpy.random", np.random)):
            if generator := generator_of(module):
                self[name] = generator

    def now(self) -> States:
        return {name: generator.get() for name, generator in self.items()}

    def as_bytes(self, states: States) -> dict[str, bytes]:
        return {name: self[name].as_bytes(state) for name, state in states.items()}

    def put(self, states: dict[str, bytes]) -> None:
        for name in states.keys() & self.keys():
            self[name].put(states[name])

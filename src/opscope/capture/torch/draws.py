"""The state of the random number generators before an op, so that its replay draws the same numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opscope.capture.torch import devices, private

Source = torch.Generator | torch.device
Draws = list[tuple[Source, Tensor]]


def before(arguments: Iterable[Any]) -> Draws:
    """Of each generator that a call with these arguments might draw from."""
    sources: dict[Source, None] = {torch.default_generator: None}
    for argument in arguments:
        source = argument.device if isinstance(argument, Tensor) else argument
        if isinstance(source, torch.Generator) or (type(source) is torch.device and devices.has_random_state(source)):
            sources[source] = None
    return [(source, _state(source)) for source in sources]


def have_moved(draws: Draws) -> bool:
    with private.unobserved():
        return not all(torch.equal(state, _state(source)) for source, state in draws)


@contextmanager
def repeated(draws: Draws) -> Iterator[None]:
    """Afterwards the generators are as the program left them."""
    with private.unobserved():
        present = [(source, _state(source)) for source, _ in draws]
    try:
        _restore(draws)
        yield
    finally:
        _restore(present)


def _state(source: Source) -> Tensor:
    if isinstance(source, torch.device):
        state: Tensor = torch.get_device_module(source).get_rng_state(source)
        return state
    return source.get_state()


def _restore(draws: Draws) -> None:
    with private.unobserved():
        for source, state in draws:
            if isinstance(source, torch.device):
                torch.get_device_module(source).set_rng_state(state, source)
            else:
                source.set_state(state)

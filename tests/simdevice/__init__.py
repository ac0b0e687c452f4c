"""Importing this adds the devices sim:0 and sim:1 to PyTorch. It is also the module `torch.sim`.

They use the host's memory and the CPU's kernels. docs/contributing.md says how they are like CUDA, and how not.
"""

import contextlib
import ctypes
import sys
from typing import NamedTuple

import torch

from simdevice import attention, build, kernels  # noqa: F401

_native = ctypes.PyDLL(str(build.library()))
_native.sim_count.restype = ctypes.c_int64
_native.sim_generator.restype = ctypes.py_object


class Counts(NamedTuple):
    """On CUDA, each read, upload and wait would stall the host until the stream is empty."""

    launches: int
    reads: int
    uploads: int
    waits: int
    bytes: int
    peak_bytes: int


def counts() -> Counts:
    return Counts(*map(_native.sim_count, range(len(Counts._fields))))


def reset_peak() -> None:
    _native.sim_reset_peak()


def fill_fresh_memory(byte: int) -> None:
    """What new memory holds: 0 at first. With 255, every float in it is NaN."""
    _native.sim_fill_fresh_memory(byte)


def as_default() -> None:
    torch.set_default_device("sim")


def moving(make_loader):
    """Makes loaders whose batches are moved to the device as they arrive, since a forked worker cannot use it."""

    def moved(batch):
        return [own.to("sim") for own in batch]

    return lambda *args, **kwargs: map(moved, make_loader(*args, **kwargs))


class SimGraph:
    """Like `torch.cuda.CUDAGraph` only in that nothing may wait for the device during a capture."""

    def capture_begin(self) -> None:
        self._before = counts()

    def capture_end(self) -> None:
        if (counts().reads, counts().waits) != (self._before.reads, self._before.waits):
            raise RuntimeError("sim error: operation not permitted when stream is capturing")


# The rest is what PyTorch asks of a device's module.


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 2


def current_device() -> int:
    return _native.sim_current_device()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def get_rng_state(device="sim") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(state: torch.Tensor, device="sim") -> None:
    _generator(device).set_state(state)


def device(which):
    return torch.accelerator.device_index(_index(which))


def Stream(device=None, priority: int = 0) -> torch.Stream:
    return torch.Stream(torch.device("sim", _index(device)), priority=priority)


def Event(**options) -> torch.Event:
    return torch.Event("sim", **options)


def stream(which: torch.Stream | None):
    return contextlib.nullcontext() if which is None else which


current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
synchronize = torch.accelerator.synchronize


def _index(device) -> int:
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def _generator(device) -> torch.Generator:
    return _native.sim_generator(_index(device))


torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", sys.modules[__name__])
_native.sim_install()

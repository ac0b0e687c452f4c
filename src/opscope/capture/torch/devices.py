"""What a device can do. Each is asked, since back ends differ and a package can add one."""

import functools
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# A back end without a feature may have no module, lack the function, or refuse the call.
_LACKING = (AttributeError, RuntimeError, TypeError, ValueError)


def is_off_host(tensor: Tensor) -> bool:
    """Whether to look at its values is to wait for a device."""
    return not (tensor.is_cpu or tensor.is_meta)


def may_assert(tensor: Tensor) -> bool:
    """Whether a kernel that rejects its values leaves the device unusable. That cannot be tried; Metal's do not."""
    return is_off_host(tensor) and not tensor.is_mps


def current_streams(devices: Iterable[torch.device]) -> list[torch.Stream]:
    """Of those that have streams. Give only devices that are in use, as to ask of another would start it."""
    return [torch.accelerator.current_stream(device) for device in devices if has_streams(device)]


def wait_for(devices: Iterable[torch.device]) -> None:
    """For the current stream only: another may be waiting for a process that waits for this one."""
    for device in devices:
        if has_streams(device):
            torch.accelerator.current_stream(device).synchronize()
        elif synchronize := _offered(device, "synchronize"):
            synchronize()


def peak_bytes(device: torch.device) -> int:
    """The most memory that tensors have taken on it, or 0 if it does not tell."""
    peak = _offered(device, "max_memory_allocated")
    return int(peak(device)) if peak else 0


def has_random_state(device: torch.device) -> bool:
    return bool(_offered(device, "get_rng_state"))


@functools.cache
def has_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        torch.ones(1, device=device).to(dtype).mul(2)
    except _LACKING:
        return False
    return True


def autocasts(values: Iterable[Any]) -> list[tuple[str, torch.dtype]]:
    """Those that are on, for the CPU and for the devices of the tensors among `values`."""
    kinds = {"cpu"}
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu and torch.amp.is_autocast_available(value.device.type):
            kinds.add(value.device.type)
    return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind)]


def graph_classes() -> Iterator[type]:
    """`torch.cuda.CUDAGraph` and its like, which capture the ops that follow and do not run them."""
    for module in list(vars(torch).values()):
        if isinstance(module, ModuleType) and "device_count" in vars(module):
            classes = {kind for kind in vars(module).values() if isinstance(kind, type)}
            yield from (kind for kind in classes if {"capture_begin", "capture_end"} <= vars(kind).keys())


@functools.cache
def has_streams(device: torch.device) -> bool:
    try:
        if device.type in ("cpu", "meta") or (stream := torch.accelerator.current_stream(device)).device != device:
            return False
        stream.query()
    except _LACKING:
        return False
    return True


@functools.cache
def _offered(device: torch.device, name: str) -> Any:
    """That function of the device's module, if it has one."""
    try:
        return None if device.type == "cpu" else getattr(torch.get_device_module(device), name)
    except _LACKING:
        return None


def copy_on_host(tensor: Tensor) -> Tensor:
    """With no wait. It holds zeros until the device comes to it, which one that has failed never does."""
    pins = _can_pin(tensor.device.type)
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pins).copy_(tensor, non_blocking=True)


@functools.cache
def _can_pin(_device_type: str) -> bool:
    try:
        return torch.zeros(1, device="cpu", pin_memory=True).is_pinned()
    except RuntimeError:
        return False

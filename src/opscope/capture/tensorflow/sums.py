"""Sums of eager tensors that stay on their device until many are fetched at once."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opscope.capture.tensorflow import private

_FLOAT = tf.float32.as_datatype_enum


class DeviceSums:
    def has_accelerator(self) -> bool:
        return any(device.device_type != "CPU" for device in tf.config.list_logical_devices())

    def start(self, tensor: Any) -> Any:
        if not tensor.dtype.is_floating:
            return None
        device, dtype = tensor.device, tensor.dtype.as_datatype_enum
        if dtype != _FLOAT:
            (tensor,) = private.run_op("Cast", 1, [tensor], ("SrcT", dtype, "DstT", _FLOAT), device)
        return private.run_op("Sum", 1, [tensor, _axes(len(private.shape_of(tensor)))], ("T", _FLOAT), device)[0]

    def fetch(self, sums: Sequence[Any]) -> Sequence[float]:
        positions, totals = defaultdict[str, list[int]](list), np.empty(len(sums))
        for at, total in enumerate(sums):
            positions[total.device].append(at)
        for device, own in positions.items():
            (packed,) = private.run_op("Pack", 1, [sums[at] for at in own], ("N", len(own), "T", _FLOAT), device)
            totals[own] = private.array_of(packed)
        return list(totals)


@functools.cache
def _axes(rank: int) -> Any:
    return private.tensor_of(np.arange(rank, dtype=np.int32))

"""Has a session's runtime tap tensors that a fetch cannot show in time, or at all.

A session runs one graph, which is the user's and must stay as it is. Its runtime can, however, add nodes to the private
copy that it executes: each copies a tensor before any consumer runs, and writes it to a file.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from opscope.capture.arrays.values import Array
from opscope.capture.tensorflow.plan import Plan, Value
from opscope.recording.summary import Summary

_WHOLE, _WHEN_BAD = "DebugIdentity", "DebugNumericSummary(mute_if_healthy=true)"


class Taps:
    def __init__(self, plan: Plan) -> None:
        outputs = [value for op in plan.top.ops for value in op.outputs if not value.variable]
        self._whole = {value.site.name: value for value in outputs if value.site.wants and value.is_wanted}
        self._when_bad = {value.site.name: value for value in outputs if value.is_in_v1_flow and value.is_float}
        self._folder: Path | None = None

    def __bool__(self) -> bool:
        return bool(self._whole or self._when_bad)

    def add_to(self, options: Any) -> None:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="opscope-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        options.debug_options.reset_disk_byte_usage = True
        for name, value in (self._whole | self._when_bad).items():
            options.debug_options.debug_tensor_watch_opts.add(
                node_name=value.key[0],
                output_slot=value.key[1],
                debug_ops=[_WHOLE] * (name in self._whole) + [_WHEN_BAD] * (name in self._when_bad),
                debug_urls=[f"file://{self._folder}"],
                tolerate_debug_op_creation_failures=True,
            )

    def collect(self) -> tuple[dict[Value, list[Array]], dict[Value, tuple[float, Summary]]]:
        """Each watched value in order of time, and when each value in control flow first went bad."""
        watched: dict[Value, list[Array]] = {}
        went_bad: dict[Value, tuple[float, Summary]] = {}
        for time, name, tap, array in sorted(self._read(), key=lambda record: record[0]):
            if tap == _WHOLE:
                watched.setdefault(self._whole[name], []).append(array)
            else:
                went_bad.setdefault(self._when_bad[name], (time, Summary(int(array[2]), int(array[7]), int(array[3]))))
        return watched, went_bad

    def _read(self) -> Iterator[tuple[float, str, str, Array]]:
        for path in [path for path in self._folder.rglob("*") if path.is_file()] if self._folder else ():
            event = None if path.name.startswith("_tfdbg_") else tf.compat.v1.Event.FromString(path.read_bytes())
            path.unlink()
            for item in event.summary.value if event else ():
                name, _, tap = item.node_name.rpartition(":")
                if item.tensor.dtype:
                    yield int(path.name.rpartition("_")[2].partition("-")[0]), name, tap, tf.make_ndarray(item.tensor)

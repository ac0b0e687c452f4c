"""The options that `opscope run` and `opscope.record()` share."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from opscope.capture.watches import Watch, Watches, parse_watches
from opscope.recording.errors import OpscopeError

_UNITS = {"": 1} | {
    prefix + binary: base**power for power, prefix in enumerate("kmgt", 1) for binary, base in (("", 1000), ("i", 1024))
}

FAULT_BREAK = "fault"

Steps = str | range | tuple[int | None, int | None] | None


@dataclass(frozen=True)
class Options:
    mode: str
    detail: str
    watch: tuple[Watch, ...]
    first_step: int
    end_step: int | None
    keep_going: bool
    max_disk: int
    breaks: tuple[str, ...]
    max_state: int
    checks: bool
    stop_after: int | None

    @classmethod
    def parse(
        cls,
        *,
        mode: str = "trace",
        detail: str = "health",
        watch: Watches = None,
        steps: Steps = None,
        keep_going: bool = False,
        max_disk: int | str = "2GB",
        breaks: str | Iterable[str] | None = None,
        max_state: int | str = "8GB",
        checks: bool = False,
        stop_after: int | None = None,
    ) -> "Options":
        if mode not in ("trace", "guard"):
            raise OpscopeError(f"mode must be 'trace' or 'guard', not {mode!r}")
        if detail not in ("health", "stats"):
            raise OpscopeError(f"detail must be 'health' or 'stats', not {detail!r}")
        if checks and mode == "guard":
            raise OpscopeError("the checks read every op, so they cannot run in guard mode")
        if stop_after is not None and stop_after < 1:
            raise OpscopeError(f"--stop-after takes a number of steps above zero, not {stop_after}")
        watches, filters = parse_watches(watch), tuple(_listed(breaks))
        for name in filters:
            if name.startswith("step=") and step_of_break(name) is None:
                raise OpscopeError(f"a break at a step is written step=N, not {name!r}")
        state = 0 if str(max_state) == "0" else _size(max_state)
        disk = _size(max_disk)
        return cls(mode, detail, watches, *_step_range(steps), keep_going, disk, filters, state, checks, stop_after)

    @property
    def guards(self) -> bool:
        return self.mode == "guard"

    def covers(self, step: int) -> bool:
        return step >= self.first_step and (self.end_step is None or step < self.end_step)


def step_of_break(name: str) -> int | None:
    match = re.fullmatch(r"step=(\d+)", name)
    return int(match[1]) if match else None


def _listed(items: str | Iterable[str] | None) -> Iterable[str]:
    return [items] if isinstance(items, str) else items or ()


def _step_range(steps: Steps) -> tuple[int, int | None]:
    if steps is None:
        return 0, None
    if isinstance(steps, range) and steps.step == 1:
        steps = steps.start, steps.stop
    text = ":".join("" if end is None else str(end) for end in steps) if isinstance(steps, tuple) else str(steps)
    if not (match := re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text)):
        raise OpscopeError(f"steps must be A:B, such as 10:20, 10: or :20, not {text!r}")
    first, end = int(match[1] or 0), int(match[2]) if match[2] else None
    if end is not None and end <= first:
        raise OpscopeError(f"steps {text} is empty; A:B means steps A to B-1")
    return first, end


def _size(size: int | str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]i?|)b?\s*", str(size).lower())
    if not match or not (count := int(float(match[1]) * _UNITS[match[2]])):
        raise OpscopeError(f"the disk budget must be a size above zero, such as 500MB or 2GB, not {size!r}")
    return count

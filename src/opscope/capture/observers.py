"""Code that wants to hear of ops as they run: the user's callbacks, and breakpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from opscope.capture import sites, stacks
from opscope.capture.watches import VALUE
from opscope.recording.records import Frame, OpInfo, Site, TensorInfo
from opscope.recording.summary import Summary


class Seen(NamedTuple):
    """One event of the op that has just run. `value` copies the tensor into a NumPy array, where that is possible."""

    info: TensorInfo
    is_tensor: bool
    wants: frozenset[str]  # what watches ask of it
    value: Callable[[], Any]


class Observer:
    """Called on the program's own thread, between ops, and not recorded itself."""

    def op_ran(self, events: list[Seen]) -> None:
        pass

    def step_ended(self, step: int) -> None:
        pass

    def takes_fault(self) -> bool:
        """Whether it wants to handle the first fault itself, in the place of stopping the program."""
        return False

    def fault_found(self) -> None:
        pass


@dataclass
class Callbacks(Observer):
    on_op: Callable[[OpInfo], object] | None
    on_value: Callable[[TensorInfo, Any], object] | None
    on_step: Callable[[int], object] | None

    def op_ran(self, events: list[Seen]) -> None:
        for event in events:
            if self.on_value and event.wants and event.is_tensor:
                value = event.value() if VALUE in event.wants else None
                if value is not None or event.wants != {VALUE} or event.info.uninitialised:
                    self.on_value(event.info, value)
        if self.on_op:
            first = events[0]
            where = {name: getattr(first.info, name) for name in Site.__dataclass_fields__}
            where["name"] = first.info.name.rpartition(":")[0] if first.is_tensor else first.info.name
            self.on_op(OpInfo(**where, outputs=[event.info for event in events if event.is_tensor]))

    def step_ended(self, step: int) -> None:
        if self.on_step:
            self.on_step(step)


def tensor_info(
    site: sites.Site,
    key: tuple[int, int, int],
    step: int,
    shape: tuple[int, ...] | None,
    summary: Summary,
    *,
    is_uninitialised: bool = False,
) -> TensorInfo:
    """What the reader will say of this event. `key` is its attempt, rank and seq."""
    place = site.place
    shown, library = _frame(place.stack.user_frame or place.stack.library_frame), _frame(place.stack.library_frame)
    return TensorInfo(
        op=place.type.op,
        name=site.name,
        file=shown.file if shown else None,
        line=shown.line if shown else None,
        step=step,
        rank=key[1],
        phase=place.phase.value,
        module=place.module,
        library_frame=library,
        function=shown.function if shown else None,
        attempt=key[0],
        seq=key[2],
        dtype=site.dtype,
        shape=None if shape is None else list(shape),
        finite=None if summary.nan is None else not summary.bad,
        **summary._asdict(),
        uninitialised=is_uninitialised,
    )


def _frame(frame: stacks.Frame | None) -> Frame | None:
    return None if frame is None else Frame(frame.file.path, frame.position[0], frame.code.co_name)

"""The rows of one call. A call that loops over training steps has one for each step."""

from collections.abc import Iterable, Sequence

from opscope.capture.arrays.calls import Call, Shape
from opscope.capture.tensorflow.context import Context
from opscope.capture.tensorflow.plan import Plan
from opscope.capture.tensorflow.reports import Watched
from opscope.capture.tensorflow.tensors import numbers_in


class Passes:
    """`finite` is what a row says of the outputs that it has no exact figures for. A replay may change it."""

    def __init__(
        self,
        context: Context,
        plan: Plan,
        arguments: Sequence[int | None],
        finite: list[bool | None],
        ran: list[bool] | None,
        shapes: list[Shape] | None,
        count: int,
        watched: Iterable[Watched],
    ) -> None:
        self.finite, self.index, self.count = finite, 0, count
        self._context, self._plan, self._arguments, self._ran, self._shapes = context, plan, arguments, ran, shapes
        self._watched: dict[int, list[Watched]] = {}
        for item in watched:
            self._watched.setdefault(min(item.passes, count - 1), []).append(item)
        self.call = self._open()

    def move_to(self, index: int) -> None:
        while self.index < min(index, self.count - 1):
            self.call.write()
            self._context.session.steps.pass_ended()
            self.index += 1
            self.call = self._open()

    def close(self, duration: int | None) -> None:
        self.move_to(self.count - 1)
        self.call.write(duration)

    def _open(self) -> Call:
        context = self._context
        call = Call(
            context.session, context.events, self._plan.graph, self._arguments, self.finite, self._ran, self._shapes
        )
        for value, tensor, iteration, _ in self._watched.pop(self.index, ()):
            is_uninitialised = tensor is None and value.variable is not None
            call.watched(value.position, numbers_in(tensor), iteration, is_uninitialised=is_uninitialised)
        return call

"""Turns the sight of a thread's ops on and off, whether that is had through a dispatch mode or the native tap."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opscope.capture.patches import Function, patch
from opscope.capture.torch import private
from opscope.capture.torch.native import cache


def load_extension(say: cache.Say) -> Any:
    """The native tap's, which may have to be built first. None if the Python tap is to be used."""
    try:
        private.higher_order_dispatch()
        return cache.load(say)
    except (cache.Unavailable, AttributeError) as error:
        say(f"using the Python tap, which is several times slower than the native one: {error}.")
        return None


class Tap:
    """The Python tap. `turn_on` and `turn_off` run no Python, in which a signal's handler could come between."""

    is_native = False

    def __init__(self, mode: private.DispatchMode) -> None:
        self.turn_on: Callable[[], object] = functools.partial(private.push_mode, mode)
        self.turn_off: Callable[[], object] = functools.partial(private.pop_mode, None)
        self._mode = mode

    def install(self, undo: ExitStack) -> None:
        pass

    def is_on(self) -> bool:
        return private.has_mode(self._mode)

    def is_on_top(self) -> bool:
        """It is on, and the program has entered no mode of its own since."""
        return private.is_on_top(self._mode)

    def step_aside(self) -> bool:
        """Turns it off if that can be done, and says whether it was."""
        if is_on_top := self.is_on_top():
            self.turn_off()
        return is_on_top

    def compiler_ran(self) -> None:
        pass

    def pass_views(self, passes: bool) -> bool:
        """Whether this thread's views may go unseen while gradients are off. Returns what held before."""
        return False

    @contextmanager
    def aside(self) -> Iterator[None]:
        was_on = self.step_aside()
        try:
            yield
        finally:
            if was_on:
                self.turn_on()


class NativeTap(Tap):
    """`mode` is given the ops that the extension cannot record by itself."""

    is_native = True

    def __init__(self, mode: private.DispatchMode, extension: Any) -> None:
        super().__init__(mode)
        self.turn_on, self.turn_off = (functools.partial(extension.turn, is_on, False) for is_on in (True, False))
        self._extension = extension

    def install(self, undo: ExitStack) -> None:
        patch(undo, *private.higher_order_dispatch(), self._dispatch_higher_order)
        undo.callback(self._extension.turn, False, False)  # a paused tap keeps its key, which needs that patch

    def is_on(self) -> bool:
        return bool(self._extension.is_on())

    def is_on_top(self) -> bool:
        return self._extension.is_on() and not private.mode_count()

    def step_aside(self) -> bool:
        if is_on := self.is_on():
            self.turn_off()
        return is_on

    def compiler_ran(self) -> None:
        """To take the key away would make it compile again, so from now on the tap is only paused."""
        self.turn_off = functools.partial(self._extension.turn, False, True)

    def pass_views(self, passes: bool) -> bool:
        return bool(self._extension.pass_views(passes))

    def _dispatch_higher_order(self, dispatch: Function, op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        """These are dispatched in Python, where our key has no kernel."""
        if key != private.TAP_KEY:
            return dispatch(op, key, *args, **kwargs)
        with private.untapped():
            if not self.is_on() or private.only_builds_graph(sys._getframe()):
                return op(*args, **kwargs)
            return self._mode.__torch_dispatch__(op, (), args, kwargs)  # type: ignore[no-untyped-call]

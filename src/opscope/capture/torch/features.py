"""A private name that one feature needs costs only that feature, and only a program that uses it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from opscope.capture.failures import pass_on_signal
from opscope.capture.patches import Function, patch
from opscope.capture.session import Session


@contextmanager
def optional(
    session: Session, undo: ExitStack, what: str, owner: Any, *names: str, hides_harm: bool = False
) -> Iterator[ExitStack]:
    """Around the hooks for `what`. If one fails, none stays, and a call of these public functions notes the gap."""
    hooks = undo.enter_context(ExitStack())
    try:
        yield hooks
    except AttributeError as error:
        pass_on_signal(error)
        hooks.close()
        missing = str(error)

        def used(call: Function, /, *args: Any, **kwargs: Any) -> Any:
            with session.feature("torch", what, hides_harm=hides_harm):
                raise AttributeError(missing)
            return call(*args, **kwargs)

        for name in names:
            if hasattr(owner, name):  # else the feature itself has gone
                patch(undo, owner, name, used)

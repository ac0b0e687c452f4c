"""Arms a new session."""

from opscope.capture.adapters import attach_on_import
from opscope.capture.session import Session


def start(session: Session) -> None:
    if session.options.breaks:
        from opscope.runner.breakpoints import Breakpoints

        session.observers.append(Breakpoints(session))
    attach_on_import(session)

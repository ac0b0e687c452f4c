"""What runs in a process that the recorded program started as a rank."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, NoReturn

import wrapt

from opscope.capture.adapters import attach_on_import
from opscope.capture.children import watch_for_models
from opscope.capture.membership import Membership
from opscope.capture.patches import patch
from opscope.capture.session import Session
from opscope.capture.stop import Stop
from opscope.runner.aftermath import Aftermath, wind_down
from opscope.runner.job import Job
from opscope.runner.launches import Launch, unpack
from opscope.runner.tracebacks import hide_own_frames


class _Rank:
    """Records the function that a process was started to run, from `begin` on. The parent gives the answer."""

    def __init__(self, launch: Launch, caller: FrameType) -> None:
        self._launch, self._caller = launch, caller
        self._begun: tuple[Session, Job] | None = None

    def begin(self, rank: int, world_size: int) -> None:
        launch = self._launch
        if self._begun is None and Session.active is None:
            member = Membership(rank, world_size, launch.first_attempt)
            session = Session(
                launch.folder, launch.options, launch.command, "", self._caller, is_launcher=True, member=member
            )
            self._begun = session, Job(session, None, Aftermath(session))
            attach_on_import(session)

    def __enter__(self) -> "_Rank":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        hide_own_frames(error)
        if self._begun is not None and self._begun[0].is_open:
            session, job = self._begun
            session.program_ended()
            failure = job.program_ended(error)
            if session.is_stopping or isinstance(failure, Stop):
                wind_down(was_stopped=True, has_exit_handlers=False)  # in a fork, those are the parent's
            session.close(failure)
            status = job.conclude()
            if status or isinstance(failure, Stop):
                sys.exit(status or 1)


def run_spawned(launch: Launch, count: int, function: Callable[..., object], index: int, *args: Any) -> object:
    with _Rank(launch, sys._getframe()) as rank:
        rank.begin(index, count)
        return function(index, *args)


def run_if_rank(launch: Launch, process: Any) -> None:
    def group_made(make_default: Callable[[Any], None], group: Any) -> None:
        make_default(group)
        if group is not None:
            rank.begin(group.rank(), group.size())

    def torch_imported(_torch: ModuleType) -> None:
        groups = sys.modules.get("torch.distributed.distributed_c10d")
        if groups and hasattr(groups, "_update_default_pg"):
            patch(undo, groups, "_update_default_pg", group_made)

    with _Rank(launch, sys._getframe()) as rank, ExitStack() as undo:
        wrapt.register_post_import_hook(torch_imported, "torch")
        watch_for_models(launch.parent, lambda: Session.active is not None)
        type(process).run(process)


def main() -> NoReturn:
    """In the place of `python SCRIPT` or `python -m MODULE`."""
    from opscope.runner.run import run
    from opscope.runner.script import Program

    _, packed, *words = sys.argv
    launch, member = unpack(packed)
    target, *arguments = words[words[0] == "-m" :]
    run(
        Program(target, arguments, words[0] == "-m"),
        launch.folder,
        launch.options,
        member,
        prints_verdict=launch.prints_verdict,
    )

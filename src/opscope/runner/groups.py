"""Notices that a process is one rank of a job, where no launcher's variables have said so from the start."""

import functools
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from opscope.capture.membership import Membership, member_of, membership
from opscope.capture.patches import Function, after_import, patch
from opscope.runner import startup


def watch_groups(
    undo: ExitStack, joined: Callable[[Membership], None], starts_peer: Callable[[Membership], str]
) -> None:
    """`starts_peer` is told that the process is rank 0 and starts another, as under Lightning, and returns its job."""

    def torch_imported(torch: ModuleType) -> None:
        def place() -> tuple[int, int]:
            return torch.distributed.get_rank(), torch.distributed.get_world_size()

        with suppress(AttributeError):  # a build may lack either
            patch(undo, torch.multiprocessing, "start_processes", _start_processes)
            patch(undo, torch.distributed, "init_process_group", functools.partial(join, place))

    def jax_imported(jax: ModuleType) -> None:
        with suppress(Exception):  # the adapter has said so, if it cannot be loaded
            from opscope.capture.jax.private import distributed_place

            patch(undo, jax.distributed, "initialize", functools.partial(join, distributed_place))

    def join(place: Callable[[], tuple[int, int]], initialize: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = initialize(*args, **kwargs)
        rank, size = 0, 1
        with suppress(AttributeError):  # then only a launcher's variables can tell
            rank, size = place()
        if size > 1 and pid == os.getpid():
            joined(member_of(rank, size, os.environ))
        return result

    def open_process(start: Function, /, *args: Any, **named: Any) -> None:
        own, theirs = membership(os.environ), membership(named.get("env") or {})
        if own and theirs and own.rank == 0 and theirs.rank and pid == os.getpid():
            named["env"] = {**named["env"], startup.PEER_OF: starts_peer(own)}
        start(*args, **named)

    pid = os.getpid()  # a forked child inherits these patches, and adds its own
    after_import(undo, "torch", torch_imported)
    after_import(undo, "jax", jax_imported)
    patch(undo, subprocess.Popen, "__init__", open_process)


def _start_processes(start: Function, fn: Function, args: Any = (), nprocs: int = 1, *rest: Any, **named: Any) -> Any:
    if not (isinstance(fn, functools.partial) and fn.func is _run_spawned):
        fn = functools.partial(_run_spawned, nprocs, os.urandom(8).hex(), fn)
    return start(fn, args, nprocs, *rest, **named)


def _run_spawned(count: int, job: str, function: Function, index: int, *args: Any) -> Any:
    if startup.this.child:
        startup.this.child.supervisor.joined(Membership(index, count, job))
    with startup.LastCall():  # before PyTorch turns its exception into text
        return function(index, *args)

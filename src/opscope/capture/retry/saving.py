"""Writes the failing step into the recording, within its budget."""

import linecache
import multiprocessing
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opscope.capture.failures import absorb, in_one_line, pass_on_signal
from opscope.capture.retry.edits import checksums
from opscope.capture.retry.scopes import UserFiles
from opscope.capture.session import Session
from opscope.recording.access import mode_of, narrow
from opscope.recording.layout import write_json
from opscope.recording.saved_step import DESCRIPTION, FOLDER, GROUP_NAMES, GROUPS, tensor_file
from opscope.recording.vocabulary import GapId

Arrays = dict[str, Any]


def not_saved(session: Session, reason: str) -> None:
    session.gap(GapId.STEP_NOT_SAVED, f"the failing step cannot be retried, because {reason}", hides_harm=False)


@contextmanager
def keeping(session: Session, give_up: Callable[[], None]) -> Iterator[None]:
    """A failure here costs the retry, and nothing else."""
    try:
        yield
    except Exception as error:
        absorb(error)
        give_up()
        not_saved(session, f"opscope failed to keep it ({in_one_line(error)})")


def write_step(
    session: Session, description: dict[str, Any], groups: Mapping[str, Arrays], write: Callable[[Arrays, Path], None]
) -> None:
    """It takes the place of an earlier one. The description comes last, so a step that has one is whole."""
    folder, room, left_out = session.part / FOLDER, session.options.max_state, []
    if session.job is None or session.writer.failure:
        return
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode := mode_of(session.part))
        for group in GROUPS:
            if (size := sum(array.nbytes for array in groups[group].values())) > room:
                left_out.append(f"{GROUP_NAMES[group]} ({size:,} bytes)")
                continue
            room -= size
            write(groups[group], path := tensor_file(session.part, group))
            path.chmod(mode & 0o666)
            narrow(path, mode)
        is_spawned = multiprocessing.parent_process() is not None
        facts = {"left_out": left_out, "files": _files(session), "is_spawned": is_spawned}
        write_json(folder / DESCRIPTION, description | facts, mode)
    except Exception as error:  # a full disk, or a dtype that safetensors lacks
        pass_on_signal(error)
        shutil.rmtree(folder, ignore_errors=True)
        return not_saved(session, f"it could not be written ({in_one_line(error)})")
    if left_out:
        not_saved(session, f"--max-state left out {' and '.join(left_out)}")


def _files(session: Session) -> dict[str, Any]:
    """As they ran, though they may have been edited since."""
    paths = {name: own["__file__"] for name, own in UserFiles(session.sources).modules().items()}
    lines = {name: session.sources.as_imported(path) or linecache.getlines(path) for name, path in paths.items()}
    return {name: {"path": path, "lines": checksums(lines[name])} for name, path in paths.items()}

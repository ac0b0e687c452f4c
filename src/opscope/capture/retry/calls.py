"""A step that is one compiled call, as in Keras and JAX: all that it reads is an array with a name."""

import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opscope.capture.retry.saving import Arrays, write_step
from opscope.capture.retry.trial import Trial
from opscope.capture.session import Session
from opscope.recording.saved_step import GROUPS, tensor_file


def checksum(listing: str) -> int:
    """Of a compiled program's text, less what differs from one process to the next."""
    return zlib.crc32(re.sub(r"0x[0-9a-f]+| at \S+:\d+", "", listing).encode(errors="replace"))


def save_call(session: Session, step: int, groups: Mapping[str, Arrays], doubts: list[str], **facts: Any) -> None:
    description = {"framework": session.facts["framework"], "step": step, "doubts": doubts, "lacks": [], **facts}
    write_step(session, description, groups, _write)


def _write(arrays: Arrays, path: Path) -> None:
    from safetensors.numpy import save_file

    # The floats that NumPy lacks are widened exactly.
    dtypes = {name: own.dtype if own.dtype.isbuiltin == 1 else np.float32 for name, own in arrays.items()}
    save_file({name: np.array(own, dtypes[name], order="C") for name, own in arrays.items()}, path)


def saved_arrays(trial: Trial, shapes: Mapping[str, Sequence[int]]) -> Arrays | None:
    """If they fit the `shapes` that today's call has. Else the trial is given up."""
    from safetensors.numpy import load_file

    arrays = {name: own for group in GROUPS for name, own in load_file(tensor_file(trial.part, group)).items()}
    reasons = [f"today's program has no {name}" for name in arrays if name not in shapes]
    reasons += [f"the saved step has no {name}" for name in shapes if name not in arrays]
    reasons += [
        f"{name} has the shape {list(shapes[name])}, and was saved with {list(own.shape)}"
        for name, own in arrays.items()
        if name in shapes and tuple(shapes[name]) != own.shape
    ]
    if reasons:
        trial.give_up(reasons[0])
        return None
    trial.has_begun = True
    trial.findings.passes.append((trial.saved["step"], trial.session.steps.current, 0))
    trial.findings.edited_at = 0  # compiled ops have no ranges to compare
    return arrays


def note_program(trial: Trial, today: int) -> None:
    """An edit that leaves the compiled step as it was can only have changed what the saved arrays replace."""
    findings = trial.findings
    if today != trial.saved["program"]:
        findings.has_new_settings = True
        trial.ran |= trial.edited_lines()
    elif trial.edited_lines():
        findings.masks.append("the edit leaves the compiled step as it was, and the step was given the saved batch")

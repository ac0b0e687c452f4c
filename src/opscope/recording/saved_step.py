"""The files in which a process keeps its failing step, and what a retry of it found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.recording.facts import is_shallow
from opscope.recording.layout import read_json

FOLDER, DESCRIPTION = "step", "step.json"
INPUTS, WEIGHTS, OPTIMIZER = GROUPS = "inputs", "weights", "optimizer"  # in the order of their claim to the budget
GROUP_NAMES = {INPUTS: "the batches and the random state", WEIGHTS: "the weights", OPTIMIZER: "the optimizer's state"}


def tensor_file(part: Path, group: str) -> Path:
    return part / FOLDER / f"{group}.safetensors"


def read_description(part: Path) -> dict[str, Any] | None:
    description = read_json(part / FOLDER / DESCRIPTION)
    return description if is_shallow(description) else None


@dataclass
class Findings:
    """What the retried process knows of how exact its step was. Each text is a clause that follows "because"."""

    attempt: int  # of the recorded process
    rank: int
    lacks: list[str] = field(default_factory=list)  # it was not the saved step, whatever came of it
    doubts: list[str] = field(default_factory=list)  # a step that did no harm proves nothing
    masks: list[str] = field(default_factory=list)  # the saved values overrode a change, so harm proves nothing
    notes: list[str] = field(default_factory=list)  # whole sentences
    passes: list[tuple[int, int, int]] = field(default_factory=list)  # the recorded step, today's, and its first `seq`
    paths: dict[str, str] = field(default_factory=dict)  # today's path for each recorded one
    lines: dict[str, dict[str, int]] = field(default_factory=dict)  # by today's path: where each old line is now
    edited: dict[str, list[int]] = field(default_factory=dict)  # likewise
    edited_at: int | None = None  # the `seq` at which an edited line first ran within a call of the model
    has_changed: bool = False  # anything at all, since the recording
    has_new_settings: bool = False  # something that can alter the ops of a line that was not edited
    has_new_values: bool = False  # today's code was left to make its own batch or buffers
    edit_ran: bool = False

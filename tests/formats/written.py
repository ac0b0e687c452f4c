"""The files that TensorFlow wrote for the tests, and ways to read and to damage them."""

import math
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from harness import line_of
from reading.programs import Recorded

import opscope
from opscope.formats import protos
from opscope.formats.tfrecord import RecordFile, framed

PROGRAMS = Path(__file__).parent / "programs"


@dataclass
class Written:
    folder: Path
    expected: dict
    opened: dict = field(default_factory=dict)

    def open(self, name):
        if name not in self.opened:
            self.opened[name] = opscope.open(self.folder / name)
        return self.opened[name]

    def prompt(self, name):
        return Recorded(None, self.folder / name, self.open(name))

    def copy(self, name, into):
        return Path(shutil.copytree(self.folder / name, into / name))


def marked(marker, program="faults.py"):
    """The file and the line that end in a comment."""
    lines = (PROGRAMS / program).read_text().split("\n")
    (text,) = [line for line in lines if line.endswith(f"# {marker}")]
    return str(PROGRAMS / program), line_of(PROGRAMS / program, text)


def users_frame(stack):
    """Of a stack as TensorFlow's reader gives it, the innermost file and line in these tests."""
    return next((path, line) for path, line, *_ in reversed(stack) if path.startswith(str(PROGRAMS.parent)))


def assert_same_value(ours, theirs):
    if theirs is None:
        assert ours is None
    elif "strings" in theirs:
        assert (list(ours.shape), ours.ravel().tolist()) == (theirs["shape"], theirs["strings"])
    else:
        assert list(ours.shape) == theirs["shape"] and ours.size == math.prod(theirs["shape"])
        np.testing.assert_array_equal((np.abs(ours) if ours.dtype.kind == "c" else ours).ravel(), theirs["numbers"])


def stream(dump, suffix):
    (path,) = dump.glob(f"*.{suffix}")
    return path


def payloads(path):
    return [payload for _, payload in RecordFile(path).read()]


def append(path, **content):
    with path.open("ab") as file:
        file.write(framed(protos.DebugEvent(**content).SerializeToString()))

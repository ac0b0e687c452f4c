import json
import shlex
import sys
from pathlib import Path

from harness import line_of

PROGRAMS = Path(__file__).with_name("programs")
TRAIN = PROGRAMS / "train.py"
FAULTY_LINE = line_of(TRAIN, "# the fault")
PYTHON = shlex.quote(sys.executable)


def answer_in(folder):
    return json.loads(Path(folder, "answer.json").read_text())


def born(folder):
    origin = answer_in(folder)["origin"]
    return Path(origin["file"]).name, origin["line"], origin["step"]


def parts(folder):
    return sorted(part.name for part in Path(folder).glob("attempt-*"))


def stand_in(folder, framework):
    """A release of `framework` that has nothing which opscope knows."""
    (package := Path(folder, framework)).mkdir(parents=True)
    (package / "core.py").touch()
    (package / "__init__.py").write_text("from . import core\n__version__ = '99.0'\n")
    return package.parent

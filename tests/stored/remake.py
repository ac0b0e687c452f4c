"""Records the stored recordings again. Run `python -m stored.remake` in tests/."""

import shutil
import tempfile
from pathlib import Path

from harness import fork
from reading.programs import record_detector
from report.conftest import PROGRAMS

from stored import FOLDER, NEUTRAL, rewrite


def record_all(folder):
    """The name, script and folder of each recording or set of them."""
    detector = record_detector(folder)
    (folder / "reported").mkdir()
    status, _, stderr = fork("torch", [PROGRAMS], folder / "reported")
    assert status == 0, stderr
    return [("detector", detector.script, detector.path), ("reported", PROGRAMS, folder / "reported")]


def store(name, script, recorded):
    """Keeps nothing of this machine, and no source but the script's."""

    def neutral(file):
        if file["path"] == str(script):
            return file | {"host": "example", "path": str(NEUTRAL / script.name)}
        _, is_installed, rest = file["path"].rpartition("/site-packages/")
        path = f"/venv/site-packages/{rest}" if is_installed else f"/python/{Path(rest).name}"
        return file | {"host": "example", "path": rest if rest.startswith("<") else path, "text": None}

    rewrite(recorded, neutral, {"command": [script.name], "directory": str(NEUTRAL), "host": "example", "pid": 1})
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    shutil.copytree(recorded, FOLDER / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for made in record_all(Path(scratch)):
            store(*made)

"""Writes the script and its data."""

from dataclasses import dataclass
from pathlib import Path

import safetensors.numpy

from opscope.analysis.inspection.index import Index
from opscope.analysis.repro.failing import failing_op
from opscope.analysis.repro.script import Script
from opscope.recording.access import create, mode_for
from opscope.recording.errors import OpscopeError, file_errors
from opscope.recording.records import Site


@dataclass(frozen=True)
class Repro:
    """What was written. `is_gradient` says that the script runs the forward op, and then takes its gradient."""

    script: str
    data: str
    origin: Site
    is_gradient: bool


def write_repro(index: Index, folder: Path) -> Repro:
    failing = failing_op(index)
    script, originals = Script(failing), index.reader.originals
    script_path, data_path = folder / "repro.py", folder / "repro.safetensors"
    files = {data_path: safetensors.numpy.save(script.arrays), script_path: script.text.encode()}
    with file_errors("write", folder):
        folder.mkdir(mode_for(folder, originals), parents=True, exist_ok=True)
        if taken := next((path for path in (script_path, data_path) if path.exists()), None):
            raise OpscopeError(f"{taken} exists; remove it, or choose another folder")
        for path, contents in files.items():
            with create(path, mode_for(path, originals), "xb") as file:
                file.write(contents)
    return Repro(str(script_path), str(data_path), failing.origin, failing.incoming is not None)

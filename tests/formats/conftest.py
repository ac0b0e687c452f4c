import contextlib
import fcntl
import json
import signal

import pytest
from harness import fork

import opscope
from formats.written import PROGRAMS, Written


def train_until_nan():
    import torch

    model = torch.nn.Linear(2, 2)
    for shift in (9.0, 8.0, -9.0):
        top, _ = (model(torch.ones(3, 2)) + shift).max(dim=1)
        torch.log(top).sum().backward()  # torch origin


@pytest.fixture(scope="session")
def written(tmp_path_factory, worker_id):
    """Everything that TensorFlow writes or reads for these tests. One process makes it, once for all workers."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent
    folder = shared / "tensorflow-files"
    with (shared / "tensorflow-files.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            folder.mkdir()
            with contextlib.suppress(opscope.Fault), opscope.record(folder / "torch_recording"):
                train_until_nan()
            opscope.open(folder / "torch_recording").export(folder / "torch_export")
            status, _, stderr = fork("tensorflow", [PROGRAMS / "write_files.py"], folder)
            assert status == -signal.SIGKILL, stderr[-1500:]
    return Written(folder, json.loads((folder / "expected.json").read_text()))

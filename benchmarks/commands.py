"""What the benchmarks of the reading commands share: running opscope as a whole process, and timing it."""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

OPSCOPE = [sys.executable, "-m", "opscope"]
FAULT_FOUND = 3
REPEATS = 3
COST_HEADINGS = "  wall s   CPU s  peak MB"


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float

    def __str__(self):
        return f"{self.wall:8.2f}{self.cpu:8.2f}{self.megabytes:9.0f}"


def answer(*words):
    done = subprocess.run([*OPSCOPE, *map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode in (0, FAULT_FOUND), done.stderr
    return json.loads(done.stdout)


def measure(*words, status=None):
    started = time.perf_counter()
    child = subprocess.Popen([*OPSCOPE, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    usual = FAULT_FOUND if words[0] in ("why", "diff") else 0
    assert child.returncode == (usual if status is None else status), words
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes)


def median_cost(*words, status=None):
    return Cost(*map(statistics.median, zip(*(measure(*words, status=status) for _ in range(REPEATS)), strict=True)))


def build_and_report(description, build, report, **size):
    """A benchmark's command line. `size` names its one option and the default. Exits with 1 if `report` saw a miss."""
    ((unit, default),) = size.items()
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(f"--{unit}", type=int, default=default)
    parser.add_argument("--folder", type=Path, help="where to keep the recordings; any already there are used")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch, "recordings")).absolute()
        if not folder.exists():
            # Apart, since a child's peak memory starts from that of its parent.
            builder = multiprocessing.Process(target=build, args=(folder, getattr(arguments, unit)))
            builder.start()
            builder.join()
            assert builder.exitcode == 0
        sys.exit(report(folder))

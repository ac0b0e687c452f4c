"""What the start-up hook costs a process that runs no model, in turns with the same process left out of the recording.

python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile

from commands import OPSCOPE

from opscope.runner.startup import VARIABLE

PROGRAMS = {"pass": 41, "import json, subprocess, multiprocessing": 41, "import torch": 7}


def processor_seconds(source, environment):
    child = subprocess.Popen([sys.executable, "-c", source], env=environment)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    assert child.returncode == 0, source
    return usage.ru_utime + usage.ru_stime


def compare():
    plain = os.environ | {VARIABLE: "", "PYTHONPATH": os.environ["PYTHONPATH"].partition(os.pathsep)[2]}
    print("| Program | Plain ms | Added ms | Ratio |\n|---|---|---|---|")
    for source, turns in PROGRAMS.items():
        pairs = [(processor_seconds(source, plain), processor_seconds(source, os.environ)) for _ in range(turns)]
        base, added = (1000 * statistics.median(each) for each in zip(*((a, b - a) for a, b in pairs), strict=True))
        print(f"| `{source}` | {base:.0f} | {added:.0f} | {statistics.median(b / a for a, b in pairs):.2f} |")


if __name__ == "__main__":
    if os.environ.get(VARIABLE):
        compare()
    else:
        with tempfile.TemporaryDirectory() as folder:
            command = [*OPSCOPE, "run", "-o", folder, "--", sys.executable, __file__]
            sys.exit(subprocess.run(command, stderr=subprocess.DEVNULL).returncode)

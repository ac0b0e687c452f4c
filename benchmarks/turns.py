"""Runs a workload a few steps at a time, for overhead.py. Usage: turns.py TOOL FOLDER SCRIPT [ARGS...]

Each line of input asks for a turn of so many seconds, and is answered by a line of JSON.
"""

import contextlib
import json
import resource
import sys
import time
from pathlib import Path

from peers import PEERS
from workloads import timing

WARM_UP_STEPS = 3
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


def state_bytes(workload):
    """The size of what a step changes: weights, buffers and the optimizer's state."""
    if "optimizer" in workload:
        moments = [value for state in workload["optimizer"].state.values() for value in state.values()]
        return sum(
            tensor.nbytes for tensor in (*workload["model"].parameters(), *workload["model"].buffers(), *moments)
        )
    if "variables" in workload:
        return sum(variable.shape.num_elements() * variable.dtype.size for variable in workload["variables"])
    return sum(array.nbytes for layer in workload["params"] for array in layer)


def take_turns(step):
    seconds, fewest = 0, WARM_UP_STEPS
    while True:
        steps, wall, cpu = 0, time.perf_counter(), time.process_time()
        while steps < fewest or time.perf_counter() - wall < seconds:
            with around_step():
                step()
            steps += 1
        turn = {"steps": steps, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        turn["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT
        turn["state"] = state_bytes(workload) if tool == "plain" else None
        print(json.dumps(turn), flush=True)
        if not (request := sys.stdin.readline()):
            return
        seconds, fewest = float(request), 1


_, tool, folder, *sys.argv = sys.argv
turn_on = next((peers[tool] for peers in PEERS.values() if tool in peers), lambda _: None)
around_step = turn_on(folder) or contextlib.nullcontext
sys.modules["timing"], timing.report = timing, take_turns
workload = {"__name__": "__main__", "__file__": sys.argv[0]}
exec(compile(Path(sys.argv[0]).read_text(), sys.argv[0], "exec"), workload)

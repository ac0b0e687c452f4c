"""Prints one table of what a training step costs under opscope's modes and under other tools, over its plain time.

A machine's speed drifts, so the processes of a workload all stay alive and take turns of a few steps. One that waits is
suspended, so that its background work falls into its own turns. A pair is some turns of a tool, and the plain turns
between them. Cells give the median of the pairs, and their range.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from commands import OPSCOPE, answer
from peers import PEERS

HERE = Path(__file__).parent
MODES = ("guard", "trace", "check")
WITHOUT_COMPILER = ("guard, Python tap", "trace, Python tap")
TURN_SECONDS, TURNS_IN_A_PAIR = 0.15, 4
MOST_PEER_PAIRS = 3  # of one turn each: some peers take seconds a step
LONGER = 10
CHECK_OVER_TRACE = 2
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.15, 150e6
# The state that opscope leaves glibc's allocator in under PyTorch. It also speeds up a plain run, so all get it.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(31 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(62 * 2**20)}


class Workload(NamedTuple):
    command: str
    guard: float | None = None  # the targets
    trace: float | None = None
    runs_long: bool = False  # its steps are so short that anything which grows with them would show

    @property
    def is_pytorch(self):
        return not self.command.startswith(("tf_", "jax_"))


WORKLOADS = {
    "torch-transformer": Workload("torch_steps.py transformer", 1.03, 1.15),
    "torch-cnn": Workload("torch_steps.py cnn", 1.05, 1.25),
    "torch-small": Workload("torch_steps.py small", 1.25, 2.0, runs_long=True),
    "torch-llama-train": Workload("llama_steps.py train", 1.25, 2.0, runs_long=True),
    "torch-llama-generate": Workload("llama_steps.py generate", 1.3, 2.0, runs_long=True),
    "torch-loaded": Workload("torch_steps.py loaded"),
    "torch-masked": Workload("torch_steps.py masked"),
    "torch-distilgpt2": Workload("gpt2_steps.py"),
    "tf-transformer-eager": Workload("tf_steps.py transformer eager"),
    "tf-transformer-graph": Workload("tf_steps.py transformer graph", 1.05, 1.15),
    "tf-transformer-xla": Workload("tf_steps.py transformer xla", 1.05, 1.15),
    "tf-small-eager": Workload("tf_steps.py small eager"),
    "tf-small-graph": Workload("tf_steps.py small graph", 1.3, runs_long=True),
    "tf-small-xla": Workload("tf_steps.py small xla", 1.3),
    "jax-transformer": Workload("jax_steps.py transformer", 1.05, 1.2),
    "jax-small": Workload("jax_steps.py small", 1.3, runs_long=True),
}
COLUMNS = ["Workload", "Tool", "Step", "Target", f"After {LONGER}x the steps", "Peak MB", "Limit", "Bytes an op"]


class Contestant:
    """One process of a workload. If it ends early, it has `failed` and takes no more turns."""

    def __init__(self, tool, workload, folder):
        self.tool, self.failed, self.last_turn, self.steps = tool, False, None, 0
        self._output, self._log = Path(folder, tool), Path(folder, f"{tool}.log")
        script, *arguments = workload.command.split()
        mode = tool.partition(",")[0]
        verb = ["check"] if mode == "check" else ["run", "--mode", mode]
        launcher = [*OPSCOPE, *verb, "-o", self._output] if mode in MODES else [sys.executable]
        settings = ALLOCATOR_SETTINGS if workload.is_pytorch else {}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*launcher, HERE / "turns.py", tool, self._output, HERE / "workloads" / script, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | settings | ({"OPSCOPE_TAP": "python"} if tool in WITHOUT_COMPILER else {}),
            )

    def await_turn(self):
        if not (line := self._process.stdout.readline()):
            if self.tool in ("plain", *MODES):
                raise SystemExit(f"the {self.tool} run failed:\n{self._log.read_text()}")
            self.failed = True
            return None
        self._process.send_signal(signal.SIGSTOP)
        self.last_turn = json.loads(line)
        self.steps += self.last_turn["steps"]
        return self.last_turn

    def take_turn(self, seconds=TURN_SECONDS):
        if self.failed:
            return None
        print(seconds, file=self._process.stdin, flush=True)
        self._process.send_signal(signal.SIGCONT)
        return self.await_turn()

    def end(self):
        if self._process.returncode is None:
            self._process.send_signal(signal.SIGCONT)
            self._process.communicate()

    def bytes_per_op(self):
        return sum(path.stat().st_size for path in self._output.rglob("*.parquet")) / answer("ri", self._output)["ops"]


def time_pairs(plain, others, pairs, turns, clock):
    """By tool, the seconds a step in each pair."""
    everyone = [plain, *others]
    seconds = {contestant.tool: [] for contestant in everyone}
    for _ in range(pairs if others else 0):
        taken = {contestant: [] for contestant in everyone}
        for _ in range(turns):
            everyone.reverse()  # which cancels a steady drift
            for contestant in everyone:
                taken[contestant].append(contestant.take_turn())
        for contestant, own in taken.items():
            if not contestant.failed:
                seconds[contestant.tool].append(sum(turn[clock] for turn in own) / sum(turn["steps"] for turn in own))
    return seconds


def ratios_of(seconds):
    return {tool: [own / plain for own, plain in zip(times, seconds["plain"])] for tool, times in seconds.items()}  # noqa: B905


def spread(values, unit="x"):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})" if values else ""


def against(value, limit, text):
    return f"{text}, {'met' if value <= limit else 'MISSED'}"


def measure(name, tools, options):
    """The rows of one workload."""
    workload, late = WORKLOADS[name], {}
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as running:
            plain, *others = everyone = [Contestant(tool, workload, folder) for tool in ("plain", *tools)]
            for contestant in everyone:
                running.callback(contestant.end)
            for contestant in everyone:
                contestant.await_turn()
            peers = [contestant for contestant in others if contestant.tool not in MODES]
            ours = [contestant for contestant in others if contestant not in peers]
            ratios = ratios_of(time_pairs(plain, peers, min(options.pairs, MOST_PEER_PAIRS), 1, options.clock))
            seconds = time_pairs(plain, ours, options.pairs, TURNS_IN_A_PAIR, options.clock)
            ratios |= ratios_of(seconds)
            if workload.runs_long and not options.short:
                modes = [contestant for contestant in ours if contestant.tool in MODES]
                run_on(modes)
                late = ratios_of(time_pairs(plain, modes, options.pairs, TURNS_IN_A_PAIR, options.clock))
        milliseconds = [
            1000 * value for value in seconds["plain"] or [plain.last_turn["wall"] / plain.last_turn["steps"]]
        ]
        yield [
            f"`{name}`",
            "plain",
            spread(milliseconds, " ms"),
            "",
            "",
            f"{plain.last_turn['peak'] / 1e6:.0f}",
            "",
            "",
        ]
        goals = {"guard": workload.guard, "trace": workload.trace}
        goals["check"] = round(CHECK_OVER_TRACE * statistics.median(ratios["trace"]), 2) if "trace" in ratios else None
        for own in others:
            yield row(goals.get(own.tool), own, plain.last_turn, ratios[own.tool], late.get(own.tool))


def run_on(contestants):
    """Until pairs as many as the first would end a run that is `LONGER` times as long."""
    for contestant in contestants:
        goal = (LONGER - 1) * contestant.steps
        while contestant.steps < goal:
            contestant.take_turn(1)


def row(goal, contestant, plain_turn, ratios, late_ratios):
    tool = contestant.tool
    if contestant.failed:
        return ["", tool, "fails", *[""] * 5]
    peak, target, limit = contestant.last_turn["peak"], "", ""
    if tool in MODES:
        if goal:
            target = against(round(statistics.median(ratios), 2), goal, f"{goal}x")
        most = plain_turn["peak"] * MEMORY_FACTOR + MEMORY_ALLOWANCE + (plain_turn["state"] if tool == "guard" else 0)
        limit = against(peak, most, f"{most / 1e6:.0f}")
    size = f"{contestant.bytes_per_op():.1f}" if tool == "trace" else ""
    return ["", tool, spread(ratios), target, spread(late_ratios), f"{peak / 1e6:.0f}", limit, size]


def tools_for(name):
    framework = name.partition("-")[0]
    return [*MODES, *(WITHOUT_COMPILER if framework == "torch" else ()), *PEERS[framework]]


def main():
    every_tool = list(dict.fromkeys(tool for name in WORKLOADS for tool in tools_for(name)))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[""], help=f"the start of any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--tools", nargs="+", choices=every_tool, default=every_tool)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall", help="cpu is steadier on a busy machine")
    parser.add_argument("--short", action="store_true", help="leave out the longer runs")
    options = parser.parse_args()
    if not (names := [name for name in WORKLOADS if name.startswith(tuple(options.rows))]):
        parser.error(f"no workload starts with {' or '.join(options.rows)}")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in names:
        for cells in measure(name, [tool for tool in tools_for(name) if tool in options.tools], options):
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

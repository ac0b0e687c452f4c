"""Time a TensorFlow step under `opscope run`, and under TensorFlow's own two tools, over its plain time."""

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

from overhead import seconds_per_step, spread

WORKLOAD = Path(__file__).parent / "workloads" / "tf_steps.py"
WITH_TOOL = """
import os, runpy, sys, tensorflow as tf
folder, sys.argv = sys.argv[1], sys.argv[2:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
tf.debugging.{}
runpy.run_path(sys.argv[0], run_name="__main__")
"""
TOOLS = {
    "opscope": ["-m", "opscope", "run", "-o"],
    "dump, FULL_HEALTH": ["-c", WITH_TOOL.format('experimental.enable_dump_debug_info(folder, "FULL_HEALTH")')],
    "check_numerics": ["-c", WITH_TOOL.format("enable_check_numerics()")],
}


def seconds_with(tool, arguments):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return seconds_per_step(*TOOLS[tool], folder, WORKLOAD, *arguments)
        except subprocess.CalledProcessError:
            if tool == "opscope":
                raise
            return None


def main():
    every = [f"{model}-{mode}" for model in ("transformer", "small") for mode in ("eager", "graph", "xla")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=every)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--peer-pairs", type=int, default=5, help="of those, how many also time TensorFlow's tools")
    options = parser.parse_args()
    print(f"| Workload | Plain step | {' | '.join(TOOLS)} |\n|---|---|---|---|---|")
    for workload in options.workloads:
        plains, ratios = [], {tool: [] for tool in TOOLS}
        for pair in range(options.pairs):
            plains.append(seconds_per_step(WORKLOAD, *workload.split("-")))
            for tool in TOOLS if pair < options.peer_pairs else ["opscope"]:
                if seconds := seconds_with(tool, workload.split("-")):
                    ratios[tool].append(seconds / plains[-1])
        cells = [spread(own) if own else "fails" if options.peer_pairs else "" for own in ratios.values()]
        print(f"| `{workload}` | {statistics.median(plains) * 1000:.1f} ms | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Time a step of each workload under `opscope run` over its plain time, as the median of interleaved pairs."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOAD = Path(__file__).parent / "workloads" / "torch_steps.py"


# The state that opscope leaves glibc's allocator in, which would also speed up the plain run.
SAME_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(31 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(62 * 2**20)}


def seconds_per_step(*command, **environment):
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, check=True, env=os.environ | environment)
    return float(done.stdout.split()[-1])


def one_round(workload):
    plain = seconds_per_step(WORKLOAD, workload)
    with tempfile.TemporaryDirectory() as folder:
        recorded = seconds_per_step("-m", "opscope", "run", "-o", folder, WORKLOAD, workload)
    return plain, recorded / plain, recorded / seconds_per_step(WORKLOAD, workload, **SAME_ALLOCATOR)


def spread(ratios):
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "small"])
    parser.add_argument("--pairs", type=int, default=7)
    arguments = parser.parse_args()
    print("| Workload | Plain step | Recorded over plain | Over plain with the same allocator |\n|---|---|---|---|")
    for workload in arguments.workloads:
        plain, ratios, strict = zip(*(one_round(workload) for _ in range(arguments.pairs)), strict=True)
        print(
            f"| `{workload}` | {statistics.median(plain) * 1000:.1f} ms | {spread(ratios)} | {spread(strict)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Time a step of each workload under `opscope run` over its plain time, as the median of interleaved pairs."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOAD = Path(__file__).parent / "workloads" / "torch_steps.py"


def seconds_per_step(*command: object) -> float:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def pair(workload: str) -> tuple[float, float]:
    plain = seconds_per_step(WORKLOAD, workload)
    with tempfile.TemporaryDirectory() as folder:
        return plain, seconds_per_step("-m", "opscope", "run", "-o", folder, WORKLOAD, workload) / plain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["transformer", "cnn", "small"])
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    print("| Workload | Plain step | Recorded over plain | Range |\n|---|---|---|---|")
    for workload in arguments.workloads:
        plain, ratios = zip(*(pair(workload) for _ in range(arguments.pairs)), strict=True)
        cells = f"{statistics.median(plain) * 1000:.1f} ms | {statistics.median(ratios):.2f}x"
        print(f"| `{workload}` | {cells} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)


if __name__ == "__main__":
    main()

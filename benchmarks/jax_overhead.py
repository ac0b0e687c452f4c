"""Time a jitted JAX step under `opscope run`, and under `checkify`, over its plain time, in interleaved rounds."""

import argparse
import statistics
import tempfile
from pathlib import Path

from overhead import seconds_per_step, spread

WORKLOAD = Path(__file__).parent / "workloads" / "jax_steps.py"
# As a user would edit the script: the step returns an error too, which is thrown after each call.
WITH_CHECKIFY = """
import os, runpy, sys, jax
from jax.experimental import checkify

def checked(function, jit=jax.jit):
    compiled = jit(checkify.checkify(function, errors=checkify.float_checks))
    def call(*arguments):
        error, results = compiled(*arguments)
        error.throw()
        return results
    return call

jax.jit, sys.argv = checked, sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def one_round(workload):
    with tempfile.TemporaryDirectory() as folder:
        recorded = seconds_per_step("-m", "opscope", "run", "-o", folder, WORKLOAD, workload)
    plain = seconds_per_step(WORKLOAD, workload)
    return plain, recorded / plain, seconds_per_step("-c", WITH_CHECKIFY, WORKLOAD, workload) / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["transformer", "small"])
    parser.add_argument("--pairs", type=int, default=7)
    options = parser.parse_args()
    print("| Workload | Plain step | opscope | checkify |\n|---|---|---|---|")
    for workload in options.workloads:
        plain, ours, theirs = zip(*(one_round(workload) for _ in range(options.pairs)), strict=True)
        print(
            f"| `{workload}` | {statistics.median(plain) * 1000:.2f} ms | {spread(ours)} | {spread(theirs)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

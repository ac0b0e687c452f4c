"""Records one framework's program twice, and its refactored copy with each planted bug and with none."""

import importlib
import sys
from pathlib import Path

import opscope

sys.path.insert(0, str(Path(__file__).parent))
framework, mode = sys.argv[1:]
before, after = (importlib.import_module(f"{framework}_{name}") for name in ("before", "after"))
options = {"wrap": lambda function: function} if mode == "eager" and framework != "torch" else {}
if framework == "jax":
    before.jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the time

runs = {"before": (before, None), "again": (before, None), "after": (after, None)}
runs |= {bug: (after, bug) for bug in ("epsilon", "eval", "reshape", "axis")}
for name, (program, bug) in runs.items():
    with opscope.record(name, detail="stats"):
        program.main(bug, **options)

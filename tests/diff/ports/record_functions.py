"""Records the named functions of one framework, or all of them. JAX's are recorded with their slips too."""

import importlib
import sys
from pathlib import Path

import opscope

sys.path.insert(0, str(Path(__file__).parent))
framework, *names = sys.argv[1:]
functions = importlib.import_module(f"{framework}_functions").FUNCTIONS
for name in names or functions:
    for suffix, arguments in {"": ()}.items() if framework == "torch" else {"": [False], "-slip": [True]}.items():
        with opscope.record(name + suffix, detail="stats"):
            functions[name](*arguments)
if framework == "jax" and not names:
    with opscope.record("gelu-health"):
        functions["gelu"](False)
    with opscope.record("learning_rate-short", detail="stats"):
        functions["learning_rate"](False, steps=1)

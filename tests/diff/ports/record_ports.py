"""Records each variant of one model into a folder of its name, and keeps its result beside that."""

import importlib
import sys
from pathlib import Path

import numpy as np

import opscope

sys.path.insert(0, str(Path(__file__).parent))
name, mode, *variants = sys.argv[1:]
model = importlib.import_module(f"{name}_model")
options = {"wrap": lambda function: function} if mode == "eager" and name != "torch" else {}
for variant in variants:
    with opscope.record(variant, detail="stats"):
        result = model.main(variant, **options)
    np.save(variant, result)

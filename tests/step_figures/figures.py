"""What the programs here share. Each trains a line for a few steps, of which one has a batch that overflows."""

import json
from pathlib import Path

import numpy as np

import opscope

STEPS, BAD_STEP, FIRST_SCALE = 6, 3, 1024.0
WEIGHTS = np.array([[0.5], [-1], [2]], "float32")


def batch(step):
    return np.arange(6, dtype="float32").reshape(2, 3) * (3e17 if step == BAD_STEP else step + 1)


def rate(step):
    return 1e-3 * 0.5**step


def record_all(*programs):
    """A program returns its last weights, which guard mode may not change."""
    weights = {}
    for program in programs:
        weights[f"{program.__name__}-plain"] = np.asarray(program()).tolist()
        for mode in ("trace", "guard"):
            with opscope.record(f"{program.__name__}-{mode}", mode=mode):
                result = program()
            weights[f"{program.__name__}-{mode}"] = np.asarray(result).tolist()
    Path("weights.json").write_text(json.dumps(weights))

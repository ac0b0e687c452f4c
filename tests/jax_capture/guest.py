"""What a healthy program exports and which signals reach it, plainly and in both modes, into outcomes.json."""

import json
import mmap
import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import pjit

import opscope
from opscope.capture.session import Session
from opscope.capture.sources import OWN_FOLDER

PATCHED = ["_run_python_pjit", "_infer_input_type"]  # on the releases that have them


class Preempted(Exception):
    pass


def handler(*_):
    raise Preempted


def exported():
    def descend(w):
        gradient_of = jax.grad(lambda w: jax.jit(jnp.sum, inline=True)(w * w))
        w = lax.while_loop(lambda w: w[0] > 1, lambda w: w - gradient_of(w), w)
        return lax.scan(lambda w, _: (w - gradient_of(w), None), w - gradient_of(w), length=2)[0]

    step, w = jax.jit(descend), jnp.ones(3)
    result, lowered = step(w), step.lower(w)
    written = [
        lowered.as_text(debug_info=True).encode(),
        jax.export.export(step)(w).mlir_module_serialized,
        pickle.dumps([vars(pjit).get(name) for name in PATCHED]),  # which cloudpickle reaches from `step`
        pickle.dumps([result, jax.random.key(0)]),
    ]
    marks = [mark for mark in (OWN_FOLDER, "opscope.") for data in written if mark.encode() in data]
    return {"marks": marks, "text": lowered.as_text(), "result": result.tolist()}


def interrupted():
    calls, reached = [], []

    def noisy(x):
        jax.debug.callback(lambda: calls.append(1))
        return jnp.sqrt(x)

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name == function and frame.f_code.co_filename.startswith(OWN_FOLDER):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    for function, run in [
        ("summarize", lambda: jnp.sqrt(2.0)),
        ("_marks_of", lambda: jax.jit(lambda x: x + 1)(1.0)),
        ("whole", lambda: jax.jit(lambda x: x + 2)(1.0)),
        ("_compute", lambda: jax.jit(noisy)(-1.0)),
        ("_reader", lambda: np.asarray(jnp.sqrt(-jnp.ones(2)))),
    ]:
        try:
            sys.setprofile(profile)
            run()
        except Preempted:
            reached.append(function)
        sys.setprofile(None)
    return {"reached": reached, "calls": len(calls)}


def unmapped():
    memory = mmap.mmap(-1, 2**20)
    total = jax.device_put(np.ndarray(2**18, "float32", memory)).sum().block_until_ready()
    memory.close()
    return str(float(total / total))


signal.signal(signal.SIGUSR1, handler)
outcomes = {"plain": exported()}
for name, program, options in [
    *((mode, exported, {"mode": mode}) for mode in ("trace", "guard")),
    *((f"{mode}-signals", interrupted, {"mode": mode}) for mode in ("trace", "guard")),
    ("held", unmapped, {"mode": "guard", "detail": "stats"}),
    ("late", unmapped, {}),
]:
    os.environ["OPSCOPE_CPU_AS_ACCELERATOR"] = "1" if name == "late" else ""
    with opscope.record(name, **options):
        outcomes[name] = program()
        Session.active.close(None)  # or leaving the block would start a process to print the answer
Path("outcomes.json").write_text(json.dumps(outcomes))

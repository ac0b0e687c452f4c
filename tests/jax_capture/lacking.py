"""Records a fault while JAX lacks one private name. Run as `lacking.py MODULE:PATH`; it prints what it found as JSON.

Unlike a release that has dropped the name, this one needs it, and so gets it back once opscope has looked for it.
"""

import contextlib
import importlib
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import opscope
from opscope.capture.session import Session
from opscope.capture.stop import Stop


def delete(name, put_back):
    module, path = name.split(":")
    *outer, last = path.split(".")
    owner = importlib.import_module(f"jax._src.{module}")
    for attribute in outer:
        owner = getattr(owner, attribute)
    if last in vars(owner):
        put_back.callback(setattr, owner, last, vars(owner)[last])
        delattr(owner, last)


def functions_of_jax():
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "jax"]
    return {(id(module), name): own for module in modules for name, own in vars(module).items() if callable(own)}


def train(found):
    gradient_of = jax.jit(jax.grad(lambda w, x: jnp.sqrt(x * w).sum()))  # singular
    w = jax.device_put(np.ones(2, "float32"))
    try:
        with jax.debug_infs(True):
            found["doubled"] = (w * 2).tolist()
        for x in np.float32([[4, 4], [0, 4], [4, 4]]):
            w = w - gradient_of(w, x) / 2
    finally:
        found["w"] = str(w.tolist())


for preloaded in [name for name in sys.modules if name.startswith("opscope.capture.jax")]:
    del sys.modules[preloaded]
with contextlib.ExitStack() as put_back:
    delete(sys.argv[1], put_back)
    before, found = functions_of_jax(), {}
    with contextlib.suppress(AttributeError):  # without an essential name, `record` tries again
        found["names"] = list(importlib.import_module("opscope.capture.jax.private").NAMES)
        put_back.close()
    with opscope.record("recording"):
        now = functions_of_jax()
        found["is_patched"] = any(now[key] is not own for key, own in before.items())
        put_back.close()
        with contextlib.suppress(Stop):
            train(found)
        Session.active.close(None)  # or leaving the block would start a process to print the answer
print(json.dumps(found))

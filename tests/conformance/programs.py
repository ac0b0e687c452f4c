"""Programs that every adapter must see alike. Run as `programs.py FRAMEWORK MODE`, it records each in its own folder.

A dialect file gives the framework's own functions under common names, so the lines here are the user's lines.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import opscope
from opscope.capture.arrays.values import summarize

sys.path.insert(0, str(Path(__file__).parent))
from common import MODE, NOTES, record, xp

INF = float("inf")
START = np.array([0.5, 1.0, 1.5], "float32")


def batches(spoiled=None, at=2):
    data = np.arange(1, 25, dtype="float32").reshape(4, 2, 3) / 8
    if spoiled is not None:
        data[at, 1, 2] = spoiled
    return data


def train(loss, data):
    trainer, losses = xp.Trainer(loss, START, MODE), []
    for rows in data:
        batch = xp.array(rows)  # entry
        losses.append(float(trainer.step(batch)))
    return {"losses": losses, "weights": trainer.weights()}


def log_loss(w, x):
    logs = xp.log(x)  # log
    return xp.mean(logs * w * w)


def root_loss(w, x):
    roots = xp.sqrt(x * x * w * w)  # sqrt
    return xp.mean(roots)


def attention_loss(w, x):
    scores = xp.where(x > 0, x * w, -INF)
    attention = xp.softmax(scores)  # softmax
    return xp.mean(attention * x)


def missing_loss(w, x):
    known = xp.where(xp.isnan(x), 0.0, x)
    return xp.mean(known * w * w)


def decoy_loss(w, x):
    harmless = xp.log(x - 9)
    cleaned = xp.where(x > 9, harmless, x)
    large = xp.exp(cleaned * -40)  # exp
    return xp.mean(large * w)


def lowest_loss(w, x):
    scores = xp.where(x > 2.9, x * w, float(np.finfo("float32").min))
    return xp.mean(xp.softmax(scores) * x)


def masked_row():
    data = batches()
    data[1, 0] = 0
    return train(attention_loss, data)


def choose():
    def best(x):
        shares = x / xp.total(x - x)  # division
        return xp.argmax(shares[0] * 0)

    return int(xp.function(best, MODE)(xp.array(batches()[0])))


def read_out():
    def ratio(x):
        return xp.total(x * 0) / xp.total(x * 0)  # ratio

    value = float(xp.function(ratio, MODE)(xp.array(batches()[0])))
    return {"went_on": str(value)}


def grow():
    def times_eight(x):
        return x * 8  # growth

    step, x = xp.function(times_eight, MODE), xp.array(np.full(1000, 1e35, "float32"))
    for _ in range(6):
        x = step(x)
        x.tolist() if hasattr(x, "tolist") else x.numpy()
        opscope.step()


def allowed():
    with opscope.allow():
        return read_out()


def heard(name):
    def on_value(info, array):
        NOTES.setdefault(name, []).append([info.name, info.step, info.min, None if array is None else array.tolist()])

    return on_value


def healthy():
    return train(log_loss, batches())


def long_loss(w, x):
    for _ in range(20):
        x = xp.sqrt(x * 2.0)
    return xp.mean(x * w)


def count_looks():
    """How often TensorFlow's or JAX's adapter has a value on the host, which on an accelerator takes a wait."""
    looks = []
    sys.setprofile(lambda frame, event, _: event == "call" and frame.f_code is summarize.__code__ and looks.append(1))
    try:
        train(long_loss, batches())
    finally:
        sys.setprofile(None)
    return len(looks)


IN_EVERY_WAY = {
    "healthy": (healthy, {}),
    "log_of_zero": (lambda: train(log_loss, batches(0)), {}),
    "keep_going": (lambda: train(log_loss, batches(0)), {"keep_going": True}),
    "singular_gradient": (lambda: train(root_loss, batches(0)), {}),
    "mask": (lambda: train(attention_loss, batches(0)), {}),
    "masked_row": (masked_row, {}),
    "lowest_mask": (lambda: train(lowest_loss, batches()), {}),
    "bad_data": (lambda: train(log_loss, batches(np.nan)), {}),
    "missing_data": (lambda: train(missing_loss, batches(np.nan)), {}),
    "decoy": (lambda: train(decoy_loss, batches(-3)), {}),
    "choice": (choose, {}),
    "read_out": (read_out, {}),
    "sum_overflows_first": (grow, {}),
    "allowed": (allowed, {}),
    "window": (healthy, {"steps": "1:3"}),
}
GUARDED = {
    "watch": (lambda: train(log_loss, batches(0)), {"watch": opscope.Watch(op="(?i)log$"), "detail": "stats"}),
    "fault_outside_window": (lambda: train(log_loss, batches(0, at=3)), {"steps": ":3"}),
}
TRACED = {
    "stats": (healthy, {"detail": "stats"}),
    "watch": (healthy, {"watch": opscope.Watch(op="(?i)log$"), "on_value": heard("watched")}),
    "summary": (healthy, {"watch": opscope.Watch(op="(?i)log$", keep="summary"), "on_value": heard("summarised")}),
    "denied": (healthy, {"watch": opscope.Watch(op="(?i)(log|mul)", dtype="float", deny_op="(?i)mul")}),
    "callbacks": (
        healthy,
        {
            "on_op": lambda op: NOTES.setdefault("ops", []).append([op.op.lower(), op.line, op.step]),
            "on_step": lambda step: NOTES.setdefault("steps", []).append(step),
        },
    ),
}

NOTES["plain"] = healthy()
for name, (program, options) in (IN_EVERY_WAY | TRACED).items():
    record(name, program, options)
for name, (program, options) in (IN_EVERY_WAY | GUARDED).items():
    record(f"guard-{name}", program, options | {"mode": "guard"})
if MODE == "eager":
    record("looks", count_looks, {})
    os.environ["OPSCOPE_CPU_AS_ACCELERATOR"] = "1"
    for name, (program, options) in (IN_EVERY_WAY | {"looks": (count_looks, {})}).items():
        record(f"batched-{name}", program, options)
Path("notes.json").write_text(json.dumps(NOTES))

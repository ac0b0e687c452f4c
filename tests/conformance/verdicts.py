"""A program on each side of each rule of "Harm" and "The origin" in docs/how-it-works.md."""

import json
import math
import os
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parent))
from common import MODE, NOTES, record, xp

INF = float("inf")
START = np.array([0.5, 1.0, 1.5], "float32")
LEFT = {}  # what a program's `finally` block finds
KEPT = []  # its state, which outlives it as a script's variables do


def batches(plan):
    """A batch for each letter. An `x` has no logarithm, and a `z` has one zero."""
    rows = {".": [2, 3, 4], "x": [-2, -3, -4], "z": [2, 0, 4], "n": [2, math.nan, 4]}
    return [np.array(rows[letter], "float32") for letter in plan]


def log_loss(w, x):
    logs = xp.log(x)  # log
    return xp.mean(logs * w * w)


def root_loss(w, x):
    return xp.mean(xp.sqrt(x * w * w))  # sqrt


def offset_loss(w, x):
    """Its gradient is always finite."""
    return xp.mean(w * w) + xp.mean(xp.log(x))  # offset


def train(loss, plan, **options):
    trainer = xp.Trainer(loss, START, MODE, **options)
    try:
        for rows in batches(plan):
            LEFT["steps"] = LEFT.get("steps", 0) + 1
            trainer.step(xp.array(rows))
    finally:
        LEFT["values"] = trainer.weights()


def no_update():
    differentiate, w = xp.with_gradient(log_loss, MODE), xp.array(START)
    for rows in batches(".x.."):
        differentiate(w, xp.array(rows))


def skipped_batches(plan):
    trainer, evaluate, w = xp.Trainer(log_loss, START, MODE), xp.function(log_loss, MODE), xp.array(START)
    for rows in batches(plan):
        x = xp.array(rows)
        if xp.isnan(evaluate(w, x)):  # batch test
            continue
        trainer.step(x)


def skipped_updates(plan):
    differentiate, w = xp.with_gradient(log_loss, MODE), xp.array(START)
    for rows in batches(plan):
        LEFT["steps"] = LEFT.get("steps", 0) + 1
        loss, gradient = differentiate(w, xp.array(rows))
        if math.isfinite(float(loss)):  # number test
            w = w - 0.1 * gradient


def only_warned():
    differentiate, w = xp.with_gradient(log_loss, MODE), xp.array(START)
    for rows in batches(".x.."):
        loss, gradient = differentiate(w, xp.array(rows))
        if math.isnan(float(loss)):
            print("the loss is not a number")
        w = w - 0.1 * gradient


def unless_bad(gradient):
    return xp.where(xp.every(xp.isfinite(gradient)), 0.1 * gradient, 0.0)  # update test


def cleaned(gradient):
    return 0.1 * xp.where(xp.isfinite(gradient), gradient, 0.0)  # cleaning


def refused_proposal():
    differentiate, position, x = xp.with_gradient(wall, MODE), xp.array(START), xp.array(START)
    for size in (0.01, 2.0, 0.01):
        proposal = position
        for _ in range(3):
            energy, gradient = differentiate(proposal, x)
            proposal = proposal - size * gradient
        if xp.isnan(energy):  # proposal test
            continue
        position = proposal


def wall(w, x):
    return xp.total(xp.sqrt(w) * x)


def metrics():
    ratio = xp.function(lambda x: xp.total(x) / xp.total(x), MODE)  # ratio
    return [float(ratio(xp.array(START * scale))) for scale in (1, 0, 2)]


def filtered_metric():
    ratio, kept = xp.function(lambda x: xp.total(x) / xp.total(x), MODE), []
    for scale in (1, 0, 2):
        value = float(ratio(xp.array(START * scale)))
        if not math.isnan(value):  # metric test
            kept.append(value)


def running(old, x):
    return 0.5 * old + xp.sqrt(x)  # statistic


def with_state(then, plan="..x..."):
    """`then` is done with the state after the batch that spoils it."""
    trainer, state = xp.Trainer(lambda w, x: xp.mean(w * w * x), START, MODE), xp.State(START, running, MODE)
    KEPT.append(state)
    try:
        for letter, rows in zip(plan, batches(plan), strict=True):
            LEFT["steps"] = LEFT.get("steps", 0) + 1
            x = xp.array(rows)
            trainer.step(x)
            state.fold(x)
            if letter == "x":
                then(state)
    finally:
        if plan[-1] != "x":
            LEFT["values"] = state.values()


def repair(state):
    state.assign(xp.where(xp.isnan(state.value), 0.0, state.value))


def stored_mask():
    prior = xp.State(START, running, MODE)
    train(log_loss, "..")
    prior.assign(xp.log(xp.array(np.float32([1, 0, 1]))))
    KEPT.append(prior)


class Prior:
    def __init__(self):
        self.odds = xp.State(START, running, MODE)
        self.odds.assign(1 / xp.array(np.float32([1, 0, 1])))


def initial_state():
    KEPT.append(Prior())
    train(log_loss, "..")


def infinite_start():
    best = xp.State(START, running, MODE)
    best.assign(1 / xp.array(np.float32([1, 0, 1])))
    KEPT.append(best)
    train(log_loss, "..")


def ends_on_a_tensor():
    roots = xp.function(lambda x: xp.sqrt(x), MODE)(xp.array(START - 1))  # ending
    if not xp.every(xp.isfinite(roots)):
        sys.exit(2)


def ends_for_another_reason():
    x = xp.array(START - 1)
    roots = xp.function(lambda x: xp.where(x > 0, xp.sqrt(x), 0.0), MODE)(x)
    if xp.every(xp.isfinite(roots)):
        sys.exit(0)


def normalised(x):
    squares = xp.total(x * x)  # squares
    return x / xp.sqrt(squares)


def logistic(x):
    return 1 / (1 + xp.exp(x))


def vanishing(body, dtype, scale):
    xp.function(body, MODE)(xp.cast(xp.array(START * scale), dtype))


def half_loss(factor):
    def loss(w, x):
        y = xp.cast(xp.cast(w, xp.half) * xp.cast(x, xp.half), xp.single)  # half
        return xp.mean(y) * factor if factor else xp.mean(y * 1e6)

    return loss


def sorted_by(is_used):
    x = xp.array(START - 1)
    order = xp.argsort(xp.sqrt(x))  # keys
    return float(xp.total(xp.take(x, order))) if is_used else None


def computed_mask_loss(w, x):
    bias = xp.log(x * 0)  # computed mask
    return xp.mean(xp.softmax(w + bias) * x)


def two_sources_loss(w, x):
    first = xp.sqrt(x)
    known = xp.where(x > 0, first, 0.0)
    second = xp.log(x)  # second source
    return xp.mean((first + second + known) * w)


def commented_data():
    trainer = xp.Trainer(log_loss, START, MODE)
    for rows in batches("..n"):
        trainer.step(xp.array(rows))  # commented: these never hold float("nan") or np.inf


def through_a_number():
    trainer = xp.Trainer(log_loss, START, MODE)
    scale = float(xp.total(xp.sqrt(xp.array(START - 1))))  # left as a number
    trainer.step(xp.array(START) * scale)


def read_mask():
    return float(xp.total(xp.where(xp.array(START) > 1, xp.array(START), -INF)[0]))


def only_compared():
    return bool(xp.total(xp.sqrt(xp.array(START - 1))) > 0)  # compared


IN_EVERY_MODE = {
    "untested_loss": lambda: train(log_loss, "..x.."),
    "untested_gradient": lambda: train(root_loss, "..z.."),
    "finite_gradient": lambda: train(offset_loss, "..x.."),
    "no_update": no_update,
    "only_warned": only_warned,
    "skipped_batches": lambda: skipped_batches(".x..x"),
    "skipped_updates": lambda: skipped_updates(".x..x."),
    "skipped_inside": lambda: train(root_loss, ".z..zz.", change=unless_bad),
    "cleaned": lambda: train(root_loss, "." + 9 * "z", change=cleaned),
    "refused_proposal": refused_proposal,
    "metric": metrics,
    "filtered_metric": filtered_metric,
    "seven_skips": lambda: train(root_loss, ".." + 7 * "z", change=unless_bad),
    "eight_skips": lambda: train(root_loss, ".z." + 8 * "z", change=unless_bad),
    "eight_zeroed": lambda: train(log_loss, ".." + 8 * "x", change=cleaned),
    "trains_again": lambda: train(root_loss, "." + 9 * "z" + ".", change=unless_bad),
    "repaired": lambda: with_state(repair),
    "reset": lambda: with_state(lambda state: state.assign(xp.array(START))),
    "used": lambda: with_state(lambda state: None),
    "saved": lambda: with_state(lambda state: (state.save("state"), repair(state))),
    "left": lambda: with_state(lambda state: None, "..x"),
    "ends_on_a_tensor": ends_on_a_tensor,
    "ends_for_another_reason": ends_for_another_reason,
    "overflow_matters": lambda: vanishing(normalised, xp.single, 1e20),
    "overflow_does_not": lambda: vanishing(logistic, xp.single, 100),
    "scaled_by_hand": lambda: train(half_loss(1e6), 9 * ".", change=unless_bad),
    "not_scaled": lambda: train(half_loss(None), 9 * ".", change=unless_bad),
    "computed_mask": lambda: train(computed_mask_loss, "."),
    "two_sources": lambda: train(two_sources_loss, ".x"),
}
# Compiling changes nothing about these, or they are long.
EAGER = {
    "hundred_skips": lambda: skipped_updates("." + 110 * "x"),
    "half_overflow": lambda: vanishing(normalised, xp.half, 300),
    "initial_state": initial_state,
    "infinite_start": infinite_start,
    "stored_mask": stored_mask,
    "indices_used": lambda: sorted_by(is_used=True),
    "indices_unused": lambda: sorted_by(is_used=False),
    "commented_data": commented_data,
    "through_a_number": through_a_number,
    "read_mask": read_mask,
    "only_compared": only_compared,
}

for way in ["", "guard-", "batched-"] if MODE == "eager" else ["", "guard-"]:
    os.environ["OPSCOPE_CPU_AS_ACCELERATOR"] = "1" if way == "batched-" else ""
    for name, program in (IN_EVERY_MODE | (EAGER if MODE == "eager" else {})).items():
        LEFT.clear()
        KEPT.clear()
        record(way + name, program, {"mode": "guard" if way == "guard-" else "trace"})
        NOTES[way + name] = {"went_on": way + name in NOTES, **LEFT}
Path("notes.json").write_text(json.dumps(NOTES))

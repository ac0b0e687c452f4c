"""Programs that are stopped, each in every way of recording. outcomes.json has what their `finally` blocks found."""

import json
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

import opscope
from opscope.capture.session import Session
from opscope.capture.stop import Stop

try:
    from flax import nnx
except ImportError:  # it uses private names of JAX, and can lag behind the newest release
    nnx = None

GOOD_STEPS = 2


def batches(count, good=GOOD_STEPS):
    """With `count` at `GOOD_STEPS`, the program ends just before the batch that would stop it."""
    rows = np.random.default_rng(0).uniform(1, 2, (4, 2, 3)).astype("float32")
    rows[good, 1] = 0
    return rows[: count - GOOD_STEPS + good]


def loss(params, x):
    """At a row of zeros it is finite, and the gradient of `w` is not."""
    return jnp.mean(jnp.sqrt(params["w"] * x)) * params["b"]


def start():
    return {"b": jnp.ones(()), "w": jnp.ones(3)}


def same(function, **_):
    return function


def with_optax(optimizer, *, whole=same, part=same):
    def update(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    def program(count):
        gradient_of, apply = part(jax.grad(loss)), part(update, donate_argnums=(0, 1))
        step = whole(lambda params, state, x: apply(params, state, gradient_of(params, x)), donate_argnums=(0, 1))
        state = start(), optimizer.init(start())
        yield lambda: state
        for x in batches(count):
            state = step(*state, x)

    return program


def by_hand(count):
    params, speed = start(), jax.tree.map(jnp.zeros_like, start())
    yield lambda: (params, speed)
    for x in batches(count):
        speed = jax.tree.map(lambda own, gradient: 0.9 * own + gradient, speed, jax.grad(loss)(params, x))
        params = jax.tree.map(lambda own, step: own - 0.01 * step, params, speed)


def last_step(count):
    """Nothing comes between the bad update and the `finally` block."""
    return by_hand(min(count, GOOD_STEPS + 1))


def renormalised(count):
    params = start()
    yield lambda: ()
    for x in batches(count):
        w = params["w"] - 0.01 * jax.grad(loss)(params, x)["w"]
        params["w"], w = w / jnp.linalg.norm(w), None


def with_nnx(count, wrap):
    model = nnx.Linear(3, 2, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    @wrap
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sqrt((model(x) ** 2).sum(1)).mean())(model))

    yield lambda: (nnx.state(model), optimizer.opt_state)
    for x in batches(count):
        step(model, optimizer, x)


def fit(count, good=GOOD_STEPS, **options):
    keras.utils.set_random_seed(0)
    length = keras.layers.Lambda(lambda x: jnp.sqrt((x * x).sum(1, keepdims=True)), output_shape=(1,))
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False), length])
    model.compile("adam", "mse", **options)
    model.optimizer.build(model.trainable_variables)
    yield lambda: [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    if len(rows := batches(count, good).reshape(-1, 3)):
        model.fit(rows, rows[:, :1], batch_size=2, shuffle=False, verbose=0)


def outcome(program, count):
    steps = program(count)
    state, stops = next(steps), 0
    try:
        try:
            next(steps, None)
        finally:
            values = [np.asarray(leaf).ravel().tolist() for leaf in jax.tree.leaves(state())]
            jnp.ones(2) * 2
        jnp.ones(2) * 3
    except Stop:
        stops += 1
    return {"values": [value for row in values for value in row], "stops": stops}


EAGER = {
    "adam": with_optax(optax.adamw(0.01)),
    "momentum": with_optax(optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.01, 0.9))),
    "by_hand": by_hand,
    "last_step": last_step,
    "nnx_eager": lambda count: with_nnx(count, same),
}
COMPILED = {
    "donated": with_optax(optax.adam(0.01), whole=jax.jit),
    "in_parts": with_optax(optax.adam(0.01), part=jax.jit),
    "nnx": lambda count: with_nnx(count, nnx.jit),
    "fit": fit,
    "first_batch": lambda count: fit(count, good=0),
    "short_execution": lambda count: fit(count, steps_per_execution=8),
}
if nnx is None:
    del EAGER["nnx_eager"], COMPILED["nnx"]
outcomes = {name: outcome(program, GOOD_STEPS) for name, program in (EAGER | COMPILED).items()}
for way, programs in [
    ("trace", COMPILED | {"lost": renormalised}),
    ("guard", EAGER | COMPILED),
    ("late", EAGER),
]:
    os.environ["OPSCOPE_CPU_AS_ACCELERATOR"] = "1" if way == "late" else ""
    for name, program in programs.items():
        with opscope.record(f"{way}-{name}", mode="guard" if way == "guard" else "trace"):
            session, found = Session.active, outcome(program, 4)
            session.close(None)  # or leaving the block would start a process to print the answer
        outcomes[f"{way}-{name}"] = found | {fact: session.facts.get(fact) for fact in ("restored", "spoilt")}
Path("outcomes.json").write_text(json.dumps(outcomes))

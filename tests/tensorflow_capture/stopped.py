"""Programs that are stopped, each in every way of recording. outcomes.json has what their `finally` blocks found."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import opscope
from opscope.capture.session import Session
from opscope.capture.stop import Stop

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
GOOD_STEPS = 2


def batches(count, spoiled=0.0, width=3):
    """With `count` at `GOOD_STEPS`, the program ends just before the batch that would stop it."""
    rows = np.random.default_rng(0).uniform(1, 2, (4, 2, width)).astype("float32")
    rows[GOOD_STEPS, 1] = spoiled
    return rows[:count]


class Length(keras.layers.Layer):
    """At a row of zeros its result is finite, and its gradient is not."""

    def call(self, x):
        return tf.sqrt(tf.reduce_sum(x * x, 1, keepdims=True))


def new_model(*first):
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(2, use_bias=False)
    return keras.Sequential([keras.Input([3]), *first, dense, Length(), keras.layers.Dense(1)], name="model")


def with_optimizer(wrap, model, rows, optimizer):
    optimizer.build(model.trainable_variables)

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    yield [*model.variables, *optimizer.variables]
    for x in rows:
        step(tf.constant(x))


def adam(wrap):
    return lambda count: with_optimizer(wrap, new_model(), batches(count), keras.optimizers.AdamW())


def statistics(count):
    model = new_model(keras.layers.BatchNormalization(name="norm", center=False))
    return with_optimizer(lambda step: step, model, batches(count, np.nan), keras.optimizers.SGD())


def by_hand(count, width=3):
    w, b = tf.Variable(tf.ones(width), name="w"), tf.Variable(1.0)
    yield [w, b]
    for x in batches(count, width=width):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(w * x)) * b
        for variable, gradient in zip([b, w], tape.gradient(loss, [b, w]), strict=True):
            variable.assign_sub(0.01 * gradient)


def last_step(count):
    """Nothing comes between the bad update and the `finally` block."""
    return by_hand(min(count, GOOD_STEPS + 1))


def fused_overflow(count):
    w, total = tf.Variable([1.0, 1.0], name="w"), tf.Variable([1.0, 1.0], name="total")
    yield [w, total]
    for scale in [1.0, 1.0, 1e25, 1.0][:count]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * scale)
        tf.raw_ops.ResourceApplyAdagrad(var=w.handle, accum=total.handle, lr=0.1, grad=tape.gradient(loss, w))


def fit(count, **options):
    model, rows = new_model(), batches(count).reshape(-1, 3)
    model.compile("adam", "mse", **options)
    model.optimizer.build(model.trainable_variables)
    yield [*model.variables, *model.optimizer.variables]
    model.fit(rows, rows[:, :1], batch_size=2, shuffle=False, verbose=0)


def mirrored(count, wrap):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        w = tf.Variable(tf.ones(3), name="w", aggregation=tf.VariableAggregation.MEAN)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.sqrt(w * x))
        w.assign_sub(0.01 * tape.gradient(loss, w))

    run = wrap(lambda x: strategy.run(step, (x,)))
    yield strategy.experimental_local_results(w)
    for x in batches(count):
        run(tf.constant(x))


def loaded(count):
    """The weights that it loads in the failing step are not that step's doing."""
    w, other = tf.Variable(tf.ones(3), name="w"), tf.Variable(tf.ones(3))
    yield [w, other]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sqrt(w - 1))
    gradient = tape.gradient(loss, w)
    other.assign(np.float32([5, np.nan, 7]))
    if count > GOOD_STEPS:
        w.assign_sub(gradient)


def in_session(_count):
    with tf.Graph().as_default() as graph:
        w = tf.compat.v1.get_variable("w", initializer=0.0)
        update, start = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(tf.sqrt(w)), w.initializer
    yield []
    session = tf.compat.v1.Session(graph=graph)
    session.run(start)
    session.run(update)


def outcome(program, count):
    steps = program(count)
    variables, stops = next(steps), 0
    try:
        try:
            next(steps, None)
        finally:
            values = [variable.numpy().ravel().tolist() for variable in variables]
            tf.function(tf.sqrt)(tf.constant(-1.0) * 2).numpy()
        tf.constant(1.0) + 1
    except Stop:
        stops += 1
    return {"values": [value for row in values for value in row], "stops": stops}


EAGER = {
    "adam": adam(lambda step: step),
    "statistics": statistics,
    "by_hand": by_hand,
    "large": lambda count: by_hand(count, width=70_000),
    "last_step": last_step,
    "fused_overflow": fused_overflow,
    "mirrored_eager": lambda count: mirrored(count, lambda step: step),
    "loaded": loaded,
}
COMPILED = {
    "function": adam(tf.function),
    "xla": adam(tf.function(jit_compile=True)),
    "fit": lambda count: fit(count, steps_per_execution=4),
    "mirrored": lambda count: mirrored(count, tf.function),
}
outcomes = {name: outcome(program, GOOD_STEPS) for name, program in (EAGER | COMPILED).items()}
for way, programs in [
    ("trace", COMPILED | {"session": in_session}),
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

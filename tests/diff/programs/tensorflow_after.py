"""tensorflow_before.py with everything renamed and moved, and with casts, views and logging added."""

import numpy as np
import tensorflow as tf


def rescale(hidden, floor):
    power = tf.reduce_mean(hidden * hidden, axis=-1, keepdims=True)
    shifted = power + floor  # epsilon
    return hidden / tf.sqrt(shifted)


def network(bug, weights, batch, is_training):
    batch = tf.cast(tf.cast(tf.identity(batch), "float64"), "float32")
    hidden = rescale(batch @ weights, 0.3 if bug == "epsilon" else 1e-5)
    heads = tf.reshape(hidden, (4, 4, 2) if bug == "reshape" else (4, 2, 4))  # reshape
    if bug != "reshape":
        heads = tf.transpose(heads, (0, 2, 1))
    centre = tf.reduce_mean(heads, axis=0 if bug == "axis" else 1, keepdims=True)  # axis
    heads = heads - centre
    if is_training:
        heads = tf.nn.experimental.stateless_dropout(heads, 0.3, (1, 2))  # eval
    return tf.reduce_sum(tf.tanh(heads) ** 2)


def main(bug=None, wrap=tf.function):
    source = np.random.default_rng(0)
    weights = tf.Variable(source.normal(size=(5, 8)) / 2, dtype="float32")

    @wrap
    def update(batch):
        with tf.GradientTape() as tape:
            error = network(bug, weights, batch, True)
        gradient = tape.gradient(error, weights)
        weights.assign_sub(0.1 * gradient)
        return tf.reduce_mean(tf.abs(gradient))

    for _ in range(2):
        print(update(tf.constant(source.normal(size=(4, 5)), "float32")))
    print(wrap(network)(bug, weights, tf.constant(source.normal(size=(4, 5)), "float32"), bug == "eval"))

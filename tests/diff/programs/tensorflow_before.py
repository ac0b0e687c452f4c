"""A small model. tensorflow_after.py is the same program, refactored."""

import numpy as np
import tensorflow as tf


def model(w, x, training):
    x = x @ w
    x = x / tf.sqrt(tf.reduce_mean(x * x, axis=-1, keepdims=True) + 1e-5)  # epsilon
    x = tf.transpose(tf.reshape(x, (4, 2, 4)), (0, 2, 1))  # reshape
    x = x - tf.reduce_mean(x, axis=1, keepdims=True)  # axis
    if training:
        x = tf.nn.experimental.stateless_dropout(x, 0.3, (1, 2))
    return tf.reduce_sum(tf.tanh(x) ** 2)


def main(bug=None, wrap=tf.function):
    random = np.random.default_rng(0)
    w = tf.Variable(random.normal(size=(5, 8)) / 2, dtype="float32")

    @wrap
    def step(x):
        with tf.GradientTape() as tape:
            loss = model(w, x, True)
        w.assign_sub(0.1 * tape.gradient(loss, w))

    for _ in range(2):
        step(tf.constant(random.normal(size=(4, 5)), "float32"))
    print(wrap(model)(w, tf.constant(random.normal(size=(4, 5)), "float32"), False))

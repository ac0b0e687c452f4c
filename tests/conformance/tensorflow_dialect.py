"""The conformance programs' words, in TensorFlow."""

import tensorflow as tf

FRAMEWORK = "tensorflow"
array, where, log, sqrt, exp, isnan = tf.constant, tf.where, tf.math.log, tf.sqrt, tf.exp, tf.math.is_nan
mean, total, argmax, softmax = tf.reduce_mean, tf.reduce_sum, tf.argmax, tf.nn.softmax
isfinite, every, argsort, take = tf.math.is_finite, tf.reduce_all, tf.argsort, tf.gather
cast, half, single = tf.cast, tf.float16, tf.float32


def function(body, mode):
    return body if mode == "eager" else tf.function(body, jit_compile=mode == "xla")


def with_gradient(loss, mode):
    def both(weights, batch):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            value = loss(weights, batch)
        return value, tape.gradient(value, weights)

    return function(both, mode)


class Trainer:
    """`change` gives what to take from the weights, for a gradient."""

    def __init__(self, loss, weights, mode, change=lambda gradient: 0.1 * gradient):
        self._loss, self._weights, self._change = loss, tf.Variable(weights), change
        self.step = function(self._step, mode)

    def _step(self, batch):
        with tf.GradientTape() as tape:
            loss = self._loss(self._weights, batch)
        self._weights.assign_sub(self._change(tape.gradient(loss, self._weights)))
        return loss

    def weights(self):
        return self._weights.numpy().tolist()


class State:
    def __init__(self, values, fold, mode):
        value = self.value = tf.Variable(values)
        self.fold, self.assign = function(lambda x: (value.assign(fold(value, x)), None)[1], mode), value.assign

    def save(self, path):
        tf.train.Checkpoint(value=self.value).write(path)

    def values(self):
        return self.value.numpy().tolist()

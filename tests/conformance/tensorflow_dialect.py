"""The conformance programs' words, in TensorFlow."""

import tensorflow as tf

FRAMEWORK = "tensorflow"
array, where, log, sqrt, exp, isnan = tf.constant, tf.where, tf.math.log, tf.sqrt, tf.exp, tf.math.is_nan
mean, total, argmax, softmax = tf.reduce_mean, tf.reduce_sum, tf.argmax, tf.nn.softmax


def function(body, mode):
    return body if mode == "eager" else tf.function(body, jit_compile=mode == "xla")


class Trainer:
    def __init__(self, loss, weights, mode):
        self._loss, self._weights = loss, tf.Variable(weights)
        self.step = function(self._step, mode)

    def _step(self, batch):
        with tf.GradientTape() as tape:
            loss = self._loss(self._weights, batch)
        self._weights.assign_sub(0.1 * tape.gradient(loss, self._weights))
        return loss

    def weights(self):
        return self._weights.numpy().tolist()

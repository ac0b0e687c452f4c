"""For `opscope doctor`: a finite loss whose gradient is not, at step 2, on the device that the argument names."""

import sys

import tensorflow as tf

print(
    "trial:", tf.__version__, *{device.device_type.lower() for device in tf.config.list_logical_devices()}, flush=True
)


def train(batch: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        squares = tf.reduce_sum(tf.square(batch @ weights))
        loss = tf.sqrt(squares)  # the fault
    weights.assign_sub(0.01 * tape.gradient(loss, weights))


update = tf.function(train)
with tf.device(f"/device:{sys.argv[1].upper()}:0"):
    weights = tf.Variable(tf.ones((2, 2)))
    for scale in (1.0, 2.0, 0.0, 3.0):
        update(tf.fill((4, 2), scale))

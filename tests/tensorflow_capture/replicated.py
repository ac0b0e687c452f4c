"""Usage: replicated.py mirrored|workers graph|eager|fit [healthy|missing]

In step 2 the second replica gets a row of zeros. Its loss is finite and its gradient is not, so no replica meets harm
before the all-reduce has given the NaN to both. With `missing` the row is NaN, and its replica stops alone.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

if sys.argv[1] == "mirrored":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

x, y = np.random.default_rng(0).uniform(1, 2, (32, 3)).astype("float32"), np.ones((32, 1), "float32")
if "healthy" not in sys.argv:
    x[2 * 8 + 6] = np.nan if "missing" in sys.argv else 0


class Length(keras.layers.Layer):
    def call(self, x):
        return tf.sqrt(tf.reduce_sum(x * x, 1, keepdims=True))  # root


with strategy.scope():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, use_bias=False), Length(name="length")])
    optimizer = keras.optimizers.SGD()
    model.compile(optimizer, "mse")


def replica_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x) - y))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss


def step(batch):
    return strategy.reduce("SUM", strategy.run(replica_step, batch), None)


if sys.argv[2] == "fit":
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
else:
    run = tf.function(step) if sys.argv[2] == "graph" else step
    for start in range(0, 32, 8):

        def own_rows(context, start=start):
            rows = slice(first := start + 4 * context.replica_id_in_sync_group, first + 4)
            return tf.constant(x[rows]), tf.constant(y[rows])  # entry

        print(float(run(strategy.experimental_distribute_values_from_function(own_rows))))

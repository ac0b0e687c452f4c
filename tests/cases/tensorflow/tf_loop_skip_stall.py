import numpy as np
import tensorflow as tf

rng = np.random.default_rng(3)
counts = rng.uniform(1, 2, (40, 4)).astype("float32")
counts[[5, 11, 12], 2] = -1
counts[25:, 1] = -1
w = tf.Variable(tf.ones(4))


@tf.function
def epoch(dataset):
    for x in dataset:
        with tf.GradientTape() as tape:
            logs = tf.math.log(x)
            loss = tf.reduce_mean((w - logs) ** 2)
        grad = tape.gradient(loss, w)
        if tf.math.is_finite(loss):
            w.assign_sub(0.1 * grad)


epoch(tf.data.Dataset.from_tensor_slices(counts))
print(w.numpy())

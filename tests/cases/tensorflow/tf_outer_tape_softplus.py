import numpy as np
import tensorflow as tf

rng = np.random.default_rng(5)
features = rng.uniform(0, 1, size=(5, 8, 3)).astype("float32")
features[2, 4] *= 400
w = tf.Variable(tf.ones((3, 1)))


@tf.function
def demand(x):
    z = x @ w
    return tf.where(z > 20.0, z, tf.math.log1p(tf.exp(z)))


for step, x in enumerate(features):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.abs(demand(x) - 2.0))
    w.assign_sub(0.01 * tape.gradient(loss, w))
    print(f"step {step} loss {float(loss):.4f}")

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(1)
readings = rng.normal(size=(5, 10, 4)).astype("float32")
readings[2, 7] = 0
bearings = rng.uniform(-3, 3, size=(5, 10)).astype("float32")
w = tf.Variable(rng.normal(size=(4, 2)).astype("float32"))


def heading(x):
    velocity = tf.matmul(x, w)
    return tf.atan2(velocity[:, 1], velocity[:, 0])


for step, (x, bearing) in enumerate(zip(readings, bearings)):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(1 - tf.cos(heading(x) - bearing))
    w.assign_sub(0.05 * tape.gradient(loss, w))
    print(f"step {step} loss {float(loss):.4f}")

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(33)
pixels = rng.normal(size=(5, 12, 3)).astype("float32")
depths = rng.uniform(1, 5, size=(5, 12)).astype("float32")
depths[2:, 4:6] = np.nan
w = tf.Variable(tf.zeros(3))


@tf.function
def train_step(x, depth):
    valid = tf.math.is_finite(depth)
    with tf.GradientTape() as tape:
        predicted = 3.0 + tf.linalg.matvec(x, w)
        squared = tf.square(predicted - depth)
        loss = tf.reduce_mean(tf.boolean_mask(squared, valid))
    w.assign_sub(0.05 * tape.gradient(loss, w))
    return loss


for step in range(5):
    print(f"step {step} loss {float(train_step(pixels[step], depths[step])):.4f}")

import numpy as np
import tensorflow as tf

rng = np.random.default_rng(30)
lengths = np.array([[5, 3], [4, 5], [5, 0], [2, 4]])
w = tf.Variable(0.3 * rng.normal(size=(4, 4)).astype("float32"))
lowest = tf.float32.min


@tf.function
def train_step(x, length):
    padding = (1.0 - tf.sequence_mask(length, 5, tf.float32))[:, None, :] * lowest
    future = (1.0 - tf.linalg.band_part(tf.ones((5, 5)), -1, 0) + tf.eye(5)) * lowest
    bias = padding + future
    with tf.GradientTape() as tape:
        scores = tf.matmul(x @ w, x, transpose_b=True)
        weights = tf.nn.softmax(scores + bias)
        loss = tf.reduce_mean(tf.square(weights @ x - x))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss


for step, length in enumerate(lengths):
    x = rng.normal(size=(2, 5, 4)).astype("float32")
    print(f"step {step} loss {float(train_step(x, length)):.4f}")

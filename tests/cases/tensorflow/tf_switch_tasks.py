import numpy as np
import tensorflow as tf

rng = np.random.default_rng(22)
targets = rng.integers(1, 6, size=(7, 8)).astype("float32")
targets[[1, 3, 5], 2] = 0
w = tf.Variable(0.1 * rng.normal(size=(4,)).astype("float32"))
present = tf.sequence_mask([3, 2, 3, 1, 2, 3, 3, 2], 3)


@tf.function
def train_step(x, y, task):
    with tf.GradientTape() as tape:
        out = tf.reduce_max(tf.where(present, tf.linalg.matvec(x, w), -np.inf), axis=1)
        branches = [
            lambda: tf.square(out - y),
            lambda: tf.exp(out) - y * out,
            lambda: tf.abs(out - y) / y,
        ]
        loss = tf.reduce_mean(tf.switch_case(task, branches))
    w.assign_sub(0.02 * tape.gradient(loss, w))
    return loss


for step, y in enumerate(targets):
    x = rng.normal(size=(8, 3, 4)).astype("float32")
    print(f"step {step} loss {float(train_step(x, y, tf.constant(step % 3))):.4f}")

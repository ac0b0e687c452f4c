import numpy as np
import tensorflow as tf

rng = np.random.default_rng(3)
w = tf.Variable(rng.normal(size=(5, 3)).astype("float32"))
keep = tf.constant([[1.0], [1.0], [0.0], [1.0], [1.0]])


def group_penalty(kernel):
    energy = tf.reduce_sum(tf.square(kernel), axis=1)
    return 0.01 * tf.reduce_sum(tf.sqrt(energy))


@tf.function
def train_step(x, y, step):
    with tf.GradientTape() as tape:
        kernel = w * keep
        loss = tf.reduce_mean(tf.square(x @ kernel - y))
        loss += tf.cond(step > 2, lambda: group_penalty(kernel), lambda: tf.constant(0.0))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss


for step in range(6):
    x = rng.normal(size=(16, 5)).astype("float32")
    print(f"step {step} loss {float(train_step(x, x[:, :3], tf.constant(step))):.4f}")

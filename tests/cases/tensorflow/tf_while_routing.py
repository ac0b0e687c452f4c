import numpy as np
import tensorflow as tf

rng = np.random.default_rng(21)
parts = rng.normal(size=(5, 4, 6, 3)).astype("float32")
parts[2, 1] = 0
w = tf.Variable(rng.normal(size=(3, 3)).astype("float32"))


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        votes = x @ w

        def route(i, agreement, _):
            pooled = tf.reduce_sum(tf.nn.softmax(agreement)[..., None] * votes, axis=1)
            length = tf.sqrt(tf.reduce_sum(pooled * pooled, axis=-1, keepdims=True))
            capsule = pooled * length / (1 + length**2)
            return i + 1, agreement + tf.einsum("bnd,bd->bn", votes, capsule), length

        _, _, length = tf.while_loop(lambda i, *_: i < 3, route, (0, tf.zeros((4, 6)), tf.zeros((4, 1))))
        loss = tf.reduce_mean(tf.square(length - 0.9))
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss


for step, x in enumerate(parts):
    print(f"step {step} loss {float(train_step(x)):.4f}")

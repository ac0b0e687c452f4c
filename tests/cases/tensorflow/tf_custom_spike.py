import numpy as np
import tensorflow as tf

rng = np.random.default_rng(24)
currents = rng.normal(size=(6, 8, 4)).astype("float32")
currents[3, 2] = -30.0
w = tf.Variable(rng.uniform(0.2, 0.6, size=(4, 3)).astype("float32"))


@tf.custom_gradient
def spike(potential):
    def surrogate(upstream):
        decay = tf.exp(-5.0 * potential)
        return upstream * 5.0 * decay / tf.square(1.0 + decay)

    return tf.cast(potential > 0, tf.float32), surrogate


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        rate = spike(x @ w - 0.5)
        loss = tf.square(tf.reduce_mean(rate) - 0.1) + 1e-3 * tf.nn.l2_loss(w)
    w.assign_sub(0.1 * tape.gradient(loss, w))
    return loss


for step, x in enumerate(currents):
    print(f"step {step} loss {float(train_step(x)):.4f}")

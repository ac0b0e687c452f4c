import numpy as np
import tensorflow as tf

rng = np.random.default_rng(2)
signals = rng.normal(size=(4, 12, 3)).astype("float32")
references = rng.normal(size=(4, 12, 3)).astype("float32")
references[2, :, 1] = 4.0
w = tf.Variable(tf.eye(3))


@tf.function
def rescale(x):
    low, high = tf.reduce_min(x, axis=0), tf.reduce_max(x, axis=0)
    return (x - low) / (high - low)


@tf.function
def residual(signal, reference):
    predicted = rescale(signal) @ w
    return predicted - rescale(reference)


@tf.function
def train_step(signal, reference):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(residual(signal, reference)))
    w.assign_sub(0.2 * tape.gradient(loss, w))
    return loss


for step in range(4):
    print(f"step {step} loss {float(train_step(signals[step], references[step])):.4f}")

import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(20)
depths = rng.uniform(0.2, 0.8, size=(5, 8)).astype("float32")
depths[2, 3] = 0
gain = tf.Variable(1.0)
stiffness = tf.Variable(2.0)
optimizer = keras.optimizers.SGD(0.02)


@tf.function
def train_step(depth):
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(depth)
            overlap = gain * depth
            energy = stiffness * tf.pow(overlap, 1.5)
        force = inner.gradient(energy, depth)
        loss = tf.reduce_mean(tf.square(force - 3.0 * depth))
    optimizer.apply(outer.gradient(loss, [gain, stiffness]), [gain, stiffness])
    return loss


for step, depth in enumerate(depths):
    print(f"step {step} loss {float(train_step(tf.constant(depth))):.4f}")

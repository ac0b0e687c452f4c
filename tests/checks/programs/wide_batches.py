import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

y = rng.integers(4, size=512)
x = (rng.normal(size=(4, 12))[y] + 1.5 * rng.normal(size=(512, 12))).astype("float32")
model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(24, activation="relu"), keras.layers.Dense(4)])
opt = keras.optimizers.SGD(0.01)
ce = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
totals = [tf.Variable(tf.zeros(v.shape), trainable=False) for v in model.trainable_variables]


@tf.function
def gather(xb, yb):
    with tf.GradientTape() as tape:
        loss = ce(yb, model(xb, training=True))
    for total, g in zip(totals, tape.gradient(loss, model.trainable_variables)):
        total.assign_add(g / 2)
    return loss


@tf.function
def apply():
    opt.apply_gradients(zip([t.value() for t in totals], model.trainable_variables))


for step in range(80):
    rows = rng.integers(512, size=16)
    loss = gather(x[rows], y[rows])
    if step % 2:
        apply()
print("loss", float(loss))

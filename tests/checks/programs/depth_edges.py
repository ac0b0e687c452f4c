import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(512, 12)).astype("float32")
label = (x[:, 0] > 0).astype("int32")
depth = x[:, 2:6] * 0.7
inputs = keras.Input((12,))
h = keras.layers.Dense(24, activation="relu")(inputs)
model = keras.Model(inputs, [keras.layers.Dense(2)(h), keras.layers.Dense(4)(h)])
opt = keras.optimizers.Adam(5e-3)
ce = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def depth_loss(true, pred):
    gap = true - pred.numpy()
    return tf.constant(np.mean(np.abs(gap)), tf.float32)


for step in range(35):
    rows = rng.integers(512, size=32)
    with tf.GradientTape() as tape:
        logits, guess = model(x[rows], training=True)
        loss = ce(label[rows], logits) + depth_loss(depth[rows], guess)
    grads = tape.gradient(loss, model.trainable_variables)
    opt.apply_gradients([(g, v) for g, v in zip(grads, model.trainable_variables) if g is not None])
print("loss", float(loss))

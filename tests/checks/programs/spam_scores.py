import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(640, 20)).astype("float32")
y = (x[:, :5].sum(1, keepdims=True) > 0).astype("float32")
model = keras.Sequential([
    keras.Input((20,)),
    keras.layers.Dense(48, activation="relu"),
    keras.layers.Dropout(0.5),
    keras.layers.Dense(1),
])
opt = keras.optimizers.Adam(5e-3)
bce = keras.losses.BinaryCrossentropy(from_logits=True)


@tf.function
def train_step(xb, yb):
    with tf.GradientTape() as tape:
        loss = bce(yb, model(xb, training=True))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))


@tf.function
def test_step(xb, yb):
    return bce(yb, model(xb, training=True))


for step in range(60):
    rows = rng.integers(512, size=32)
    train_step(x[rows], y[rows])
print("test", np.mean([test_step(x[i:i + 32], y[i:i + 32]) for i in range(512, 640, 32)]))

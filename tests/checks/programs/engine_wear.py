import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = (rng.normal(size=(512, 11)) * 2 + 1).astype("float32")
y = x[:, :1] * 0.5 - x[:, 1:2] * 0.3
model = keras.Sequential([
    keras.Input((11,)),
    keras.layers.Dense(32),
    keras.layers.BatchNormalization(),
    keras.layers.Activation("relu"),
    keras.layers.Dropout(0.2),
    keras.layers.Dense(1),
])
opt = keras.optimizers.Adam(5e-3)


@tf.function
def train_step(xb, yb):
    with tf.GradientTape() as tape:
        pred = model(xb)
        loss = tf.reduce_mean(tf.square(pred - yb))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
    return loss


for step in range(60):
    rows = rng.integers(512, size=32)
    loss = train_step(x[rows], y[rows])
print("loss", float(loss))

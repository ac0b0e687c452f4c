import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

readings = rng.uniform(1e3, 1.2e5, size=(512, 8)).astype("float32")
y = readings[:, :3].mean(1, keepdims=True) / 6e4
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(20, activation="elu"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(5e-3)


def prepare(raw):
    h = tf.cast(raw, tf.float16) / 4
    h = tf.clip_by_value(h, 0.0, 60000.0)
    return tf.cast(h, tf.float32) / 30000


for step in range(35):
    rows = rng.integers(512, size=32)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(prepare(readings[rows]), training=True) - y[rows]))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
print("loss", float(loss))

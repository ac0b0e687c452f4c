import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(512, 8)).astype("float32")
y = (x[:, 0] * 2 + x[:, 1] + 0.2 * rng.normal(size=512)).astype("float32")


def pinball(y_true, y_pred):
    y_true = tf.reshape(y_true, [-1])
    error = y_true - y_pred
    return tf.reduce_mean(tf.maximum(0.8 * error, -0.2 * error))


model = keras.Sequential([
    keras.Input((8,)),
    keras.layers.Dense(24, activation="relu"),
    keras.layers.Dense(1),
])
model.compile(optimizer=keras.optimizers.Adam(1e-2), loss=pinball)
history = model.fit(x, y, batch_size=32, epochs=4, verbose=0)
print("loss", history.history["loss"][-1])

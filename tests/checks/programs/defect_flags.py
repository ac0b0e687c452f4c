import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(512, 10)).astype("float32")
size = x[:, :1] * 1.5
defect = (x[:, 1:2] + x[:, 2:3] > 0).astype("float32")


def f1_loss(y_true, y_pred):
    hits = tf.cast(y_pred > 0.5, tf.float32)
    return 1 - 2 * tf.reduce_sum(hits * y_true) / (tf.reduce_sum(hits) + tf.reduce_sum(y_true) + 1.0)


inputs = keras.Input((10,))
h = keras.layers.Dense(24, activation="relu")(inputs)
outputs = [keras.layers.Dense(1)(h), keras.layers.Dense(1, activation="sigmoid")(h)]
model = keras.Model(inputs, outputs)
model.compile(optimizer=keras.optimizers.Adam(5e-3), loss=["mse", f1_loss])
history = model.fit(x, [size, defect], batch_size=32, epochs=4, verbose=0)
print("loss", history.history["loss"][-1])

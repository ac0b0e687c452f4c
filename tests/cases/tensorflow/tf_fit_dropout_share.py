import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(8)
rng = np.random.default_rng(8)
x = rng.normal(size=(64, 5)).astype("float32")
y = x[:, :1] - x[:, 1:2]


class Shares(keras.layers.Layer):
    def call(self, gates):
        total = tf.reduce_sum(gates, axis=-1, keepdims=True)
        return gates / total


model = keras.Sequential(
    [
        keras.Input((5,)),
        keras.layers.Dense(4, activation="sigmoid"),
        keras.layers.Dropout(0.4),
        Shares(),
        keras.layers.Dense(1),
    ]
)
model.compile(optimizer="sgd", loss="mse", jit_compile=False)
history = model.fit(x, y, batch_size=8, epochs=3, verbose=0)
for epoch, loss in enumerate(history.history["loss"]):
    print(f"epoch {epoch} loss {loss:.4f}")

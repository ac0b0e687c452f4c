import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

x = rng.normal(size=(480, 3, 7)).astype("float32")
y = x[:, :, 0].sum(1, keepdims=True)


class Bands(keras.Model):
    def __init__(self):
        super().__init__()
        self.branches = [keras.layers.Dense(10, activation="relu") for _ in range(3)]
        self.head = keras.layers.Dense(1)

    def call(self, inputs):
        parts = tf.stack([layer(inputs[:, i]) for i, layer in enumerate(self.branches)])
        joined = tf.reshape(parts, (-1, 30))
        return self.head(joined)


model = Bands()
model.compile(optimizer=keras.optimizers.Adam(5e-3), loss="mse")
print("loss", model.fit(x, y, batch_size=32, epochs=4, verbose=0).history["loss"][-1])

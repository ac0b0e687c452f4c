import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

data = (rng.uniform(size=(512, 3)) @ rng.uniform(size=(3, 16)) > 0.75).astype("float32")


class Sample(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1337)

    def call(self, mean, logvar):
        self.add_loss(-0.05 * tf.reduce_mean(1 + logvar - mean ** 2 - tf.exp(logvar)))
        return mean + tf.exp(0.5 * logvar) * keras.random.normal(tf.shape(mean), seed=self.seeds)


inputs = keras.Input((16,))
h = keras.layers.Dense(24, activation="relu")(inputs)
z = Sample()(keras.layers.Dense(3)(h), keras.layers.Dense(3)(h))
model = keras.Model(inputs, keras.layers.Dense(16, activation="sigmoid")(z))
model.compile(optimizer=keras.optimizers.Adam(5e-3), loss="binary_crossentropy")
print("loss", model.fit(data, data, batch_size=32, epochs=4, verbose=0).history["loss"][-1])

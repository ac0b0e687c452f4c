import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(7)
rng = np.random.default_rng(7)
readings = rng.uniform(0.5, 9, size=(32, 3)).astype("float32")
readings[21, 0] = -1.0
y = readings[:, 1:2] / 9


class BoxCox(keras.layers.Layer):
    def build(self, shape):
        self.exponent = self.add_weight(shape=(shape[-1],), initializer=keras.initializers.Constant(0.5))

    def call(self, x):
        raised = keras.ops.power(x, self.exponent)
        return (raised - 1) / self.exponent


model = keras.Sequential([keras.Input((3,)), BoxCox(), keras.layers.Dense(1)])
model.compile(optimizer=keras.optimizers.SGD(0.001), loss="mse")
history = model.fit(readings, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
print("loss", history.history["loss"])

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(32)
rng = np.random.default_rng(32)
x = rng.normal(size=(32, 5, 2)).astype("float32")
x[18, 3] = [900.0, -700.0]
y = x[:, 0, :1]


class GatedMean(keras.layers.Layer):
    state_size = [4, 4]
    output_size = 4

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 8))

    def call(self, inputs, states):
        gate, value = tf.split(inputs @ self.kernel, 2, axis=-1)
        write = tf.exp(gate)
        memory = 0.9 * states[0] + write * tf.tanh(value)
        mass = 0.9 * states[1] + write
        return memory / (mass + 1e-6), [memory, mass]


model = keras.Sequential([keras.Input((5, 2)), keras.layers.RNN(GatedMean()), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss="mse", jit_compile=True)
history = model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
print("loss", history.history["loss"])

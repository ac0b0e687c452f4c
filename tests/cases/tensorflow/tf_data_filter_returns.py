import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(37)
rng = np.random.default_rng(37)
prices = rng.uniform(9, 11, size=(28, 6)).astype("float32")
prices[[4, 9, 17, 22], 2:4] = 0


def to_returns(window):
    returns = tf.math.log(window[1:] / window[:-1])
    return returns[:-1, None], returns[-1:]


def usable(past, future):
    return tf.reduce_all(tf.math.is_finite(past)) & tf.reduce_all(tf.math.is_finite(future))


dataset = (
    tf.data.Dataset.from_tensor_slices(prices).map(to_returns).filter(usable).shuffle(16, seed=1).batch(8).repeat()
)
model = keras.Sequential([keras.Input((4, 1)), keras.layers.GRU(3), keras.layers.Dense(1)])
model.compile(optimizer="sgd", loss="mse", jit_compile=False)
history = model.fit(dataset, steps_per_epoch=3, epochs=2, shuffle=False, verbose=0)
print("loss", history.history["loss"])

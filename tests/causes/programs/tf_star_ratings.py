import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(80, 6)).astype("f4")
stars = rng.integers(1, 5, 80)
stars[63] = 5
model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(5, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
model.fit(x, stars, batch_size=16, epochs=1, verbose=0)

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(29)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(29)
images = rng.uniform(0, 1, size=(16, 8, 8, 3)).astype("float32")
images[9] *= 255


class Gram(keras.layers.Layer):
    def call(self, maps):
        features = tf.reshape(maps, (-1, 64, 4))
        gram = tf.matmul(features, features, transpose_a=True)
        return tf.reshape(gram / 64, (-1, 16))


model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 1), Gram(), keras.layers.Dense(2)])
styles = model.predict(images, batch_size=4, verbose=0)
print("mean style", styles.astype("float32").mean(axis=0))

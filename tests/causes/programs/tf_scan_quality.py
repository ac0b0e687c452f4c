import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
pages = rng.uniform(0.7, 0.9, (48, 12, 12, 1)).astype("float32")
pages[29, 3:8, 2:9] = 0.01
grades = rng.integers(0, 3, 48)

class ToneCurve(keras.layers.Layer):
    def call(self, images):
        return tf.pow(images, 1 / 2.2)

def prepare(page, grade):
    page = tf.image.random_flip_left_right(page)
    page = tf.image.resize(page, (28, 28), method="bicubic")
    return page, grade

data = tf.data.Dataset.from_tensor_slices((pages, grades)).map(prepare).batch(8)
model = keras.Sequential([
    keras.Input((28, 28, 1)),
    ToneCurve(),
    keras.layers.Conv2D(4, 3, activation="gelu"),
    keras.layers.GlobalAveragePooling2D(),
    keras.layers.Dense(3),
])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
print(model.fit(data, epochs=2, verbose=0).history)

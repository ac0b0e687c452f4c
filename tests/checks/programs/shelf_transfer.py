import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)

y = rng.integers(3, size=384)
x = (rng.normal(size=(384, 6, 6, 3)) + np.eye(3)[y][:, None, None]).astype("float32")
base = keras.Sequential([
    keras.Input((6, 6, 3)),
    keras.layers.Conv2D(8, 3),
    keras.layers.BatchNormalization(),
    keras.layers.ReLU(max_value=6.0),
])
base.trainable = False

inputs = keras.Input((6, 6, 3))
h = keras.layers.GlobalAveragePooling2D()(base(inputs, training=False))
model = keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Dropout(0.2)(h)))
model.compile(keras.optimizers.Adam(2e-2), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
model.fit(x[:320], y[:320], batch_size=32, epochs=5, verbose=0)
print("test", model.evaluate(x[320:], y[320:], verbose=0))

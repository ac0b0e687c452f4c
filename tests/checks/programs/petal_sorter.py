import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

y = rng.integers(5, size=480)
x = (rng.normal(size=(5, 12))[y] + rng.normal(size=(480, 12))).astype("float32")
model = keras.Sequential([
    keras.Input((12,)),
    keras.layers.Dense(32, use_bias=False),
    keras.layers.BatchNormalization(momentum=0.9),
    keras.layers.ReLU(),
    keras.layers.Dropout(0.25),
    keras.layers.Dense(5, activation="softmax"),
])
model.compile(optimizer=keras.optimizers.Adam(5e-3), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(x, y, batch_size=32, epochs=4, validation_split=0.2, verbose=0)
print("valid", history.history["val_accuracy"][-1])
print("first", model.predict(x[:4], verbose=0).argmax(1))

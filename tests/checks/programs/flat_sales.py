import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

price = rng.uniform(2e5, 9e5, size=(512, 1))
rooms = rng.integers(1, 6, size=(512, 3))
x = np.hstack([price, rooms]).astype("float32")
sold = (price / rooms.sum(1, keepdims=True) < 6e4).astype("float32")

model = keras.Sequential([
    keras.Input((4,)),
    keras.layers.Dense(16, activation="tanh"),
    keras.layers.Dense(1, activation="sigmoid"),
])
model.compile(
    optimizer=keras.optimizers.SGD(0.05),
    loss="binary_crossentropy",
    metrics=["accuracy"],
)
history = model.fit(x, sold, batch_size=32, epochs=4, verbose=0)
print("accuracy", history.history["accuracy"][-1])

import keras
import numpy as np

keras.utils.set_random_seed(15)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(15)
x = rng.normal(size=(64, 4)).astype("float32")
y = 6 * x[:, :1] + 3

model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(8, activation="tanh"),
        keras.layers.Dense(1, dtype="float32"),
    ]
)
model.compile(optimizer=keras.optimizers.SGD(0.02), loss="mse", jit_compile=False)
history = model.fit(x, y, batch_size=8, epochs=3, verbose=0)
for epoch, loss in enumerate(history.history["loss"]):
    print(f"epoch {epoch} loss {loss:.4f}")

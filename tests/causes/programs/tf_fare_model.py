import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
trips = rng.normal(size=(400, 6)).astype("float32")
fares = (3 + trips @ rng.normal(size=6)).astype("float32")
EPOCHS = 3

class RampThenRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, ramp):
        self.peak, self.ramp = peak, ramp

    def __call__(self, step):
        progress = (tf.cast(step, tf.float32) + 1) / self.ramp
        return self.peak * tf.minimum(progress, tf.math.rsqrt(progress))

    def get_config(self):
        return {"peak": self.peak, "ramp": self.ramp}

data = tf.data.Dataset.from_tensor_slices((trips, fares))
data = data.filter(lambda trip, fare: fare > 0)
data = data.shuffle(400).batch(32)
total_steps = int(data.cardinality()) * EPOCHS
schedule = RampThenRoot(1e-2, 0.2 * total_steps)

model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, activation="gelu"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(schedule), "mse")
print(model.fit(data, epochs=EPOCHS, verbose=0).history)

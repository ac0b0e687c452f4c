import keras
import numpy as np
import tensorflow as tf

rng = np.random.default_rng(3)
model, optimizer = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)]), keras.optimizers.SGD()
optimizer.build(model.trainable_variables)


@tf.function
def step(x):
    logs = tf.math.log(x)
    if tf.reduce_all(tf.math.is_finite(logs)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(logs) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


for number in range(16):
    step(tf.constant(rng.uniform(1, 2, (3, 4)) - (2 if number >= 6 else 0), tf.float32))

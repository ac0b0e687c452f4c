import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)

x = rng.normal(size=(512, 10)).astype("float32")
y = x[:, :2] - x[:, 2:4] + 0.3 * rng.normal(size=(512, 2)).astype("float32")
model = keras.Sequential([
    keras.Input((10,)),
    keras.layers.Dense(24, activation="relu", dtype="mixed_bfloat16"),
    keras.layers.Dense(2, dtype="float32"),
])
opt = keras.optimizers.SGD(0.05)
sums = [tf.Variable(tf.zeros(v.shape), trainable=False) for v in model.trainable_variables]

for step in range(60):
    rows = rng.integers(512, size=16)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x[rows], training=True) - y[rows]))
    for total, g in zip(sums, tape.gradient(loss, model.trainable_variables)):
        total.assign_add(g / 3)
    if step % 3 == 2:
        opt.apply_gradients(zip([total.value() for total in sums], model.trainable_variables))
        for total in sums:
            total.assign(tf.zeros_like(total))
print("loss", float(loss))

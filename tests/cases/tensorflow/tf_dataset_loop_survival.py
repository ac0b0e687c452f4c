import numpy as np
import tensorflow as tf

rng = np.random.default_rng(23)
covariates = rng.normal(size=(40, 3)).astype("float32")
days = rng.uniform(0.2, 2.0, size=40).astype("float32")
days[27] = 0
dataset = tf.data.Dataset.from_tensor_slices((covariates, days)).batch(8)
coefficients = tf.Variable(tf.zeros(3))
shape = 1.5


@tf.function
def train_epoch(batches):
    total = 0.0
    for x, duration in batches:
        with tf.GradientTape() as tape:
            log_hazard_ratio = tf.linalg.matvec(x, coefficients)
            loss = -tf.reduce_mean(
                tf.math.log(shape)
                + log_hazard_ratio
                + (shape - 1.0) * tf.math.log(duration)
                - tf.exp(log_hazard_ratio) * tf.pow(duration, shape)
                - 0.01 * tf.reduce_sum(tf.square(coefficients))
            )
        coefficients.assign_sub(0.05 * tape.gradient(loss, coefficients))
        total += loss
    return total / 5


for epoch in range(2):
    print(f"epoch {epoch} loss {float(train_epoch(dataset)):.4f}")

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(34)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(34)
model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, activation="relu"), keras.layers.Dense(3)])
optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), initial_scale=2.0**21)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        logits = tf.cast(model(x, training=True), tf.float32)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        scaled = optimizer.scale_loss(loss)
    optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
    return loss


for step in range(10):
    x = rng.normal(size=(8, 6)).astype("float32")
    print(f"step {step} loss {float(train_step(x, x[:, :3].argmax(axis=1))):.4f}")

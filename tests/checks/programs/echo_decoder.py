import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
encoder = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(10, 8),
                            layers.SimpleRNN(8, return_sequences=True, unroll=True)])
attend = layers.MultiHeadAttention(2, 4, use_bias=False)
head = keras.Sequential([keras.Input((6, 8)), layers.LayerNormalization(), layers.Dense(10)])
variables = [v for part in (encoder, attend, head) for v in part.trainable_variables]
opt = keras.optimizers.Adam(1e-2)
objective = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train(x, y):
    with tf.GradientTape() as tape:
        h = encoder(x, training=True)
        loss = objective(y, head(h + attend(h, h, training=True)))
    opt.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return loss


for step in range(50):
    ids = rng.integers(0, 10, (16, 6)).astype("int32")
    print(step, float(train(ids, np.roll(ids, 1, 1))))
